"""export: from a checkpoint to a folder that from_pretrained loads."""

import json
import logging
import os
import shutil
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers.models.auto import modeling_auto

from megatrain_tiered.common.machine import keep_heap_small, require_space
from megatrain_tiered.common.progress import Meter, Progress, no_progress
from megatrain_tiered.common.quantities import parse_size
from megatrain_tiered.common.torch_state import default_torch_state
from megatrain_tiered.errors import DivergenceError, OptionError
from megatrain_tiered.interchange import naming, peft_files
from megatrain_tiered.interchange.lazy import LazyTensor
from megatrain_tiered.interchange.tensor_files import read_safetensors, write_safetensors
from megatrain_tiered.model.skeleton import DTYPES, build_skeleton, load_config, read_model_json
from megatrain_tiered.report.evaluations import step_named
from megatrain_tiered.store import files
from megatrain_tiered.store.checkpoint import Checkpoint
from megatrain_tiered.store.choosing import note_newest, what_it_holds
from megatrain_tiered.store.layout import Tensor
from megatrain_tiered.store.store import CARRIED, MODEL, Store
from megatrain_tiered.store.values import ModelValues, stored_reader
from megatrain_tiered.store.verification import advising
from megatrain_tiered.store.widening import Reader

logger = logging.getLogger(__name__)


@default_torch_state()
def export(
    store: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    step: int | str | None = None,
    max_shard_size: int | str = "5GB",
    adapter: bool = False,
    progress: Progress = no_progress,
) -> int:
    """Write the checkpoint of `step`, or the newest, into the new or empty folder `out`. Returns its step.

    `step` may be "best", for the checkpoint with the lowest evaluation loss.
    `dtype` is "bf16", "fp16" or "fp32". By default each tensor gets the dtype that it had in the source.
    A LoRA run is merged into its model, or with `adapter` written alone in PEFT's format, by default in fp32.
    """
    if dtype is not None and dtype not in DTYPES:
        raise OptionError(f"--dtype is {dtype!r}, but must be one of {', '.join(DTYPES)}.")
    shard_bytes, opened = parse_size(max_shard_size), Store.open(store)
    model_folder, step = opened.model_folder(), step_named(opened, step)
    keep_heap_small()
    with advising(opened, progress), opened.checkpoint(step) as checkpoint, ExitStack() as stack:
        if adapter and not checkpoint.adapter:
            raise OptionError(
                f"--adapter needs a run with --lora-r, but {what_it_holds(checkpoint)} of {opened.path} has no adapter."
            )
        if step is None:
            note_newest(opened, checkpoint, expects_training=True)
        if adapter:
            _export_adapter(opened, checkpoint, Path(out), DTYPES[dtype or "fp32"], progress)
            return checkpoint.step
        tensors = _trained_tensors(opened, checkpoint, stack.enter_context(opened.base_of(checkpoint)), dtype)
        sizes = Counter[torch.dtype]()
        for tensor in tensors.values():
            sizes[tensor.dtype] += tensor.elements
        if CARRIED in opened.model_files:
            tensors |= read_safetensors(model_folder / CARRIED)
        meter = Meter(progress, "Exporting", total_bytes := sum(tensor.nbytes for tensor in tensors.values()))
        require_space(Path(out), total_bytes, "The export")
        with files.building(Path(out), "config.json") as folder:
            _write_shards(folder, tensors, shard_bytes, meter)
            _copy_model_files(opened, folder, but={CARRIED})
            _edit_json(folder / "config.json", partial(_set_dtype, sizes.most_common(1)[0][0]))
            if any(_is_untied(checkpoint, tensor) for tensor in opened.layout.units[0].tensors):
                _edit_json(folder / "config.json", _untie)
            _apply_chat_format(folder, checkpoint.run.get("serving", {}))
        return checkpoint.step


