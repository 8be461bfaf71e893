"""All the device memory that outlives an operation. It is allocated once, and does not grow with the model's depth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from megatrain_tiered.actions import STAGINGS, Role
from megatrain_tiered.chunks import Span
from megatrain_tiered.common.quantities import round_up
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.operations import PANES
from megatrain_tiered.planes import ALIGNMENT, GRADIENT, dtype_of, item_bytes, span_bytes
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.store.layout import Tensor


class Placed(NamedTuple):
    """A unit in a weight buffer: its flat range, and the fp32 ranges of the tensors that need them."""

    values: torch.Tensor
    exact: dict[Tensor, torch.Tensor]

    def exact_within(self, span: Span) -> dict[Span, torch.Tensor]:
        parts = {}
        for tensor, values in self.exact.items():
            low, high = max(span[0], tensor.offset), min(span[1], tensor.padded_stop)
            if low < high:
                parts[low, high] = values[low - tensor.offset : high - tensor.offset]
        return parts


@dataclass(frozen=True)
class BufferSizes:
    """The sizes of the device buffers: in elements, unless the name says bytes."""

    weights: int
    widened: int  # one stage's quantised tensors, decoded. Experts in pieces share the room of one
    exact: int
    accumulators: tuple[int, ...]
    tied_accumulator: int
    step_bytes: int  # of the hidden states of the largest step
    hidden_bytes: int  # as many, unless the buffers are a window
    attention_bytes: int
    workspace_bytes: int
    staged: int
    stagings: int
    staged_state_bytes: int  # in one staging buffer
    optimizer_bytes: int
    unit_gradient: int  # for an update that takes it from the device
    item_bytes: int  # of the compute dtype

    @classmethod
    def of(
        cls,
        scheduler: Scheduler,
        *,
        step_bytes: int,
        workspace_bytes: int,
        overlapped: bool,
        optimizer_bytes: Callable[[int], int],
        joined: int = 1,
    ) -> "BufferSizes":
        """Size the buffers for a scheduler that may later be given `joined`."""
        units = scheduler.units
        stages = [[units[index] for index in scheduler.units_of(stage)] for stage in range(scheduler.head + 1)]
        elements = [sum(unit.elements for unit in stage) for stage in stages]
        trained = [stage[-1].elements if stage[-1].trained else 0 for stage in stages]
        tied = trained[0] if scheduler.buffer_map.tied else 0
        turns = scheduler.buffer_map.accumulators
        trained[0] -= tied
        beside = [max(elements[1:-1][turn::2], default=0) for turn in (0, 1)]  # the largest odd layer, and even one
        in_staging = (unit.elements for unit in units if unit.trained or unit.exact or scheduler.item_bytes == 4)
        staged = min(joined * scheduler.tile_elements, max(in_staging, default=ALIGNMENT))
        return cls(
            weights=max(size + beside[stage % 2] for stage, size in enumerate(elements)),
            widened=max(sum(unit.widened for unit in stage) for stage in stages),
            exact=max(sum(stop - start for unit in stage for start, stop in unit.exact) for stage in stages),
            accumulators=tuple(max(trained[turn::turns]) for turn in range(turns)),
            tied_accumulator=tied,
            step_bytes=(step_bytes := round_up(step_bytes, ALIGNMENT)),
            hidden_bytes=PANES * scheduler.pane_bytes or step_bytes,
            attention_bytes=round_up(scheduler.attention_bytes, ALIGNMENT),
            workspace_bytes=workspace_bytes,
            staged=staged,
            stagings=STAGINGS if overlapped else 1,
            staged_state_bytes=sum(span_bytes(plane, staged) for plane in scheduler.staged_planes),
            optimizer_bytes=optimizer_bytes(staged),
            unit_gradient=max(tied, *trained) * (scheduler.in_backward or scheduler.whole_matrices),
            item_bytes=scheduler.item_bytes,
        )

    @property
    def nbytes(self) -> int:
        staging_bytes = self.stagings * (self.staged_state_bytes + self.staged * self.item_bytes) + self.optimizer_bytes
        fp32_elements = 2 * self.exact + sum(self.accumulators) + self.tied_accumulator
        hidden_bytes = 2 * (self.hidden_bytes + self.attention_bytes) + self.workspace_bytes
        computed = self.weights + self.widened + self.unit_gradient
        return computed * self.item_bytes + 4 * fp32_elements + hidden_bytes + staging_bytes


class StagingBuffer:
    """One range of a unit on its way through the update. It keeps its views, since torch is slow to make them."""

    def __init__(self, planes: dict[str, torch.Tensor]) -> None:
        self.planes = planes
        self._bytes: dict[tuple[str, int, int], torch.Tensor] = {}
        self._firsts: dict[int, dict[str, torch.Tensor]] = {}

    def bytes_at(self, plane: str, offset: int, nbytes: int) -> torch.Tensor:
        if (key := (plane, offset, nbytes)) not in self._bytes:
            self._bytes[key] = self.planes[plane].view(torch.uint8)[offset : offset + nbytes]
        return self._bytes[key]

    def first(self, elements: int) -> dict[str, torch.Tensor]:
        if elements not in self._firsts:
            self._firsts[elements] = {plane: values[:elements] for plane, values in self.planes.items()}
        return self._firsts[elements]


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

        self.dtype, self.map, self.stage_of = dtype, scheduler.buffer_map, scheduler.stage_of
        self.pane, self.pane_bytes = scheduler.pane, scheduler.pane_bytes
        self._flat = {
            # These two hold micro-batches end to end: between two stages, and at the end of a layer's attention.
            "hidden": [zeros(sizes.hidden_bytes, torch.uint8) for _ in range(2)],
            "attention": [zeros(sizes.attention_bytes, torch.uint8) for _ in range(2)],
            # A tied embedding gathers gradient at both ends of backward, so it cannot share the layers' accumulator.
            "accumulator": [zeros(elements) for elements in (*sizes.accumulators, sizes.tied_accumulator)],
        }
        self.accumulators = self._flat["accumulator"]
        self.squared_norm = torch.zeros((), dtype=torch.float64, device=device)  # ordered with the accumulators
        self.loss = torch.zeros((), dtype=torch.float64, device=device)  # likewise
        self.unit_gradient = zeros(sizes.unit_gradient, dtype)  # or its directions
        self.widened = zeros(sizes.widened, dtype)  # only the compute stream touches it
        self.workspace = zeros(sizes.workspace_bytes, torch.uint8)  # a sliced layer's keys and values

        def staged(plane: str) -> torch.Tensor:
            return zeros(span_bytes(plane, sizes.staged) // item_bytes(plane), getattr(torch, dtype_of(plane)))

        self.stagings = [
            StagingBuffer(
                {plane: staged(plane) for plane in scheduler.staged_planes} | {GRADIENT: zeros(sizes.staged, dtype)}
            )
            for _ in range(sizes.stagings)
        ]
        # Even stages lie at the start of the weights' memory, and odd ones at its end. The embedding and the head may
        # overlap in the middle: they are often the largest, and never there together.
        memory, exact = zeros(sizes.weights, dtype), [zeros(sizes.exact) for _ in range(2)]
        self.weights, self.placed = [], []
        for stage in range(scheduler.head + 1):
            units = {unit: plans[unit] for unit in scheduler.units_of(stage)}
            size, (_, turn) = sum(plan.unit.elements for plan in units.values()), self.map.place(Role.WEIGHTS, stage)
            self.weights.append(memory.narrow(0, turn * (len(memory) - size), size))
            self.placed.append(_place(units, self.weights[-1], exact[turn]))

    def get(self, role: Role, stage: int) -> torch.Tensor:
        """Return the buffer of hidden states, of saved attention or of the gradient's sum that has this role."""
        kind, index = self.map.place(role, stage)
        return self._flat[kind][index]


def _place(units: dict[int, UnitPlan], values: torch.Tensor, exact: torch.Tensor) -> dict[int, Placed]:
    tensors = [tensor for plan in units.values() for tensor in plan.exact]
    lengths = [tensor.padded_stop - tensor.offset for tensor in tensors]
    in_fp32 = dict(zip(tensors, exact[: sum(lengths)].split(lengths), strict=True))
    parts = zip(units.items(), values.split([plan.unit.elements for plan in units.values()]), strict=True)
    return {unit: Placed(part, {tensor: in_fp32[tensor] for tensor in plan.exact}) for (unit, plan), part in parts}
