"""From LoRA's options to an adapter. PEFT decides what they mean, on a model without weights."""

import json
import logging
import re
import warnings
from collections import defaultdict
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners import lora
from peft.utils import ModulesToSaveWrapper

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.errors import OptionError
from megatrain_tiered.interchange import peft_files
from megatrain_tiered.interchange.lora_settings import given_lists, new_settings, saved_settings
from megatrain_tiered.interchange.target_refusals import (
    MAMBA_TYPES,
    adaptable_in,
    asker,
    refusal,
    refuse_no_targets,
    refuse_unmatched,
    savable_in,
)
from megatrain_tiered.model.lora import is_product
from megatrain_tiered.store.adapter import Adapter, Target, adapter_unit_name
from megatrain_tiered.store.layout import Layout, Tensor, Unit

logger = logging.getLogger(__name__)

_PEFT_ERRORS = (ValueError, TypeError, AttributeError, re.error)
_DEFAULT = "default"  # PEFT's name for a model's only adapter


class Targeted(NamedTuple):
    adapter: Adapter
    start: peft_files.SavedAdapter | None  # of --init-adapter


class _Injected(NamedTuple):
    """What PEFT has added to a model."""

    model: Any
    targets: list[Target]
    copies: list[str]  # parameters that train in full
    buffers: list[str]  # of the same modules
    saved_modules: dict[str, bool]  # all that it has copied, each with whether text reaches it
    unreached: list[str]  # adapted modules that text never reaches

    @property
    def changed(self) -> set[str]:
        return {*(each.name for each in self.targets), *self.copies}


def target(model: Any, layout: Layout, options: TrainOptions) -> Targeted:
    """Make the adapter that the options ask for. `model` is a skeleton, which is used up by this."""
    saved = peft_files.read_config(options.init_adapter) if options.init_adapter else None
    choices, savable, head = adaptable_in(model, layout), savable_in(model, layout), model.get_output_embeddings()
    head_names = {name for name, module in model.named_modules() if module is head}
    routers = [
        name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear) and not is_product(module)
    ]
    settings = new_settings(options) if saved is None else saved_settings(options, saved)
    if saved is None and settings["target_modules"] == "all-linear" and model.config.model_type in MAMBA_TYPES:
        settings["exclude_modules"] = ["out_proj"]
    lists = {} if saved is None else given_lists(options)
    asked = _changed_by(deepcopy(model), layout, settings | lists) if lists else None
    refuse_no_targets(options, choices)
    try:
        injected = _inject(model, layout, settings)
    except _PEFT_ERRORS as error:
        raise OptionError(refusal(error, options, choices)) from None

    targets, copies = injected.targets, injected.copies
    refuse_unmatched(options, targets, copies, choices, savable)
    if not targets:
        raise OptionError(f"{asker(options)} matches nothing that text passes through. {choices}")
    if asked is not None and asked != injected.changed:
        logger.warning("%s has other targets than the options name, and its own train.", options.init_adapter)
    beside: dict[str, list[Tensor]] = defaultdict(list)
    for name, each in [*((each.name, each) for each in targets), *((name, None) for name in copies)]:
        found = layout.find(name)
        assert found
        unit, tensor = found
        unit = layout.units[-1] if name.rpartition(".")[0] in head_names else unit  # a tied head has no tensor there
        beside[unit.name] += each.factors(tensor.shape) if each else [Tensor(name, tensor.shape, tensor.dtype)]
    units = tuple(Unit.packed(adapter_unit_name(name), beside[name]) for name in layout.by_name if name in beside)
    routers = [name for name in routers if any(each.name == f"{name}.weight" for each in targets)]
    described = _described(injected, routers)
    adapter = Adapter(replace(layout, units=units), tuple(targets), tuple(injected.buffers), described)
    if not options.init_adapter:
        return Targeted(adapter, None)
    if saved and saved.get("ensure_weight_tying") and any(map(adapter.unties, layout.units[0].tensors)):
        raise OptionError(
            f"The adapter in {options.init_adapter} has ensure_weight_tying, but adapting the embedding or the head "
            "unties them here."
        )
    start = peft_files.SavedAdapter(options.init_adapter, adapter, layout, injected.model, choices)
    return Targeted(replace(adapter, start_checksum=start.checksum), start)


def _inject(model: Any, layout: Layout, settings: dict[str, Any]) -> _Injected:
    with warnings.catch_warnings(action="ignore"), torch.device("meta"):
        adapted = peft.PeftModel(model, peft.LoraConfig(task_type="CAUSAL_LM", **settings))
    injected = _Injected(adapted, [], [], [], {}, [])
    for path, module in model.named_modules():
        own = path.replace(".base_layer", "")
        if isinstance(module, ModulesToSaveWrapper):
            parameters = dict(module.original_module.named_parameters(own))
            copies = [name for name in parameters if layout.find(name)]
            injected.saved_modules[own] = reached = bool(copies or not parameters)
            state = module.original_module.state_dict(prefix=f"{own}.") if reached else {}
            injected.copies.extend(copies)
            injected.buffers.extend(name for name in state if name not in copies)
        elif isinstance(module, lora.LoraLayer):
            name = f"{own}.{getattr(module, 'parameter_name', 'weight')}"
            if found := layout.find(name):
                injected.targets.append(_target(name, len(found[1].shape), path, module))
            else:
                injected.unreached.append(own)
    return injected


def _changed_by(model: Any, layout: Layout, settings: dict[str, Any]) -> set[str]:
    try:
        return _inject(model, layout, settings).changed
    except (*_PEFT_ERRORS, OptionError):
        return set()


def _target(name: str, dimensions: int, path: str, module: Any) -> Target:
    if not isinstance(module, lora.Linear | lora.Embedding | lora.ParamWrapper):
        raise OptionError(
            f"{name} belongs to a {type(module.get_base_layer()).__name__}, which cannot be adapted here."
        )
    looks_up = isinstance(module, lora.Embedding)
    transposed = getattr(module.get_base_layer(), "is_transposed", False) if dimensions == 3 else module.fan_in_fan_out
    ends = ("lora_embedding_A", "lora_embedding_B") if looks_up else ("lora_A.weight", "lora_B.weight")
    a, b = (f"{peft_files.PREFIX}{path}.{end}" for end in ends)
    dropout = 0.0 if looks_up else getattr(module.lora_dropout[_DEFAULT], "p", 0.0)  # PEFT has none on an embedding
    return Target(name, module.r[_DEFAULT], module.scaling[_DEFAULT], dropout, bool(transposed or looks_up), (a, b))


def _described(injected: _Injected, routers: list[str]) -> dict[str, Any]:
    """Return adapter_config.json, so that PEFT builds just the adapters that were trained.

    `routers` are linear modules that return more than their product, which PEFT can run only as parameters.
    """
    config, saved = injected.model.peft_config[_DEFAULT], injected.saved_modules
    document = json.loads(json.dumps(config.to_dict(), default=sorted)) | {"inference_mode": True}
    excluded, more = document["exclude_modules"] or [], [*injected.unreached, *routers]
    if more and isinstance(excluded, str):
        document["exclude_modules"] = "|".join([f"(?:{excluded})", *map(re.escape, more)])
    elif more:
        document["exclude_modules"] = sorted({*excluded, *more})
    if not all(saved.values()):
        document["modules_to_save"] = [name for name, reached in saved.items() if reached] or None
    if routers:
        document["target_parameters"] = sorted(
            {*(document["target_parameters"] or ()), *(f"{name}.weight" for name in routers)}
        )
    return document
