"""What the three tools have in common, since each is built on transformers' Trainer."""

import importlib.util
import math
from collections.abc import Callable

from megatrain_tiered.recipes.draft import Draft
from megatrain_tiered.recipes.keys import truth

LORA = (
    "lora_r",
    "lora_alpha",
    "lora_dropout",
    "lora_target_modules",
    "lora_target_parameters",
    "lora_modules_to_save",
    "use_rslora",
)
# Options that the functions below derive, although the tools have keys of the same names.
CLAIMED = ("warmup_steps", "eval_steps", "eval_on_start", "save_steps", "early_stopping_patience", "report_to", *LORA)
_STRATEGIES = ("no", "steps", "epoch")


def set_batch(draft: Draft, rows: int | None, default_rows: int, devices: int) -> None:
    """Set the batch from the rows on each device, and the steps over which gradients are accumulated."""
    if draft.options.get("batch_size") and (rows or "gradient_accumulation_steps" in draft.keys):
        draft.keys.refuse("batch_size", "cannot be set together with a batch for each device. Remove one of them.")
    accumulation = draft.keys.count("gradient_accumulation_steps", 1)
    draft.set(batch_size=(rows or default_rows) * accumulation * devices, micro_batch_size=rows)


def set_warmup(draft: Draft, default_share: float = 0.0) -> None:
    steps, share = draft.keys.number("warmup_steps"), draft.keys.number("warmup_ratio")
    if share is not None and share > 1:
        draft.keys.invalid("warmup_ratio", share, "a share from 0 to 1")
    elif steps is None and share is None:
        draft.set(warmup_steps=default_share or None)
    else:  # a warm-up of 1 would be one step
        draft.set(warmup_steps=steps or min(share or 0, math.nextafter(1, 0)))


def share_of_run(draft: Draft, times_an_epoch: float) -> float | None:
    """Return the interval of something that happens so often in an epoch, or None if that is only at the end."""
    times = times_an_epoch * float(draft.setting("num_train_epochs", 1))
    return 1 / times if times > 1 else None


def _epoch(draft: Draft, key: str) -> float | None:
    """Return an epoch as a share of the run, which is not known if the run is counted in steps."""
    if float(draft.setting("max_steps", -1)) > 0:
        draft.differs(f"{key} is epoch, but the run is counted in steps, so it is not applied.")
        return None
    return share_of_run(draft, 1)


def set_saving(draft: Draft, times_an_epoch: float | None = None) -> None:
    keys = draft.keys
    strategy = keys.choice("save_strategy", (*_STRATEGIES, "best"))
    if times_an_epoch or strategy == "epoch":
        keys.ignore("save_steps")
        draft.set(save_steps=share_of_run(draft, times_an_epoch) if times_an_epoch else _epoch(draft, "save_strategy"))
    elif strategy in (None, "steps"):
        draft.copy(save_steps="save_steps")
    else:
        draft.findings.ignored.append("save_strategy")
        keys.ignore("save_steps")
    if keys.switch("load_best_model_at_end") or strategy == "best":
        if evaluates(draft) and not draft.setting("no_save"):
            draft.set(keep_best=True)
            draft.differs("The best checkpoint is kept beside the last, and `export --step best` takes it.")
        else:
            draft.findings.ignored.append("load_best_model_at_end")


def eval_strategy(draft: Draft) -> str | None:
    return draft.keys.choice(draft.keys.spelling("eval_strategy", "evaluation_strategy"), _STRATEGIES)


def evaluates(draft: Draft) -> bool:
    return bool(draft.setting("eval_data") or draft.setting("eval_split"))


def hold_out(draft: Draft, size: float | None, key: str) -> None:
    if size and not draft.chosen("eval_data", "eval_split"):
        draft.put("eval_split", size, key)


