"""PEFT's files, read and written.

For a stack of experts they have A as (experts x rank, inputs), and B as (outputs, rank x experts).
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad

from megatrain_tiered.chunks import cut
from megatrain_tiered.errors import ModelError, OptionError
from megatrain_tiered.interchange.lazy import LazyTensor
from megatrain_tiered.interchange.source import json_object
from megatrain_tiered.interchange.tensor_files import read_pickled, read_safetensors
from megatrain_tiered.model.skeleton import first_line
from megatrain_tiered.store import files
from megatrain_tiered.store.adapter import Adapter
from megatrain_tiered.store.checkpoint import Checkpoint
from megatrain_tiered.store.layout import Layout, Tensor
from megatrain_tiered.store.store import CARRIED, MODEL, Store
from megatrain_tiered.store.values import stored_reader, stored_tensor
from megatrain_tiered.store.widening import Reader

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS, _PICKLED = "adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"
PREFIX = "base_model.model."
_PIECE_ELEMENTS = 1 << 22


def _peft_name(adapter: Adapter, name: str) -> str:
    target = adapter.target_of.get(name)
    return target.peft_names[target.factor_names.index(name)] if target else PREFIX + name


def _is_stacked(adapter: Adapter, tensor: Tensor) -> bool:
    return tensor.name in adapter.target_of and len(tensor.shape) == 3


def _to_peft(adapter: Adapter, tensor: Tensor, values: torch.Tensor) -> torch.Tensor:
    if not _is_stacked(adapter, tensor):
        return values
    target = adapter.target_of[tensor.name]
    if tensor.name == target.factor_names[0]:
        return values[:, : target.rank].flatten(0, 1)
    return values[..., : target.rank].permute(1, 2, 0).flatten(1)


def _from_peft(adapter: Adapter, tensor: Tensor, values: torch.Tensor) -> torch.Tensor:
    target, (experts, rows, columns) = adapter.target_of[tensor.name], tensor.shape
    if tensor.name == target.factor_names[0]:
        return pad(values.reshape(experts, target.rank, columns), (0, 0, 0, rows - target.rank))
    return pad(values.reshape(rows, target.rank, experts).permute(2, 0, 1), (0, columns - target.rank))


def _peft_shape(adapter: Adapter, tensor: Tensor) -> tuple[int, ...]:
    return tuple(_to_peft(adapter, tensor, torch.empty(tensor.shape, device="meta")).shape)


def tensors_of(
    store: Store, checkpoint: Checkpoint, narrow: Callable[[str, torch.Tensor], torch.Tensor], dtype: torch.dtype
) -> dict[str, LazyTensor]:
    """Return the contents of PEFT's file for a checkpoint. `narrow` turns a named tensor's masters into `dtype`."""
    adapter = checkpoint.adapter
    assert adapter

    def open_(tensor: Tensor) -> Reader:
        if _is_stacked(adapter, tensor):
            flat = _to_peft(adapter, tensor, stored_tensor(checkpoint, tensor.name)).flatten()
            return lambda start, stop: narrow(tensor.name, flat[start:stop])
        read = stored_reader(checkpoint, tensor.name)
        return lambda start, stop: narrow(tensor.name, read(start, stop))

    tensors = {
        _peft_name(adapter, tensor.name): LazyTensor(_peft_shape(adapter, tensor), dtype, partial(open_, tensor))
        for unit in adapter.layout.units
        for tensor in unit.tensors
    }
    carried = read_safetensors(store.path / MODEL / CARRIED) if CARRIED in store.model_files else {}
    names = {PREFIX + name: store.model["buffers"].get(name, name) for name in adapter.buffers}
    return tensors | {key: carried[name] for key, name in names.items() if name in carried}


def read_config(folder: str) -> dict[str, Any]:
    path = Path(folder, CONFIG)
    if not path.is_file():
        raise OptionError(
            f"--init-adapter {folder} has no {CONFIG}. Give the folder that PEFT or `export --adapter` wrote."
        )
    with files.explained("read", path):
        return json_object(path)


def checksum_in(folder: str) -> str | None:
    """Return the checksum that a `SavedAdapter` of this folder would have, or None if it is gone."""
    with files.explained("read", Path(folder)):
        return files.file_checksum(path) if (path := _weights_file(folder)) else None


def _weights_file(folder: str) -> Path | None:
    return next((path for name in (WEIGHTS, _PICKLED) if (path := Path(folder, name)).is_file()), None)


class SavedAdapter:
    """The tensors of an adapter that PEFT has saved, checked against those of `adapter`.

    `layout` is the base's, `model` is PEFT's model without weights, and `choices` says what could be adapted in it.
    """

    def __init__(self, folder: str, adapter: Adapter, layout: Layout, model: Any, choices: str) -> None:
        self._adapter, self._folder = adapter, folder
        if (path := _weights_file(folder)) is None:
            raise OptionError(f"--init-adapter {folder} has neither {WEIGHTS} nor {_PICKLED}.")
        with files.explained("read", path):
            found = (read_safetensors if path.name == WEIGHTS else read_pickled)(path)
            self.checksum = files.file_checksum(path)
        own = (tensor for unit in adapter.layout.units for tensor in unit.tensors)
        shapes = {_peft_name(adapter, tensor.name): _peft_shape(adapter, tensor) for tensor in own}
        self._tensors = found if shapes.keys() <= found.keys() else _as_peft_loads(found, model, folder)
        # It may have been made on the text part alone. A pattern with a whole name would then lose its module.
        if not (
            shapes.keys() <= self._tensors.keys() or any("model" in each for each in adapter.config["alpha_pattern"])
        ):
            whole = {name.replace(".language_model.", ".", 1): name for name in shapes}
            self._tensors = {whole.get(name, name): tensor for name, tensor in self._tensors.items()}
        other = f"The adapter in {folder} is not one of this model"
        for name, shape in shapes.items():
            if name not in self._tensors:
                raise ModelError(f"{other}: it has no {name.removeprefix(PREFIX)}. {choices}")
            if self._tensors[name].shape != shape:
                has = f"{name.removeprefix(PREFIX)} has the shape {self._tensors[name].shape}"
                raise ModelError(f"{other}: its {has}, and would need {shape}. {choices}")
        known = {re.sub(r"\.(modules_to_save\.)?default\b", "", name) for name in model.state_dict()}
        unused = sorted(self._tensors.keys() - shapes.keys() - {PREFIX + name for name in adapter.buffers})
        if foreign := next((name for name in unused if name not in known and ".lora_" in name), None):
            raise ModelError(f"{other}: it has {foreign.removeprefix(PREFIX)}, which this model lacks. {choices}")
        # PEFT may save the model's embedding and head beside an adapter, and then loads them over the model's own.
        self._of_base = {}
        for key in list(unused):
            if found_in_base := layout.find(name := key.removeprefix(PREFIX).replace(".base_layer", "")):
                if (shape := self._tensors[key].shape) != found_in_base[1].shape:
                    raise ModelError(f"{other}: its {name} has the shape {shape}, and not {found_in_base[1].shape}.")
                self._of_base[name] = self._tensors[key]
                unused.remove(key)
        if unused:
            logger.warning(
                "%d tensors in %s are left out, since text does not reach them, such as %s.",
                *(len(unused), folder, unused[0].removeprefix(PREFIX)),
            )

    def check_base(self, base: Checkpoint) -> None:
        """Refuse an adapter that was saved with weights of the model, if those are not the ones in `base`."""
        for name, lazy in self._of_base.items():
            saved, stored = lazy.open(), stored_reader(base, name)
            if not all(
                stored(*span).to(lazy.dtype).equal(saved(*span)) for span in cut(lazy.elements, _PIECE_ELEMENTS)
            ):
                raise ModelError(
                    f"The adapter in {self._folder} comes with its own {name}, which is not the model's. Load it with "
                    "PEFT, save the model that `unload()` returns, and convert that as its base."
                )

    def reader(self, tensor: Tensor) -> Reader:
        """Return a reader of the values for one of the adapter's tensors."""
        lazy = self._tensors[name := _peft_name(self._adapter, tensor.name)]
        if _is_stacked(self._adapter, tensor):
            stacked = _from_peft(self._adapter, tensor, lazy.load())
            lazy = LazyTensor.whole(stacked, lambda: stacked)
        read = lazy.open()

        def checked(start: int, stop: int) -> torch.Tensor:
            if not (values := read(start, stop).float()).isfinite().all():
                raise ModelError(f"{name.removeprefix(PREFIX)} in {self._folder} has values that are not finite.")
            return values

        return checked


def _as_peft_loads(found: dict[str, LazyTensor], model: Any, folder: str) -> dict[str, LazyTensor]:
    """Rename and fuse the tensors of an adapter that was made under transformers 4, a layer at a time."""
    from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers

    layers: dict[str, list[str]] = defaultdict(list)
    for name in found:
        layers[re.sub(r"(\.\d+)\..*", r"\1", name)].append(name)

    def convert(names: list[str], values: Callable[[LazyTensor], torch.Tensor]) -> dict[str, torch.Tensor]:
        state = {name: values(found[name]) for name in names}
        try:
            return convert_peft_adapter_state_dict_for_transformers(model, model.active_peft_config, state)
        except (RuntimeError, ValueError, KeyError, IndexError) as error:
            raise ModelError(
                f"PEFT cannot load the adapter in {folder} onto this model: {first_line(error)}."
            ) from error

    def load(names: list[str], name: str) -> torch.Tensor:
        return convert(names, LazyTensor.load)[name]

    return {
        name: LazyTensor.whole(like, partial(load, names, name))
        for names in layers.values()
        for name, like in convert(names, LazyTensor.meta).items()
    }
