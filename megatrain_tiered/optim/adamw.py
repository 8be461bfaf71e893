"""AdamW on a range of a unit, with torch's own fused kernel, and the global norm that clips it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatrain_tiered.chunks import ALIGNMENT


class Segment(NamedTuple):
    """A trained range. Its ends are multiples of ALIGNMENT, where cutting leaves the kernel's results unchanged."""

    start: int
    stop: int
    decays: bool


@dataclass(frozen=True, kw_only=True)
class Update:
    """One optimizer step, decided but not yet applied."""

    count: int  # Adam's step number, from 1
    learning_rate: float
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    clip_factor: float


def clip_factor(norm: float, max_norm: float) -> float:
    """As `torch.nn.utils.clip_grad_norm_` computes it."""
    return min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0


def squared_norm(gradient: torch.Tensor) -> torch.Tensor:
    """In fp64. One fp32 sum over a whole unit would lose digits, and an fp64 copy of it would not fit."""
    return torch.linalg.vector_norm(gradient.view(-1, ALIGNMENT), dim=1).double().square().sum()


def apply(
    update: Update,
    segments: Sequence[Segment],
    master: torch.Tensor,
    gradient: torch.Tensor,
    exp_avg: torch.Tensor,
    exp_avg_sq: torch.Tensor,
) -> None:
    """Update the segments of these fp32 tensors in place. `gradient` is clipped in place."""
    if update.clip_factor != 1.0:
        gradient.mul_(update.clip_factor)
    count = torch.full((), update.count, dtype=torch.float32, device=master.device)
    for start, stop, decays in segments:
        weights, gradients, first, second = ([each[start:stop]] for each in (master, gradient, exp_avg, exp_avg_sq))
        torch._fused_adamw_(
            weights,
            gradients,
            first,
            second,
            [],
            [count],
            lr=update.learning_rate,
            beta1=update.beta1,
            beta2=update.beta2,
            weight_decay=update.weight_decay if decays else 0.0,
            eps=update.epsilon,
            amsgrad=False,
            maximize=False,
        )
