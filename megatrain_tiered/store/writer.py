"""The one process that changes a store: copy on write into the work folders, commit, and retirement."""

import os
import shutil
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from megatrain_tiered.chunks import ITEM_BYTES, SPILLS, Chunk
from megatrain_tiered.errors import StoreError
from megatrain_tiered.store import files
from megatrain_tiered.store.backends import IO_THREADS, choose_backend
from megatrain_tiered.store.checkpoint import MANIFEST, read_checked
from megatrain_tiered.store.staging import Staging
from megatrain_tiered.store.store import CHECKPOINTS, Store
from megatrain_tiered.store.threads import in_threads

_LOCK, _WORK, _STAGING, _RETIRED = "lock", "work", ".staging", ".retired"


@contextmanager
def locked(store: Store) -> Iterator[None]:
    """Be the store's only writer."""
    with files.explained("write", store.path):
        descriptor = os.open(store.path / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    try:
        if not files.try_lock(descriptor):
            holder = os.pread(descriptor, 256, 0).decode(errors="replace").strip() or "another process"
            raise StoreError(
                f"{store.path} is being written by {holder}. Wait for it, or start another run with --output-dir."
            )
        with files.explained("write", store.path / _LOCK):
            os.ftruncate(descriptor, 0)
            os.pwrite(descriptor, f"process {os.getpid()} on {socket.gethostname()}\n".encode(), 0)
        yield
    finally:
        os.close(descriptor)


def retire(store: Store, step: int) -> bool:
    """Remove a checkpoint, unless a reader has it open. It stops being one in a single rename."""
    path = store.checkpoint_path(step)
    retired = path.with_name(_RETIRED)
    files.remove(retired)
    with ExitStack() as stack:
        if (path / MANIFEST).exists():
            manifest = stack.enter_context((path / MANIFEST).open("r+b"))  # NFS locks exclusively only for writing
            if not files.try_lock(manifest.fileno()):
                return False
        path.rename(retired)
    files.sync(path.parent)
    files.remove(retired)
    return True


class Writer:
    """The newest version of every chunk: in a work folder if it was written since the checkpoint, else in that.

    The caller holds `locked(store)`. Threads may read and write different chunks at once.
    """

    def __init__(self, store: Store, *, io: str, work_dirs: Sequence[str] = ()) -> None:
        self.store = store
        # The name is that of this very folder, so that a copy of the store can use the same drives.
        identity = files.checksum(os.fsencode(f"{socket.gethostname()}:{store.path.resolve()}"))
        elsewhere = [Path(folder, f"megatrain-tiered-{identity}") for folder in work_dirs]
        self.work_folders = elsewhere or [store.path / _WORK]
        self._written: dict[Chunk, str] = {}
        with files.explained("write", store.path):
            for leftover in (f"{CHECKPOINTS}/{_STAGING}", f"{CHECKPOINTS}/{_RETIRED}", _WORK):
                files.remove(store.path / leftover)
            for folder in self.work_folders:
                files.remove(folder)
                folder.mkdir(parents=True)
        try:
            with files.explained("write", store.path):
                self.backend = choose_backend(io, [store.path, *elsewhere])
            self.checkpoint = store.checkpoint()
        except BaseException:
            self._remove_work()
            raise

    def close(self) -> None:
        self.checkpoint.close()
        self._remove_work()

    def is_zero(self, chunk: Chunk) -> bool:
        return chunk not in self._written and chunk not in self.checkpoint.checksums

    def read(self, chunk: Chunk, buffer: np.ndarray) -> None:
        if chunk in self._written:
            read_checked(self.backend, self._work_path(chunk), buffer, self._written[chunk])
        elif chunk.plane in SPILLS:
            raise RuntimeError(f"{chunk} is read before it was written")
        else:
            self.checkpoint.read(chunk, buffer, self.backend)

    def write(self, chunk: Chunk, buffer: np.ndarray) -> None:
        path = self._work_path(chunk)
        with files.explained("write", path):
            self.backend.write(path, buffer, self.store.layout.chunk_bytes)
        self._written[chunk] = files.checksum(buffer)

    def commit(self, step: int, run: dict[str, Any], *, keep: int) -> None:
        """Make what was written the checkpoint of `step`, then retire all but step 0 and the newest `keep`."""
        layout, target = self.store.layout, self.store.checkpoint_path(step)
        with files.explained("write", target):
            staging = Staging(target.with_name(_STAGING), layout, tuple(ITEM_BYTES))

            def gather(chunk: Chunk) -> None:
                if chunk in self._written:
                    staging.move(chunk, self._work_path(chunk), self._written[chunk])
                else:
                    staging.link(chunk, self.checkpoint)

            for _ in in_threads(gather, layout.chunks(ITEM_BYTES), IO_THREADS):
                pass
            staging.seal(step, run)
            files.sync_tree(staging.path)
            staging.path.rename(target)
            files.sync(target.parent)

            self.checkpoint.close()
            self.checkpoint = self.store.checkpoint(step)
            self._written = {chunk: value for chunk, value in self._written.items() if chunk.plane in SPILLS}
            for old in [each for each in self.store.steps() if each > 0][:-keep]:
                retire(self.store, old)

    def _work_path(self, chunk: Chunk) -> Path:
        name = f"{chunk.unit}.{chunk.plane}"
        first_folder = int(files.checksum(name.encode()), 16)
        return self.work_folders[(first_folder + chunk.number) % len(self.work_folders)] / f"{name}.{chunk.number}"

    def _remove_work(self) -> None:
        for folder in self.work_folders:
            shutil.rmtree(folder, ignore_errors=True)