def set_evaluation(draft: Draft, strategy: str | None, *, default_steps: float | None, patience_key: str) -> None:
    """Set when to evaluate. With no strategy, `eval_steps` alone says so, as it does in our own configs."""
    keys = draft.keys
    if not evaluates(draft) or strategy == "no":
        if strategy in ("steps", "epoch") and default_steps:
            keys.refuse("eval_strategy", f"is {strategy!r}, but no data is held out. Hold some out, or set it to no.")
        keys.ignore("eval_steps", "eval_on_start", patience_key)
        return
    if strategy == "epoch":
        keys.ignore("eval_steps")
        draft.set(eval_steps=_epoch(draft, "eval_strategy"))
    elif "eval_steps" in keys:
        draft.copy(eval_steps="eval_steps")
    elif strategy == "steps" and default_steps:
        draft.put("eval_steps", keys.peek("logging_steps") or default_steps, "logging_steps")
    draft.set(eval_on_start=keys.switch("eval_on_start", None))
    if draft.setting("eval_steps"):
        draft.copy(early_stopping_patience=patience_key)
    keys.ignore(patience_key)


def set_precision(draft: Draft, *, bf16: bool | None, fp16: bool) -> None:
    if bf16:
        draft.set(compute_dtype="bf16")
    elif fp16 and not draft.chosen("compute_dtype"):
        draft.differs("There is no fp16: the run computes in bf16 where the hardware has it, and else in fp32.")
    elif bf16 is False:
        draft.set(compute_dtype="fp32")


def note_quantisation(draft: Draft, *keys: str) -> None:
    for key in keys:
        if truth(draft.keys.take(key)) not in (None, False, "none"):
            draft.differs(f"{key} is not applied: the model is trained unquantised, since it need not fit in the GPU.")


def set_trackers(draft: Draft) -> None:
    """Keep TensorBoard, which writes only into the store. The others need an account, or do not exist here."""
    names = [] if draft.keys.peek("report_to") is False else draft.keys.names("report_to", commas=True)
    draft.keys.ignore("report_to")
    if draft.keys.switch("use_tensorboard"):
        names.append("tensorboard")
    if "tensorboard" in names and importlib.util.find_spec("tensorboard"):
        draft.set(report_to=["tensorboard"])
        names.remove("tensorboard")
    draft.findings.ignored += [f"report_to {name}" for name in names if name != "none"]


def set_dropout(draft: Draft, default: float = 0.0, *, off_in_dpo: bool = True) -> None:
    dropout = draft.keys.number("lora_dropout")
    if off_in_dpo and draft.setting("objective") == "dpo":  # TRL's DPOTrainer turns every dropout off
        draft.findings.ignored += ["lora_dropout"] * (dropout is not None)
        draft.set(lora_dropout=0.0)
    else:
        draft.put("lora_dropout", default if dropout is None else dropout, "lora_dropout")


def set_targets(draft: Draft, modules: list[str]) -> None:
    """Set what is adapted. Where no module is named, PEFT takes the usual ones of the architecture."""
    draft.copy(lora_target_parameters="lora_target_parameters", lora_modules_to_save="lora_modules_to_save")
    if draft.setting("lora_target_parameters") and draft.keys.take_empty_list("lora_target_modules"):
        modules = modules or ["none"]
    if not modules and not draft.chosen("lora_target_modules"):
        with draft.needing_model("The default of lora_target_modules"):
            modules = draft.model.usual_lora_targets() or ["none"] * bool(draft.setting("lora_target_parameters"))
            if not modules:
                draft.keys.refuse("lora_target_modules", "is missing, and PEFT has no default for this model. Add it.")
    draft.set(lora_target_modules=modules or None)


def freeze_all_but(draft: Draft, key: str, is_trained: Callable[[str], object]) -> None:
    with draft.needing_model(key):
        names = draft.model.tensor_names()
        frozen = [name for name in names if not is_trained(name)]
        if len(frozen) == len(names):
            draft.keys.refuse(key, f"leaves nothing to train. This model's names look like {names[1]!r}.")
        draft.set(freeze=frozen or None)


def set_trainer_options(draft: Draft, *, devices_key: str) -> None:
    """Map the keys that TRL and LLaMA-Factory both pass to TrainingArguments, with its defaults."""
    keys = draft.keys
    draft.set(num_train_epochs=3.0)
    set_batch(draft, keys.count("per_device_train_batch_size"), 8, keys.count(devices_key, draft.ranks))
    set_warmup(draft)
    set_trackers(draft)
    if keys.switch(keys.spelling("use_cpu", "no_cuda")):
        draft.set(device="cpu")
    if keys.choice("train_sampling_strategy", ("random", "sequential", "group_by_length")) == "sequential":
        draft.set(no_shuffle=True)
