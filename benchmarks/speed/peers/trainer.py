"""transformers' Trainer with the whole model on the device: fp32 weights, bf16 autocast and fused AdamW.

Under LoRA the base is bf16, and PEFT's adapters are fp32.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

from benchmarks.speed.cases import Case
from benchmarks.speed.peers.batches import micro_batch_size, micro_batches
from benchmarks.speed.peers.common import Stopwatch, compile_layers, model_of, set_up
from benchmarks.speed.steps import Duration, Result
from benchmarks.speed.workloads import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY


class _Timing(TrainerCallback):
    """A step lasts from the end of the one before it to its own log."""

    def __init__(self, watch: Stopwatch) -> None:
        self._watch = watch

    def on_train_begin(self, *arguments: Any, **objects: Any) -> None:
        self._watch.start()

    def on_log(self, args: Any, state: Any, control: Any, logs: Result, **objects: Any) -> None:
        if "loss" in logs:
            self._watch.stop(logs["loss"])
            control.should_training_stop = self._watch.is_over
            self._watch.start()


def _model(case: Case) -> Any:
    """Layers are compiled one by one, for any shape, so that one graph serves them all."""
    model = model_of(case.workload, torch.float32)
    if case.settings["torch_compile"]:
        model.loss_function = torch.compile(model.loss_function, dynamic=True)
        compile_layers(model, dynamic=True)
    return model


def run(case: Case, duration: Duration, scratch: Path) -> Result:
    device, steps = set_up(case), case.settings["warm_steps"] + duration.most_steps
    arguments = TrainingArguments(
        output_dir=str(scratch),
        use_cpu=device.type == "cpu",
        bf16=True,
        optim="adamw_torch_fused",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        weight_decay=WEIGHT_DECAY,
        max_grad_norm=MAX_GRAD_NORM,
        max_steps=steps,
        per_device_train_batch_size=1,  # an item of the dataset is a whole micro-batch
        gradient_accumulation_steps=case.workload.sequences // micro_batch_size(case),
        train_sampling_strategy="sequential",
        gradient_checkpointing=case.settings["recompute"],
        remove_unused_columns=False,
        logging_steps=1,
        logging_nan_inf_filter=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    watch = Stopwatch(case, duration, device)
    Trainer(
        model=_model(case),
        args=arguments,
        train_dataset=[batch for step in range(steps) for batch in micro_batches(case, step)],
        data_collator=lambda items: items[0],
        callbacks=[_Timing(watch)],
    ).train()
    return watch.result()
