"""The operations that move data between the cache and the device's buffers, the optimizer's update among them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle

import torch

from megatrain_tiered.actions import PHASES, Action, Dependencies
from megatrain_tiered.cache.leases import Fence, Lease
from megatrain_tiered.chunks import Mode, Span
from megatrain_tiered.engine.buffers import Buffers, StagingBuffer
from megatrain_tiered.engine.streams import Streams
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.operations import Operation
from megatrain_tiered.optim.optimizer import MatrixOptimizer, Optimizer, Segment, Update
from megatrain_tiered.planes import GRADIENT, WEIGHT, file_bytes, master_planes, parameters_per_item, span_bytes
from megatrain_tiered.store import encodings

Locate = Callable[[Lease], torch.Tensor]
"""Gives the bytes of a device buffer that a lease is copied to or from."""


class Transfers:
    """Issues copies and updates. Each public method returns the event after which its leases are no longer in use.

    A lease may be on host memory or on the device's.
    """

    def __init__(
        self, streams: Streams, buffers: Buffers, plans: Sequence[UnitPlan], chunk_bytes: int, optimizer: Optimizer
    ) -> None:
        self._streams, self._buffers, self._plans, self._chunk_bytes = streams, buffers, plans, chunk_bytes
        self._optimizer, self._stagings = optimizer, cycle(enumerate(buffers.stagings))
        self._phases = buffers.map.phases
        self._in_tier: dict[tuple[int, Span], dict[str, torch.Tensor]] = {}

    def load(self, operation: Operation, leases: list[Lease]) -> Fence:
        assert operation.stage is not None
        label = self._label(operation)
        if all(lease.access.chunk.plane == WEIGHT for lease in leases):  # bf16 weights are that plane as it is
            locate = self._over(self._buffers.placed[operation.stage][operation.unit].values)
            return self._copy(self._phases(Action.LOAD, operation.stage)[0], label, leases, locate, to_device=True)
        # Weights in fp32 are joined from their halves, on the same way as an update's.
        index, staging, fence = self._stage(operation, leases)
        with self._streams.run(self._phases(Action.UPDATE, operation.stage, index)[1], label):
            self._deliver(
                operation, {each.access.chunk.plane: staging.planes[each.access.chunk.plane] for each in leases}
            )
        return fence

    def update(self, operation: Operation, leases: list[Lease], update: Update | None) -> Fence:
        """Issue one of the STAGED actions. Without an `update`, the tiles pass through unchanged."""
        action, (start, stop), label = operation.action, operation.span, self._label(operation)
        # Planes in the tier are updated where they lie. The others go up to a staging buffer, and come back from it.
        planes, index = self._planes_in_tier(operation, leases), None
        fences = [fence for lease in leases if lease.access.chunk.plane in planes for fence in lease.fences]
        if moved := [lease for lease in leases if lease.access.chunk.plane not in planes]:
            index, staging, _ = self._stage(operation, moved)
            planes = staging.first(stop - start) | planes
        _, updating, returning = self._phases(action, operation.stage, index, state=_has_state(moved))
        with self._streams.run(updating, label, after=fences):
            if any(lease.access.mode is Mode.CREATE for lease in moved):
                in_buffer = self._buffers.placed[self._buffers.stage_of(operation.unit)][operation.unit].values[
                    start:stop
                ]
                planes[WEIGHT].copy_(in_buffer.view(torch.int16))
            if update:
                self._optimize(operation, update, planes, any(each.access.chunk.plane == GRADIENT for each in leases))
            if action is Action.UPDATE and operation.stage is not None:
                self._deliver(operation, planes)
        if changed := [lease for lease in moved if lease.access.changes_state]:
            return self._copy(returning, label, changed, self._in(staging, start), to_device=False)
        return self._streams.last_event

    def orthogonalise(self, operation: Operation) -> None:
        assert isinstance(self._optimizer, MatrixOptimizer)
        with self._streams.run(self._phases(operation.action, None)[0], self._label(operation)):
            self._optimizer.orthogonalise(self._plans[operation.unit].matrices, self._buffers.unit_gradient)

    def offload(self, operation: Operation, leases: list[Lease]) -> Fence:
        (phase,) = self._phases(Action.OFFLOAD, operation.stage)
        locate = self._over(self._buffers.weights[self._buffers.stage_of(operation.unit)])
        return self._copy(phase, f"{self._label(operation)} gradient", leases, locate, to_device=False)

    def spill(self, operation: Operation, leases: list[Lease]) -> Fence:
        """Save or restore a range of activations, or of a gradient's sum."""
        assert operation.stage is not None
        ((_, reads, writes),), pane = PHASES[operation.action], self._buffers.pane(operation.micro_batch)
        (phase,) = self._phases(operation.action, operation.stage, None, pane)
        memory = self._buffers.get((reads or writes)[0], operation.stage).view(torch.uint8)[operation.span[0] :]
        locate = self._over(memory, first=min(lease.access.chunk.number for lease in leases))
        return self._copy(phase, leases[0].access.chunk.unit, leases, locate, to_device=bool(writes))

    def move(self, operation: Operation, leases: list[Lease]) -> Fence:
        """Fill or drain a chunk of the tier. The cache's lease comes first."""
        (phase,), (cached, in_tier) = self._phases(operation.action, None), leases
        both, fills = cached._replace(fences=[*cached.fences, *in_tier.fences]), operation.action is Action.FILL
        if (
            cached.data.is_cpu and in_tier.data.is_cpu
        ):  # the host makes such a copy at once, whatever the stream waits for
            for fence in filter(None, both.fences):
                fence.synchronize()
        return self._copy(phase, cached.access.chunk.unit, [both], lambda _: in_tier.data, to_device=fills)

    def _optimize(
        self, operation: Operation, update: Update, planes: dict[str, torch.Tensor], has_gradient: bool
    ) -> None:
        (start, stop), optimizer = operation.span, self._optimizer
        segments = [
            Segment(max(low, start) - start, min(high, stop) - start, *kind)
            for low, high, *kind in self._plans[operation.unit].segments
            if low < stop and high > start
        ]
        on_device = self._buffers.unit_gradient[start:stop]
        planes = planes if has_gradient else planes | {GRADIENT: on_device}
        if not isinstance(optimizer, MatrixOptimizer):
            optimizer.apply(update, segments, planes, (operation.unit, start))
        elif operation.action is Action.DIRECT:
            optimizer.direct(update, segments, planes, on_device)
        else:  # the directions have been clipped already
            optimizer.apply(replace(update, clip_factor=1.0), segments, planes, (operation.unit, start))

    def _planes_in_tier(self, operation: Operation, leases: list[Lease]) -> dict[str, torch.Tensor]:
        """Find the planes whose whole span lies in one piece in the tier on the device."""
        if not operation.tier_accesses:
            return {}
        key, elements = (operation.unit, operation.span), operation.span[1] - operation.span[0]
        if key not in self._in_tier:
            planes = self._in_tier[key] = {}
            in_tier = {access.chunk for access in operation.tier_accesses}
            for (chunk, _, nbytes), data, _ in leases:
                like = self._buffers.stagings[0].planes[chunk.plane]
                whole = elements * like.itemsize if chunk.plane == GRADIENT else span_bytes(chunk.plane, elements)
                if chunk in in_tier and nbytes == whole and data.device == like.device:
                    planes[chunk.plane] = data.view(like.dtype)
        return self._in_tier[key]

    def _stage(self, operation: Operation, leases: list[Lease]) -> tuple[int, StagingBuffer, Fence]:
        """Copy what the leases hold to the next staging buffer. Returns its index, itself, and the end of the copy."""
        index, staging = next(self._stagings)
        phase = self._phases(Action.UPDATE, operation.stage, index, state=_has_state(leases))[0]
        locate = self._in(staging, operation.span[0])
        read = [lease for lease in leases if lease.access.mode is not Mode.CREATE]
        return index, staging, self._copy(phase, self._label(operation), read, locate, to_device=True)

    def _over(self, values: torch.Tensor, first: int = 0) -> Locate:
        """Locate leases in a buffer that holds their plane from the chunk `first` on."""
        memory, size = values.view(torch.uint8), self._chunk_bytes
        return lambda lease: memory.narrow(0, (lease.access.chunk.number - first) * size, lease.access.nbytes)

    def _in(self, staging: StagingBuffer, start: int) -> Locate:
        """Locate leases in a staging buffer that holds the range from element `start`."""

        def place(lease: Lease) -> torch.Tensor:
            chunk = lease.access.chunk
            skipped = start * staging.planes[chunk.plane].itemsize // parameters_per_item(chunk.plane)
            offset = chunk.number * file_bytes(chunk.plane, self._chunk_bytes) - skipped
            return staging.bytes_at(chunk.plane, offset, lease.access.nbytes)

        return place

    def _deliver(self, operation: Operation, planes: Mapping[str, torch.Tensor]) -> None:
        """Hand the stage the span's weights, in the dtypes that it computes with."""
        assert operation.stage is not None
        placed, (start, stop) = self._buffers.placed[operation.stage][operation.unit], operation.span
        weight, remainder = (planes[plane] for plane in master_planes(planes))
        in_fp32 = placed.exact_within(operation.span)
        if placed.values.dtype == torch.float32:
            in_fp32[start, stop] = placed.values[start:stop]
        else:
            placed.values[start:stop].view(torch.int16).copy_(weight[: stop - start])
        for (low, high), values in in_fp32.items():
            inside = slice(low - start, high - start)
            encodings.join(weight[inside], remainder[inside], values.view(torch.int32))

    def _label(self, operation: Operation) -> str:
        return self._plans[operation.unit].unit.name

    def _copy(self, phase: Dependencies, label: str, leases: list[Lease], locate: Locate, *, to_device: bool) -> Fence:
        with self._streams.run(phase, label, after=[fence for lease in leases for fence in lease.fences]):
            for lease in leases:
                target, source = (locate(lease), lease.data) if to_device else (lease.data, locate(lease))
                target.copy_(source, non_blocking=True)
        return self._streams.last_event


def _has_state(leases: list[Lease]) -> bool:
    return any(lease.access.chunk.plane != GRADIENT for lease in leases)
