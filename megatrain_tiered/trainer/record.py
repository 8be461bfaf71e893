"""What a checkpoint remembers of its run, and whether a command may resume that run."""

import dataclasses
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatrain_tiered.common.quantities import NUMBER_LIMIT
from megatrain_tiered.config import LORA_LISTS, LORA_NUMBERS, TrainOptions, flag
from megatrain_tiered.data.dataset import Dataset
from megatrain_tiered.data.records import REVISION
from megatrain_tiered.errors import OptionError, StoreError
from megatrain_tiered.interchange.peft_files import checksum_in
from megatrain_tiered.option_kinds import split_names
from megatrain_tiered.store.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_FIXED_BESIDES_OPTIMIZER = ("batch_size", "seed", "no_shuffle", "freeze", "packing", "eval_split")
_SHAPING_DATA = ("max_length", "long_rows", "chat_template", "column", "train_on")


def fixed_options(options: TrainOptions) -> dict[str, Any]:
    """Return the options that define a run, as they are in JSON."""
    fields = dataclasses.fields(options)
    names = [
        each.name
        for each in fields
        if each.metadata["group"] in ("optimizer", "objective", "lora") and each.name != "lean"
    ]
    names += _FIXED_BESIDES_OPTIMIZER
    fixed = {name: sorted(value) if isinstance(value := getattr(options, name), tuple) else value for name in names}
    if options.lora_r and not options.init_adapter:  # a default that is spelt out is no difference
        defaults = {"lora_alpha": 2.0 * options.lora_r, "lora_dropout": 0.0, "lora_target_modules": ["all-linear"]}
        fixed |= {name: fixed[name] or default for name, default in defaults.items()}
    folder = options.init_adapter and os.path.normpath(options.init_adapter)
    return fixed | {"init_adapter": folder, "objective": options.objective_name}


def data_options(options: TrainOptions) -> dict[str, Any]:
    """Return the options that count only through the tokens that they give.

    They are kept to explain a difference in those.
    """
    return {
        name: list(value) if isinstance(value := getattr(options, name), tuple) else value for name in _SHAPING_DATA
    }


def check_shape(checkpoint: Checkpoint) -> None:
    """Check the types in a run's record.

    A manifest's checksum shows that it is undamaged, not that it is well formed.
    """
    record = checkpoint.run
    try:
        counts = [record["rounding"][key] for key in ("micro_batch_tokens", "loss_slice_tokens")]
        counts += [record["rounding"]["micro_batch_size"] or 1, record["total_steps"], record["updates"] + 1]
        for step in (record.get(key, 0) for key in ("last_updated", "last_finite")):
            counts += [step + 1, checkpoint.step + 1 - step]
        tables = (record["options"], record["data"]["options"], record["serving"])
        valid = (
            all(type(count) is int and 0 < count < NUMBER_LIMIT for count in counts) and "fingerprint" in record["data"]
        )
        valid &= all(isinstance(table, dict) for table in tables)
        valid &= record["rounding"]["compute_dtype"] in ("bf16", "fp32") and record["id"].isalnum()
    except (KeyError, TypeError, AttributeError):
        valid = checkpoint.step == 0 and record.keys() <= {"origin", "serving"}
    if not valid:
        raise StoreError(f"{checkpoint.path} has no valid record of its run. Start from its weights with --output-dir.")


def check_options(store: Path, checkpoint: Checkpoint, options: TrainOptions) -> None:
    record, now = checkpoint.run, fixed_options(options)
    as_read_now = TrainOptions(lr_scheduler_kwargs=record["options"].get("lr_scheduler_kwargs")).lr_scheduler_kwargs
    # A run from before an option existed had its default.
    earlier = fixed_options(TrainOptions()) | record["options"] | {"lr_scheduler_kwargs": as_read_now}
    earlier |= {name: sorted(split_names(map(str, earlier[name] or ()))) for name in LORA_LISTS}
    if (adapter := checkpoint.adapter) and options.init_adapter and earlier["init_adapter"]:
        alike = [name for name, key in LORA_NUMBERS.items() if not now[name] or now[name] == adapter.config.get(key)]
        if (checksum := checksum_in(options.init_adapter)) == adapter.start_checksum:
            alike.append("init_adapter")
        elif checksum and now["init_adapter"] == earlier["init_adapter"]:
            logger.warning(
                "%s is no longer the adapter that the run in %s began with, and is not used. To start from it, pass "
                "a new --output-dir.",
                *(options.init_adapter, store),
            )
        now |= {name: earlier[name] for name in alike}
    if differences := _differences(earlier, now):
        raise _refusal(store, checkpoint.step, f"other options: {differences}")


def check_state(store: Path, checkpoint: Checkpoint, planes: Sequence[str]) -> None:
    if checkpoint.step and not set(planes) <= set(checkpoint.planes):
        way = "`export --adapter` and --init-adapter" if checkpoint.adapter else "--output-dir"
        raise StoreError(
            f"`prune` has dropped the optimizer's state from step {checkpoint.step} of {store}, so that run cannot go "
            f"on. Start a new run from its weights with {way}."
        )


def data_record(options: TrainOptions, dataset: Dataset) -> dict[str, Any]:
    return {"fingerprint": dataset.fingerprint, "options": data_options(options), "revision": REVISION}


def check_data(store: Path, step: int, record: dict[str, Any], options: TrainOptions, dataset: Dataset) -> None:
    if record["data"]["fingerprint"] == dataset.fingerprint:
        return
    differences = _differences(record["data"]["options"], data_options(options))
    if differences or "revision" in record["data"] or not dataset.revised:
        raise _refusal(store, step, f"other data: {differences or 'its tokens differ from those of --data'}")
    logger.warning(
        "The run was begun by a version that read some of these rows differently, so its tokens have changed. "
        "It goes on with the corrected ones. Make sure that --data is the same as before, which cannot be checked."
    )


def note_new_length(record: dict[str, Any], options: TrainOptions, total_steps: int) -> None:
    if record["total_steps"] != total_steps:
        bends = not options.lr_scheduler_type.startswith(("constant", "inverse")) or 0 < options.warmup_steps < 1
        effect = f" That bends its {options.lr_scheduler_type} learning-rate curve from here on." if bends else ""
        logger.warning("The run had %d steps, and now has %d.%s", record["total_steps"], total_steps, effect)


def note_new_rounding(before: dict[str, Any], now: dict[str, Any]) -> None:
    changes = [f"{key} was {before[key]}, is {now[key]}" for key in now if key in before and before[key] != now[key]]
    if changes:
        logger.warning("The resumed run will not round exactly as an undisturbed one would: %s.", "; ".join(changes))


def _differences(before: dict[str, Any], now: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return "not set" if value is None or value == [] else str(value)

    changed = [name for name in now if name in before and before[name] != now[name]]
    return ", ".join(f"{flag(name)} was {shown(before[name])} and is now {shown(now[name])}" for name in changed)


def _refusal(store: Path, step: int, difference: str) -> OptionError:
    return OptionError(
        f"{store} holds a run at step {step} with {difference}. "
        "Repeat the earlier command to resume it, or start a new run from its weights with --output-dir."
    )