def _export_adapter(store: Store, checkpoint: Checkpoint, out: Path, dtype: torch.dtype, progress: Progress) -> None:
    assert checkpoint.adapter
    tensors = peft_files.tensors_of(store, checkpoint, lambda name, values: _narrowed(values, dtype, name), dtype)
    meter = Meter(progress, "Exporting", total_bytes := sum(tensor.nbytes for tensor in tensors.values()))
    require_space(out, total_bytes, "The export")
    with files.building(out, peft_files.CONFIG) as folder:
        write_safetensors(folder / peft_files.WEIGHTS, tensors, meter.advance)
        config = checkpoint.adapter.config | {"base_model_name_or_path": store.model.get("hub_name")}
        (folder / peft_files.CONFIG).write_text(json.dumps(config, indent=2) + "\n")
        # With a config.json, transformers would take the folder for a whole model.
        _copy_model_files(store, folder, but={CARRIED, "config.json"})
        _apply_chat_format(folder, checkpoint.run.get("serving", {}))
    _say_how_to_load(store)


def _say_how_to_load(store: Store) -> None:
    if not store.model.get("hub_name"):
        logger.info(
            "The adapter names no base, since that is no model of the Hub. Give the base to PeftModel.from_pretrained. "
            "`export %s DIR --step 0` writes it.",
            store.path,
        )
    config = read_model_json(store.path / MODEL / "config.json")
    whole = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(kind := config.get("model_type"))
    if "vision_config" in config and whole not in (None, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind)):
        logger.warning(
            "Load the base as %s, with AutoModelForImageTextToText. On the text part alone, which is what "
            "AutoModelForCausalLM loads, PEFT finds none of this adapter's weights.",
            whole,
        )


def _copy_model_files(store: Store, folder: Path, *, but: set[str]) -> None:
    for name in store.model_files.keys() - but:
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(store.path / MODEL / name, folder / name)


def _is_untied(checkpoint: Checkpoint, tensor: Tensor) -> bool:
    return checkpoint.adapter is not None and checkpoint.adapter.unties(tensor)


def _untie(config: dict[str, Any]) -> None:
    for part in (config, config.get("text_config") or {}):
        part["tie_word_embeddings"] = False


def _trained_tensors(
    store: Store, checkpoint: Checkpoint, base: Checkpoint, dtype: str | None
) -> dict[str, LazyTensor]:
    """Return the checkpoint's tensors by their names on disk, in the order of the store."""
    warned: set[str] = set()

    def stored(tensor: Tensor) -> LazyTensor:
        target = DTYPES[tensor.dtype if dtype is None else "fp32" if tensor.name in store.model["fp32"] else dtype]

        def read(values: Reader, start: int, stop: int) -> torch.Tensor:
            masters = values(start, stop)
            if not (finite := np.isfinite(masters.numpy())).all():
                _refuse_ruined(store, checkpoint.step, tensor, start, finite)
                if tensor.name not in warned:
                    warned.add(tensor.name)
                    logger.warning("%s has values that are not finite, as it had before training.", tensor.name)
            return _narrowed(masters, target, tensor.name)

        return LazyTensor(
            tensor.shape, target, lambda: partial(read, ModelValues(checkpoint, base).reader(tensor.name))
        )

    def apart(tensor: Tensor) -> list[Tensor]:
        names = (tensor.name, *tensor.aliases)
        return (
            [replace(tensor, name=name, source_names=()) for name in names]
            if _is_untied(checkpoint, tensor)
            else [tensor]
        )

    @lru_cache(maxsize=1)
    def model() -> Any:
        return build_skeleton(load_config(store.model_folder()), torch.float32, attention=store.model["attention"])

    rearranged: dict[str, dict[str, LazyTensor]] = {}
    loaded: dict[str, dict[str, torch.Tensor]] = {}

    def load(unit: str, name: str) -> torch.Tensor:
        if unit not in loaded:
            loaded.clear()
            loaded[unit] = naming.revert(model(), {key: lazy.load() for key, lazy in rearranged[unit].items()})
        return loaded[unit][name]

    tensors: dict[str, LazyTensor] = {}
    for unit in store.layout.units:
        own = [each for tensor in unit.tensors for each in apart(tensor)]
        for tensor in own:
            tensors |= dict.fromkeys(tensor.source_names, stored(tensor))
        rearranged[unit.name] = {each.name: stored(each) for each in own if not each.source_names}
        if rearranged[unit.name]:
            shapes = naming.revert(model(), {name: lazy.meta() for name, lazy in rearranged[unit.name].items()})
            tensors |= {name: LazyTensor.whole(like, partial(load, unit.name, name)) for name, like in shapes.items()}
    return tensors


