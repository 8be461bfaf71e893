"""The arguments of PEFT's LoraConfig, from a run's options or from the adapter that it trains on."""

from typing import Any

import peft

from megatrain_tiered.config import LORA_LISTS, LORA_NUMBERS, TrainOptions, flag
from megatrain_tiered.errors import OptionError, quoted
from megatrain_tiered.option_kinds import is_pattern

_UNDERSTOOD = {*LORA_LISTS.values(), *LORA_NUMBERS.values(), "lora_dropout", "exclude_modules", "fan_in_fan_out"}
_UNDERSTOOD |= {"layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"}
_OF_NO_EFFECT = {"task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"}
_OF_NO_EFFECT |= {"megatron_core", "qalora_group_size", "eva_config", "runtime_config", "init_lora_weights"}
_OF_NO_EFFECT |= {"ensure_weight_tying"}  # unless a tied parameter is adapted, which only the model shows
_KEEPING_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal")  # other ways to initialise rewrite its weights


def given_lists(options: TrainOptions) -> dict[str, Any]:
    lists: dict[str, Any] = {key: [*names] for name, key in LORA_LISTS.items() if (names := getattr(options, name))}
    match lists.get("target_modules"):
        case ["none"]:
            lists["target_modules"] = []
        case [only] if only == "all-linear" or is_pattern(only):
            lists["target_modules"] = only
        case [*several] if {"all-linear", "none"} & {*several}:
            raise OptionError("In --lora-target-modules, all-linear and none stand alone. Name each module instead.")
    return lists


def new_settings(options: TrainOptions) -> dict[str, Any]:
    alpha = options.lora_alpha or 2.0 * (options.lora_r or 0)
    numbers = {"r": options.lora_r, "lora_alpha": int(alpha) if alpha.is_integer() else alpha}
    defaults = {"target_modules": "all-linear", "use_rslora": options.use_rslora}
    return defaults | numbers | given_lists(options) | _dropout(options)


def saved_settings(options: TrainOptions, saved: dict[str, Any]) -> dict[str, Any]:
    defaults = peft.LoraConfig().to_dict()
    unusual = [key for key, value in saved.items() if value and value != defaults.get(key)]
    unusual = [key for key in unusual if key not in _UNDERSTOOD | _OF_NO_EFFECT]
    unusual += ["init_lora_weights"] * (str(saved.get("init_lora_weights", True)).lower() not in _KEEPING_THE_BASE)
    if unusual:
        shown = ", ".join(f"{key} {quoted(saved[key])}" for key in unusual)
        raise OptionError(
            f"The adapter in {options.init_adapter} has {shown}. Only plain LoRA and rsLoRA can train on."
        )
    for name, key in LORA_NUMBERS.items():
        if (given := getattr(options, name)) and given != (own := saved.get(key, defaults[key])):
            raise OptionError(
                f"{flag(name)} is {given}, but the adapter in {options.init_adapter} has {own}. Leave it out."
            )
    return {key: value for key, value in saved.items() if key in _UNDERSTOOD} | _dropout(options)


def _dropout(options: TrainOptions) -> dict[str, float]:
    return {} if options.lora_dropout is None else {"lora_dropout": options.lora_dropout}
