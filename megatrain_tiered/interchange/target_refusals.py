"""Refusing LoRA's targets, with the names that would match."""

import re
from typing import Any

import peft
import torch

from megatrain_tiered.config import LORA_LISTS, TrainOptions, flag
from megatrain_tiered.errors import OptionError, quoted
from megatrain_tiered.model.skeleton import first_line
from megatrain_tiered.option_kinds import is_pattern
from megatrain_tiered.store.adapter import Target
from megatrain_tiered.store.layout import Layout

_FUSED = {"gate_proj": "gate_up_proj", "up_proj": "gate_up_proj", "w1": "gate_up_proj", "w3": "gate_up_proj"}
_FUSED |= {"w2": "down_proj"}  # the experts' parameters that PEFT takes these names of modules for
MAMBA_TYPES = {"falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h"}  # in which PEFT refuses out_proj


def asker(options: TrainOptions) -> str:
    if options.init_adapter:
        return f"the adapter in {options.init_adapter}"
    given = [f"{flag(name)} {' '.join(getattr(options, name))}" for name in LORA_LISTS if getattr(options, name)]
    return " ".join(given) or "--lora-target-modules all-linear"


def adaptable_in(model: Any, layout: Layout) -> str:
    """List the names that would match."""
    modules: dict[str, None] = {}
    parameters: dict[str, None] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        *_, owner, leaf = f".{name}".split(".")
        if layout.find(name) and parameter.ndim > 1 and "bias" not in leaf:
            kind = type(model.get_submodule(name.rpartition(".")[0]))
            if issubclass(kind, torch.nn.Linear | torch.nn.Embedding) or kind.__name__ == "Conv1D":
                modules[owner] = None
            elif "conv" not in name:
                parameters[f"{owner}.{leaf}"] = None
    if model.config.model_type in MAMBA_TYPES:
        modules.pop("out_proj", None)
    further = f", and --lora-target-parameters {', '.join(parameters)}" * bool(parameters)
    return f"In this model, --lora-target-modules can name {', '.join(modules)}{further}."


def savable_in(model: Any, layout: Layout) -> str:
    names = (name for name, _ in model.named_parameters(remove_duplicate=False) if layout.find(name))
    owners = dict.fromkeys(f".{name}".split(".")[-2] for name in names)
    return f"In this model, it can name {', '.join(each for each in owners if each.isidentifier())}."


def refusal(error: Exception, options: TrainOptions, choices: str) -> str:
    if isinstance(error, peft.NoMatchingPeftModuleError):
        return (
            _in_both(options, *options.lora_target_modules)
            or f"{asker(options)} matches nothing in this model. {choices}"
        )
    if "lora_dropout" in str(error):
        return (
            f"{asker(options)} includes this model's experts or routers, which PEFT adapts only without dropout. "
            "Pass --lora-dropout 0, or name other --lora-target-modules."
        )
    kind = re.match(r"Target module (\w+)", str(error))  # the reason follows all of the module's description
    reason = f"it cannot adapt a {kind[1]}" if kind else first_line(error)
    return f"PEFT refuses {asker(options)}: {reason}. {choices}"


def refuse_no_targets(options: TrainOptions, choices: str) -> None:
    if options.lora_target_modules == ("none",) and not (options.lora_target_parameters or options.init_adapter):
        raise OptionError(
            "--lora-target-modules none needs --lora-target-parameters. To train some modules in full and adapt none, "
            f"leave out --lora-r and --freeze the others. {choices}"
        )


def refuse_unmatched(
    options: TrainOptions, targets: list[Target], copies: list[str], choices: str, savable: str
) -> None:
    """Refuse each name that matches nothing. PEFT passes over those as long as another matches."""
    adapted, copied = [f".{each.name}." for each in targets], [f".{name}." for name in copies]
    for option in LORA_LISTS:
        found, hint = (copied, savable) if option == "lora_modules_to_save" else (adapted, choices)
        own = f"{asker(options)}, whose own targets train. Leave it out."
        where = own if options.init_adapter else f"this model. {hint}"
        names = getattr(options, option)
        if (
            option == "lora_target_modules"
            and len(names) == 1
            and (names[0] in ("none", "all-linear") or is_pattern(names[0]))
        ):
            continue
        for name in names:
            start, dot, last = name.rpartition(".")
            if not any(f".{start}{dot}{end}." in each for each in found for end in (last, _FUSED.get(last, last))):
                raise OptionError(
                    _in_both(options, name) or f"{flag(option)} {quoted(name)} matches nothing in {where}"
                )


def _in_both(options: TrainOptions, *names: str) -> str | None:
    """PEFT adapts no module that it saves, so such a name seems to match nothing."""
    both = sorted({*names} & {*options.lora_target_modules} & {*options.lora_modules_to_save})
    return f"{quoted(both[0])} is in --lora-target-modules and in --lora-modules-to-save. Choose one." if both else None
