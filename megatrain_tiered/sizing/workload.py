"""What a run has to do, in sizes. Finding them takes a model with no weights, and the lengths of the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.batches import Fullest
from megatrain_tiered.errors import OptionError
from megatrain_tiered.model.layer_shapes import AttentionShape, attention_shapes
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.model.units import UnitPlan, all_units, is_tied, plan_units, unit_shapes
from megatrain_tiered.optim.optimizer import NOISE_ELEMENTS, NOISY_BYTES, MatrixOptimizer, optimizer_class, planes_of
from megatrain_tiered.planes import MOMENT_SCALES, REMAINDER_8
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing.footprint import Footprint, measure_footprint
from megatrain_tiered.store.adapter import Adapter
from megatrain_tiered.store.layout import Layout

_NEGLIGIBLE_PADDING = 0.01


@dataclass(frozen=True, kw_only=True)
class Workload:
    plans: list[UnitPlan]  # of the stages
    scheduler: Scheduler  # this rank's, with nothing kept or held
    footprint: Footprint
    lengths: Sequence[np.ndarray]  # of the sequences of each dataset, the training data first
    options: TrainOptions
    joinable: bool  # rows that lie end to end give the results that they give alone
    find_attention: Callable[[], Sequence[AttentionShape]]
    router_loss: bool = False  # it needs a forward of the whole step before any backward
    paired: bool = False  # each row is two documents, which stay in one micro-batch

    @cached_property
    def attention(self) -> Sequence[AttentionShape]:
        """Each layer's attention, or nothing if the model cannot run in slices. Only long sequences need it."""
        return self.find_attention()

    @cached_property
    def longest(self) -> int:
        return max(int(each.max()) for each in self.lengths)

    @cached_property
    def fullest(self) -> Sequence[Fullest]:
        """For each dataset, bounds on the rows of any batch that the engine will get."""
        options, (training, *others) = self.options, self.lengths
        if not self.scheduler.trains or options.objective == "dpo":  # these make batches of their own
            return [Fullest.in_any_order(each, options.batch_size) for each in self.lengths]
        seed, steps = None if options.no_shuffle else options.seed, options.total_steps(len(training))
        evaluated = (Fullest.of_steps(each, options.batch_size, None, 1) for each in others)
        return [Fullest.of_steps(training, options.batch_size, seed, steps), *evaluated]

    @cached_property
    def uneven(self) -> bool:
        """Whether padding the training data would cost more than the faster kernels for full rows save."""
        return bool(self.lengths[0].mean() < (1 - _NEGLIGIBLE_PADDING) * self.lengths[0].max())

    @cached_property
    def has_pieces(self) -> bool:
        """Whether widening its experts in pieces would save memory."""
        return max(plan.pieced_elements for plan in self.plans) < max(unit.widened for unit in self.scheduler.units)

    @property
    def rows(self) -> int:
        """The most rows that this rank gets in a step."""
        return ceil_div(self.options.batch_size, self.scheduler.ranks)

    @property
    def filled_rows(self) -> int:
        """The most rows that this rank gets in a step, capped by the largest dataset."""
        return min(self.rows, max(map(len, self.lengths)))

    def optimizer_bytes(self, elements: int) -> int:
        """Estimate the device memory that the optimizer takes, for updates of so many elements at once."""
        rule, noisy = optimizer_class(self.options), {REMAINDER_8, MOMENT_SCALES} & {*self.scheduler.planes}
        shapes = {tensor.shape for plan in all_units(self.plans) for tensor in plan.matrices}
        whole = max(map(rule.matrix_bytes, shapes), default=0) if issubclass(rule, MatrixOptimizer) else 0
        return rule.scratch_bytes * elements + whole + bool(noisy) * NOISY_BYTES * min(elements, NOISE_ELEMENTS)


def with_options(workload: Workload, **changes: Any) -> Workload:
    """Return the workload with other options, of those that change none of its sizes."""
    return replace(workload, options=replace(workload.options, **changes), find_attention=lambda: workload.attention)


def measure_workload(
    layout: Layout,
    staged: StagedModel,
    dtype: torch.dtype,
    options: TrainOptions,
    lengths: Sequence[np.ndarray],
    *,
    sliceable: Callable[[], bool],
    joinable: bool = False,
    adapter: Adapter | None = None,
    router_loss: bool = False,
    longest_answer: int = 0,
    only_reads: Sequence[str] = (),
    device: str | None = None,
    rank: int = 0,
    ranks: int = 1,
) -> Workload:
    """Find the sizes of a run. `device` is the type of device that will do the work, if the model is on another.

    `longest_answer` is that of data in pairs. A run that is forward alone names the planes that it `only_reads`.
    """
    if longest_answer and not joinable:  # a pair is then padded to twice its longer answer
        lengths = [2 * np.minimum(each, longest_answer) for each in lengths]
    if (whole := issubclass(optimizer_class(options), MatrixOptimizer) and not only_reads) and ranks > 1:
        raise OptionError(f"--optim {options.optim} needs each matrix whole, so it runs on one GPU only. Use adamw.")
    plans = plan_units(
        layout, staged, options.freeze, dtype, whole_matrices=whole, adapter=adapter, trains=not only_reads
    )
    shapes, tied = unit_shapes(plans), is_tied(layout, staged)
    with torch.random.fork_rng([staged.device] if staged.device.type == "cuda" else []):
        length = max(int(each.max()) for each in lengths)
        footprint = measure_footprint(staged, plans, dtype, length, device or staged.device.type)
    return Workload(
        plans=plans,
        scheduler=Scheduler(
            shapes,
            layout.chunk_bytes,
            dtype.itemsize,
            tied,
            rank,
            ranks,
            only_reads or planes_of(options),
            in_backward=options.update == "in-backward" and not only_reads,
            whole_matrices=whole,
        ),
        footprint=footprint,
        lengths=lengths,
        options=options,
        joinable=joinable,
        router_loss=router_loss,
        paired=bool(longest_answer),
        find_attention=lambda: attention_shapes(staged) if sliceable() else [],
    )
