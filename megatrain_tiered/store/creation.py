"""Making a store: from a converted model, or from a checkpoint of another store."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatrain_tiered.errors import StoreError
from megatrain_tiered.planes import MASTER_PLANES
from megatrain_tiered.store import files
from megatrain_tiered.store.backends import Mapped
from megatrain_tiered.store.checkpoint import Checkpoint, folder_name
from megatrain_tiered.store.layout import Layout
from megatrain_tiered.store.staging import Staging
from megatrain_tiered.store.store import CHECKPOINTS, DESCRIPTION, MODEL, Store


def refuse_existing(path: Path) -> None:
    if (path / DESCRIPTION).exists():
        raise StoreError(
            f"{path} is already a store. Train it with `megatrain-tiered train`, or convert into another folder."
        )


@contextmanager
def creating(path: Path) -> Iterator[Path]:
    """Yields a scratch folder, for `filling`. `path` becomes a store only if that succeeds."""
    refuse_existing(path)
    with files.building(path, DESCRIPTION) as scratch:
        yield scratch


@contextmanager
def filling(
    scratch: Path, layout: Layout, model: dict[str, Any], run: dict[str, Any]
) -> Iterator[tuple[Path, Staging]]:
    """Yields the model's folder and step 0, to be filled, and then describes them."""
    folder = scratch / MODEL
    folder.mkdir()
    staging = Staging(scratch / CHECKPOINTS / folder_name(0), layout, MASTER_PLANES)
    staging.create()
    yield folder, staging
    staging.seal(0, run)
    found = sorted(file for file in folder.rglob("*") if file.is_file())
    checksums = {file.relative_to(folder).as_posix(): files.file_checksum(file) for file in found}
    files.write_sealed(scratch / DESCRIPTION, layout.to_json() | {"model": model, "files": checksums})


def weights_checksum(checkpoint: Checkpoint) -> str:
    """Return a checksum that identifies the checkpoint's master weights."""
    checksums = (checkpoint.checksums.get(chunk, "") for chunk in checkpoint.layout.chunks(checkpoint.master_planes))
    return files.checksum(",".join(checksums).encode())


def fork(source: Store, checkpoint: Checkpoint, path: Path) -> Store:
    """Make a new store whose step 0 shares the weights of one of the source's checkpoints, and has no moments."""
    source_folder = source.model_folder()
    origin = {"step": checkpoint.step, "weights": weights_checksum(checkpoint), "run": checkpoint.run.get("id")}
    run = {"origin": origin, "serving": checkpoint.run.get("serving", {})}
    model = {key: value for key, value in source.model.items() if key != "hub_name" or not checkpoint.step}
    with creating(path) as scratch, filling(scratch, source.layout, model, run) as (folder, staging):
        for name in source.model_files:
            (folder / name).parent.mkdir(exist_ok=True)
            files.link_or_copy(source_folder / name, folder / name)
        for chunk in source.layout.chunks(MASTER_PLANES):
            if chunk.plane in checkpoint.planes:
                staging.link(chunk, checkpoint)
            elif (widened := checkpoint.other_remainders(chunk)) is not None:  # step 0 always has 32 bits
                staging.write(chunk, widened, Mapped())
    return Store.open(path)
