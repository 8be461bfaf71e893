"""convert: from a Hugging Face checkpoint to a store."""

import json
import logging
import os
import shutil
import threading
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from megatrain_tiered.chunks import MASTER_PLANES, Chunk
from megatrain_tiered.errors import ModelError, OptionError
from megatrain_tiered.interchange import naming, quantised
from megatrain_tiered.interchange.lazy import LazyTensor, Reader
from megatrain_tiered.interchange.random_init import random_tensors
from megatrain_tiered.interchange.source import Source
from megatrain_tiered.interchange.tensor_files import release_pickled, write_safetensors
from megatrain_tiered.machine import keep_heap_small, require_space
from megatrain_tiered.model.probe import examine
from megatrain_tiered.model.skeleton import DTYPES, build_skeleton, keeps_fp32, load_config
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import group_parameters
from megatrain_tiered.optim.master import split
from megatrain_tiered.progress import Meter, Progress, no_progress
from megatrain_tiered.quantities import parse_size
from megatrain_tiered.store import creation, files
from megatrain_tiered.store.backends import Backend, aligned_buffer, choose_backend
from megatrain_tiered.store.layout import Layout, Tensor, Unit, default_chunk_bytes, valid_chunk_bytes
from megatrain_tiered.store.staging import Staging
from megatrain_tiered.store.store import CARRIED, Store
from megatrain_tiered.store.threads import in_threads

logger = logging.getLogger(__name__)

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_THREADS = min(4, os.cpu_count() or 1)  # each holds about five chunks


def convert(
    source: str | os.PathLike[str],
    store: str | os.PathLike[str],
    *,
    random_init: bool = False,
    seed: int = 42,
    revision: str | None = None,
    chunk_size: int | str | None = None,
    trust_remote_code: bool = False,
    progress: Progress = no_progress,
) -> Store:
    """Make a store in the new or empty folder `store`, from a model's folder or its name on the Hub.

    With `random_init`, only a config is needed, and the weights are drawn from `seed`.
    """
    path, chunk_bytes = Path(store), None if chunk_size is None else parse_size(chunk_size)
    if chunk_bytes is not None and not valid_chunk_bytes(chunk_bytes):
        raise OptionError(f"--chunk-size is {chunk_size}, but must be a power of two from 16KiB to 256MiB.")
    creation.refuse_existing(path)
    keep_heap_small()
    with files.explained("read", Path(source)):
        origin = Source(source, revision=revision)
        config = load_config(origin.config_path, trust_remote_code=trust_remote_code)
        quantisation = _take_quantisation(config)
        if quantisation and not random_init:
            quantised.check_method(quantisation)
        companions = origin.companions()
        remote_code = trust_remote_code and bool(getattr(config, "auto_map", None))
        verdict = examine(config, remote_code=remote_code)

        def skeleton() -> Any:
            return build_skeleton(config, torch.float32, attention=verdict.attention, trust_remote_code=remote_code)

        model = skeleton()
        groups = group_parameters(StagedModel(skeleton(), torch.device("cpu")))
        if random_init:
            dtype = config.dtype if config.dtype in _DTYPE_NAMES and not quantisation else torch.bfloat16
            matched = naming.Matched(random_tensors(skeleton(), dtype, seed), naming.saved_names(model))
        else:
            tensors = origin.tensors()
            matched = naming.match(model, quantised.dequantised(tensors, quantisation) if quantisation else tensors)

    found = {unit: [_find(tensor, matched, origin.name) for tensor in group] for unit, group in groups.items()}
    units = tuple(Unit.packed(unit, (tensor for tensor, _ in pairs)) for unit, pairs in found.items())
    values = {tensor.name: lazy for pairs in found.values() for tensor, lazy in pairs}
    layout = Layout(chunk_bytes or default_chunk_bytes(units), units)
    carried, buffers = _carried(model, layout, matched)
    facts = verdict._asdict() | {"remote_code": remote_code, "buffers": buffers}
    facts["fp32"] = [name for name in values if keeps_fp32(model, name)]
    stored = sum(lazy.elements * (2 if lazy.dtype == torch.bfloat16 else 4) for lazy in values.values())
    require_space(path, stored + sum(lazy.nbytes for lazy in carried.values()), "The converted model")

    meter = Meter(progress, "Converting", sum(lazy.nbytes for lazy in (*values.values(), *carried.values())))
    try:
        with creation.creating(path, layout, facts, run={}) as (folder, staging):
            _write_companions(origin, companions, config, folder, dequantised=bool(quantisation))
            if carried:
                write_safetensors(folder / CARRIED, carried, meter.advance)
            _write_planes(layout, values, staging, choose_backend("auto", [folder]), meter)
    finally:
        release_pickled()
    return Store.open(path)


def _take_quantisation(config: Any) -> dict[str, Any]:
    found = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    return found[0] or found[1] or {}