def _refuse_ruined(store: Store, step: int, tensor: Tensor, start: int, finite: np.ndarray) -> None:
    """Raise if training has ruined the tensor.

    `finite` says which of its values from `start` on are finite at `step`.
    """
    with store.checkpoint(0) as first:
        before = stored_reader(first, tensor.name)(start, start + len(finite)).numpy()
    if (np.isfinite(before) & ~finite).any():
        earlier = ", ".join(str(each) for each in store.steps() if each < step)
        raise DivergenceError(
            f"At step {step}, {tensor.name} has weights that are not finite: the run had diverged. Nothing was "
            f"exported. Choose an earlier checkpoint with --step; {store.path} has {earlier}."
        )


def _narrowed(masters: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    if dtype == torch.bfloat16:
        halves = masters.view(torch.int16).view(-1, 2)
        # What is bf16 already keeps its bits, even a NaN.
        return torch.where(halves[:, 0] == 0, halves[:, 1], masters.bfloat16().view(torch.int16)).view(dtype)
    values = masters.to(dtype)
    if dtype == torch.float16 and (values.isinf() & masters.isfinite()).any():
        raise OptionError(f"{name} has values beyond fp16's 65504. Export with --dtype bf16 or --dtype fp32.")
    return values


def _write_shards(folder: Path, tensors: dict[str, LazyTensor], shard_bytes: int, meter: Meter) -> None:
    shards: list[dict[str, LazyTensor]] = []
    size = 0
    for name, tensor in tensors.items():
        if not shards or size + tensor.nbytes > shard_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        write_safetensors(folder / "model.safetensors", tensors, meter.advance)
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        write_safetensors(folder / file_name, shard, meter.advance)
        weight_map |= dict.fromkeys(shard, file_name)
    index = {"metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _edit_json(path: Path, edit: Callable[[dict[str, Any]], object]) -> None:
    before, document = json.loads(path.read_bytes()), json.loads(path.read_bytes())
    edit(document)
    if document != before:
        path.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _set_dtype(dtype: torch.dtype, config: dict[str, Any]) -> None:
    name = str(dtype).removeprefix("torch.")
    if "torch_dtype" not in config:
        config["dtype"] = name
    for part in (config, config.get("text_config") or {}):
        part |= {key: name for key in ("dtype", "torch_dtype") if key in part}


def _apply_chat_format(folder: Path, serving: dict[str, Any]) -> None:
    """Serve the model with the template that it was trained on, and stop on the token that ended its turns."""
    if template := serving.get("chat_template"):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
        (folder / "chat_template.json").unlink(missing_ok=True)
        if (folder / "tokenizer_config.json").exists():
            _edit_json(folder / "tokenizer_config.json", lambda config: config.pop("chat_template", None))

    def add_stops(config: dict[str, Any]) -> None:
        known = config.get("eos_token_id")
        known = known if isinstance(known, list) else [] if known is None else [known]
        if new := [token for token in serving.get("stop_token_ids", ()) if token not in known]:
            config["eos_token_id"] = known + new
            config.pop("_from_model_config", None)

    _edit_json(folder / "generation_config.json", add_stops)
