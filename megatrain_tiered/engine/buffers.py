"""All the device memory that outlives an operation. It is allocated once, and only `kept` may follow the depth."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch

from megatrain_tiered.chunks import ALIGNMENT, EXP_AVG, EXP_AVG_SQ, GRADIENT, ITEM_BYTES, REMAINDER, WEIGHT
from megatrain_tiered.engine.lanes import Guarded
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.quantities import round_up
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.store.layout import Tensor


class Placed(NamedTuple):
    """A unit in a weight buffer: its flat range, and the fp32 ranges of the tensors that need them."""

    values: torch.Tensor
    exact: dict[Tensor, torch.Tensor]


@dataclass(frozen=True)
class BufferSizes:
    """In elements, except where the name says otherwise."""

    weights: tuple[int, int]
    exact: int
    accumulator: int
    tied_accumulator: int
    hidden_bytes: int
    kept: int
    staged: int
    stagings: int
    item_bytes: int

    @classmethod
    def of(cls, scheduler: Scheduler, *, step_bytes: int, overlapped: bool) -> "BufferSizes":
        units = scheduler.units
        stages = [[units[index] for index in scheduler.units_of(stage)] for stage in range(len(units))]
        elements = [sum(unit.elements for unit in stage) for stage in stages]
        trained = [unit.elements if unit.trained else 0 for unit in units]
        return cls(
            weights=(max(elements[0::2]), max(elements[1::2])),
            exact=max(sum(stop - start for unit in stage for start, stop in unit.exact) for stage in stages),
            accumulator=max(trained[1:] if scheduler.tied else trained),
            tied_accumulator=trained[0] if scheduler.tied else 0,
            hidden_bytes=round_up(step_bytes, ALIGNMENT),
            kept=len(scheduler.kept),
            staged=min(scheduler.chunk_bytes // 2, max(unit.elements for unit in units)),
            stagings=3 if overlapped else 1,  # one each on its way up, being updated, and on its way down
            item_bytes=scheduler.item_bytes,
        )

    @property
    def nbytes(self) -> int:
        staging_bytes = self.staged * (self.stagings * (sum(ITEM_BYTES.values()) + self.item_bytes) + 8)
        fp32_elements = 2 * self.exact + self.accumulator + self.tied_accumulator
        hidden_bytes = (2 + self.kept) * self.hidden_bytes
        return sum(self.weights) * self.item_bytes + 4 * fp32_elements + hidden_bytes + staging_bytes


class WeightBuffer(Guarded):
    def __init__(self, values: torch.Tensor, exact: torch.Tensor) -> None:
        super().__init__()
        self.values, self.exact = values, exact


class HiddenBuffer(Guarded):
    """The hidden states of all micro-batches at one boundary between stages, end to end."""

    def __init__(self, data: torch.Tensor) -> None:
        super().__init__()
        self.data = data


class StagingBuffer(Guarded):
    """One range of a unit on its way through the update."""

    def __init__(self, planes: dict[str, torch.Tensor]) -> None:
        super().__init__()
        self.planes = planes


class Buffers:
    def __init__(
        self,
        sizes: BufferSizes,
        scheduler: Scheduler,
        plans: Sequence[UnitPlan],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        def zeros(elements: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
            return torch.zeros(elements, dtype=dtype, device=device)

        self.dtype, self._tied = dtype, scheduler.tied
        self.weights = [WeightBuffer(zeros(elements, dtype), zeros(sizes.exact)) for elements in sizes.weights]
        self.hidden = [HiddenBuffer(zeros(sizes.hidden_bytes, torch.uint8)) for _ in range(2)]
        self.kept = {stage: HiddenBuffer(zeros(sizes.hidden_bytes, torch.uint8)) for stage in scheduler.kept}
        # A tied embedding gathers gradient at both ends of backward, so it cannot share the layers' accumulator.
        self.accumulators = (zeros(sizes.accumulator), zeros(sizes.tied_accumulator))
        dtypes = {WEIGHT: torch.int16, REMAINDER: torch.int16, EXP_AVG: torch.float32, EXP_AVG_SQ: torch.float32}
        self.stagings = [
            StagingBuffer({plane: zeros(sizes.staged, kind) for plane, kind in (dtypes | {GRADIENT: dtype}).items()})
            for _ in range(sizes.stagings)
        ]
        self.master, self.gradient = zeros(sizes.staged), zeros(sizes.staged)  # only the update lane uses these
        self.placed = [self._place(stage, scheduler.units_of(stage), plans) for stage in range(len(plans))]

    def accumulator(self, unit: int) -> torch.Tensor:
        return self.accumulators[self._tied and unit == 0]

    def _place(self, stage: int, units: tuple[int, ...], plans: Sequence[UnitPlan]) -> dict[int, Placed]:
        buffer = self.weights[stage % 2]
        exact = [tensor for unit in units for tensor in plans[unit].exact]
        exact_starts = dict(zip(exact, accumulate((t.padded_stop - t.offset for t in exact), initial=0), strict=False))
        starts = accumulate((plans[unit].unit.elements for unit in units), initial=0)
        return {
            unit: Placed(
                buffer.values.narrow(0, start, plans[unit].unit.elements),
                {t: buffer.exact.narrow(0, exact_starts[t], t.padded_stop - t.offset) for t in plans[unit].exact},
            )
            for unit, start in zip(units, starts, strict=False)
        }