def _find(tensor: Tensor, matched: naming.Matched, source: str) -> tuple[Tensor, LazyTensor]:
    names = [name for name in (tensor.name, *tensor.aliases) if name in matched.tensors]
    if not names:
        raise ModelError(
            f"{source} is incomplete: it has no tensor for {tensor.name}. "
            "Check that its config belongs to its weights, and that it was saved with its language-model head."
        )
    lazy, *copies = (matched.tensors[name] for name in names)
    if lazy.dtype not in _DTYPE_NAMES:
        raise ModelError(
            f"{tensor.name} in {source} is {lazy.dtype}, not bf16, fp16 or fp32. "
            "Convert the model's unquantised release instead."
        )
    if lazy.shape != tensor.shape:
        raise ModelError(
            f"{tensor.name} in {source} has shape {lazy.shape}, but its config implies {tensor.shape}. "
            "Check that the config belongs to these weights."
        )
    if not all(_same(lazy, copy) for copy in copies):
        raise ModelError(
            f"The config of {source} ties {' and '.join(names)}, but their weights differ. "
            "Set tie_word_embeddings to false in its config.json."
        )
    source_names = tuple(matched.source_names[name] for name in names if name in matched.source_names)
    return replace(tensor, dtype=_DTYPE_NAMES[lazy.dtype], source_names=source_names), lazy


def _same(first: LazyTensor, second: LazyTensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    read_first, read_second, size = first.open(), second.open(), 1 << 22
    spans = ((start, min(start + size, first.elements)) for start in range(0, first.elements, size))
    return all(read_first(*span).view(torch.uint8).equal(read_second(*span).view(torch.uint8)) for span in spans)


def _carried(model: Any, layout: Layout, matched: naming.Matched) -> tuple[dict[str, LazyTensor], dict[str, str]]:
    """What is not trained but must be exported, by its name on disk; and those names for the model's buffers."""
    trained = {name for unit in layout.units for each in unit.tensors for name in (each.name, *each.aliases)}
    others = {name: lazy for name, lazy in matched.tensors.items() if name not in trained}
    names = {name: matched.source_names.get(name, name) for name in others}
    carried = {names[name]: lazy for name, lazy in others.items()} | matched.unknown
    if matched.unknown:
        logger.warning(
            "The model has no use for %d of the source's tensors, such as %s. They are exported unchanged.",
            *(len(matched.unknown), next(iter(matched.unknown))),
        )
    return carried, {name: names[name] for name, _ in model.named_buffers() if name in names}


def _write_companions(origin: Source, names: list[str], config: Any, folder: Path, *, dequantised: bool) -> None:
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(origin.folder / name, folder / name)
    shutil.copyfile(origin.config_path, folder / "config.json")
    if dequantised:
        document = json.loads(origin.config_path.read_bytes())
        for each in (document, document.get("text_config") or {}):
            each.pop("quantization_config", None)
        (folder / "config.json").write_text(json.dumps(document, indent=2))
    if not (folder / "generation_config.json").exists():
        GenerationConfig.from_model_config(config).to_json_file(folder / "generation_config.json")


_Piece = tuple[int, Reader, int, int]  # where in the chunk it goes, and which elements of which tensor it is


def _pieces(unit: Unit, values: Mapping[str, LazyTensor], per_chunk: int) -> Iterator[list[_Piece]]:
    """The pieces of each chunk in turn. A tensor is opened only when its first chunk is reached."""
    pieces: list[_Piece] = []
    base = 0
    for tensor in unit.tensors:
        read, done = values[tensor.name].open(), 0
        while done < tensor.elements:
            if tensor.offset + done >= base + per_chunk:
                yield pieces
                pieces, base = [], base + per_chunk
            stop = min(tensor.elements, base + per_chunk - tensor.offset)
            pieces.append((tensor.offset + done - base, read, done, stop))
            done = stop
    if pieces:
        yield pieces


def _write_planes(
    layout: Layout, values: Mapping[str, LazyTensor], staging: Staging, backend: Backend, meter: Meter
) -> None:
    own = threading.local()

    def write(unit: str, number: int, pieces: list[_Piece]) -> int:
        if not hasattr(own, "buffers"):
            own.buffers = [aligned_buffer(layout.chunk_bytes) for _ in MASTER_PLANES]
        chunks = [Chunk(unit, plane, number) for plane in MASTER_PLANES]
        buffers = [buffer[: layout.used_bytes(chunks[0])] for buffer in own.buffers]
        for buffer in buffers:
            buffer.fill(0)
        weight, remainder = (torch.from_numpy(buffer).view(torch.int16) for buffer in buffers)
        source_bytes = 0
        for at, read, start, stop in pieces:
            piece, place = read(start, stop), slice(at, at + stop - start)
            if piece.dtype == torch.bfloat16:
                weight[place] = piece.view(torch.int16)
            else:
                split(piece.to(torch.float32, copy=True), weight[place], remainder[place])
            source_bytes += piece.nbytes
        for chunk, buffer in zip(chunks, buffers, strict=True):
            staging.write(chunk, buffer, backend)
        return source_bytes

    jobs = (
        (unit.name, number, pieces)
        for unit in layout.units
        for number, pieces in enumerate(_pieces(unit, values, layout.chunk_bytes // 2))
    )
    with closing(in_threads(lambda job: write(*job), jobs, _THREADS)) as sizes:  # no thread may outlive a failure
        for source_bytes in sizes:
            meter.advance(source_bytes)
