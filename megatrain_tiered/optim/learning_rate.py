"""The learning rate of each step, from transformers' own schedules."""

import math
from collections.abc import Callable

import torch
from transformers import get_scheduler

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.errors import OptionError


def learning_rates(options: TrainOptions, total_steps: int) -> Callable[[int], float]:
    """A function of the step number, from 1. It has no state, so a resumed run needs none saved."""
    warmup = options.warmup_steps
    try:
        scheduler = get_scheduler(
            options.lr_scheduler_type,
            torch.optim.SGD([torch.zeros(())], lr=options.learning_rate),
            num_warmup_steps=int(warmup) if warmup >= 1 else math.ceil(warmup * total_steps),
            num_training_steps=total_steps,
            scheduler_specific_kwargs=options.lr_scheduler_kwargs,
        )
    except (TypeError, ValueError, ZeroDivisionError) as error:
        raise OptionError(
            f"--lr-scheduler-type {options.lr_scheduler_type} cannot be set up: {error}. Check --lr-scheduler-kwargs."
        ) from error
    factor = scheduler.lr_lambdas[0]
    return lambda step: options.learning_rate * factor(step - 1)
