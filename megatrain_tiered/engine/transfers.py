"""The operations that move data between the host cache and the device, the optimizer's update among them."""

from collections.abc import Callable, Sequence
from itertools import cycle

import torch

from megatrain_tiered.cache.chunk_cache import Fence, Lease
from megatrain_tiered.chunks import EXP_AVG, EXP_AVG_SQ, GRADIENT, REMAINDER, WEIGHT, Mode, Span
from megatrain_tiered.engine.buffers import Buffers, HiddenBuffer, Placed, StagingBuffer
from megatrain_tiered.engine.lanes import Guarded, Lane, Lanes
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.optim import adamw, master
from megatrain_tiered.schedule import Operation


class Transfers:
    """Each method issues one operation, and returns the event after which its chunks' slots are no longer in use."""

    def __init__(self, lanes: Lanes, buffers: Buffers, plans: Sequence[UnitPlan], chunk_bytes: int) -> None:
        self._lanes, self._buffers, self._plans, self._chunk_bytes = lanes, buffers, plans, chunk_bytes
        self._stagings = cycle(buffers.stagings)

    def load(self, operation: Operation, leases: list[Lease]) -> Fence:
        assert operation.stage is not None
        buffer, label = self._buffers.weights[operation.stage % 2], self._label(operation)
        if len(leases) == 1:  # bf16 weights are the `weight` plane as it is
            target = self._buffers.placed[operation.stage][operation.unit].values[slice(*operation.span)]
            return self._copy(self._lanes.upload, label, leases, lambda lease: target, buffer, to_device=True)
        staging, fence = self._stage(operation, leases)
        with self._lanes.update.run(label, reads=[staging], writes=[buffer]):
            self._deliver_exact(operation, self._join(operation.span, staging))
            self._deliver_rounded(operation, staging)
        return fence

    def update(self, operation: Operation, leases: list[Lease], update: adamw.Update) -> Fence:
        (start, stop), label = operation.span, self._label(operation)
        segments = [
            adamw.Segment(max(low, start) - start, min(high, stop) - start, decays)
            for low, high, decays in self._plans[operation.unit].segments
            if low < stop and high > start
        ]
        staging, _ = self._stage(operation, leases)
        planes = {plane: values[: stop - start] for plane, values in staging.planes.items()}
        targets = [] if operation.stage is None else [self._buffers.weights[operation.stage % 2]]
        with self._lanes.update.run(label, writes=[staging, *targets]):
            masters = self._join(operation.span, staging)
            gradient = self._buffers.gradient[: stop - start].copy_(planes[GRADIENT])
            adamw.apply(update, segments, masters, gradient, planes[EXP_AVG], planes[EXP_AVG_SQ])
            self._deliver_exact(operation, masters)
            master.split(masters, planes[WEIGHT], planes[REMAINDER])
            self._deliver_rounded(operation, staging)
        changed = [lease for lease in leases if lease.access.mode is Mode.UPDATE]
        return self._copy(self._lanes.download, label, changed, self._in(staging, start), staging, to_device=False)

    def offload(self, operation: Operation, leases: list[Lease]) -> Fence:
        buffer = self._buffers.weights[operation.unit % 2]
        source, label = buffer.values[slice(*operation.span)], f"{self._label(operation)} gradient"
        return self._copy(self._lanes.download, label, leases, lambda lease: source, buffer, to_device=False)

    def save(self, operation: Operation, leases: list[Lease]) -> Fence:
        assert operation.stage is not None
        buffer = self._buffers.hidden[(operation.stage - 1) % 2]
        if not leases:
            return self._on_device(self._lanes.save, operation, buffer, self._buffers.kept[operation.stage])
        source, label = buffer.data[slice(*operation.span)], leases[0].access.chunk.unit
        return self._copy(self._lanes.save, label, leases, lambda lease: source, buffer, to_device=False)

    def restore(self, operation: Operation, leases: list[Lease]) -> Fence:
        buffer = self._buffers.hidden[(len(self._plans) - 1) % 2]  # where the last layer's input was left
        if not leases:
            assert operation.stage is not None
            return self._on_device(self._lanes.restore, operation, self._buffers.kept[operation.stage], buffer)
        target, label = buffer.data[slice(*operation.span)], leases[0].access.chunk.unit
        return self._copy(self._lanes.restore, label, leases, lambda lease: target, buffer, to_device=True)

    @staticmethod
    def _on_device(lane: Lane, operation: Operation, source: HiddenBuffer, target: HiddenBuffer) -> Fence:
        with lane.run("kept on the device", reads=[source], writes=[target]):
            target.data[slice(*operation.span)].copy_(source.data[slice(*operation.span)])
        return lane.last

    def _stage(self, operation: Operation, leases: list[Lease]) -> tuple[StagingBuffer, Fence]:
        staging, label = next(self._stagings), self._label(operation)
        place = self._in(staging, operation.span[0])
        return staging, self._copy(self._lanes.upload, label, leases, place, staging, to_device=True)

    def _in(self, staging: StagingBuffer, start: int) -> Callable[[Lease], torch.Tensor]:
        """Where each chunk lies in a staging buffer that holds the range from element `start`."""

        def place(lease: Lease) -> torch.Tensor:
            chunk = lease.access.chunk
            values = staging.planes[chunk.plane]
            offset = chunk.number * self._chunk_bytes - start * values.itemsize
            return values.view(torch.uint8)[offset : offset + lease.access.nbytes]

        return place

    def _join(self, span: Span, staging: StagingBuffer) -> torch.Tensor:
        size = span[1] - span[0]
        masters = self._buffers.master[:size]
        master.join(staging.planes[WEIGHT][:size], staging.planes[REMAINDER][:size], masters)
        return masters

    def _deliver_exact(self, operation: Operation, masters: torch.Tensor) -> None:
        """Hand the stage whatever it computes with in fp32."""
        if (placed := self._placed(operation)) is None:
            return
        start, stop = operation.span
        if placed.values.dtype == torch.float32:
            placed.values[start:stop].copy_(masters)
        for tensor, values in placed.exact.items():
            low, high = max(start, tensor.offset), min(stop, tensor.padded_stop)
            if low < high:
                values[low - tensor.offset : high - tensor.offset].copy_(masters[low - start : high - start])

    def _deliver_rounded(self, operation: Operation, staging: StagingBuffer) -> None:
        placed, (start, stop) = self._placed(operation), operation.span
        if placed is not None and placed.values.dtype == torch.bfloat16:
            placed.values[start:stop].view(torch.int16).copy_(staging.planes[WEIGHT][: stop - start])

    def _placed(self, operation: Operation) -> Placed | None:
        return None if operation.stage is None else self._buffers.placed[operation.stage][operation.unit]

    def _label(self, operation: Operation) -> str:
        return self._plans[operation.unit].unit.name

    @staticmethod
    def _copy(
        lane: Lane,
        label: str,
        leases: list[Lease],
        place: Callable[[Lease], torch.Tensor],
        buffer: Guarded,
        *,
        to_device: bool,
    ) -> Fence:
        reads, writes = ([], [buffer]) if to_device else ([buffer], [])
        with lane.run(label, reads=reads, writes=writes, after=[lease.fence for lease in leases]):
            for lease in leases:
                on_device = place(lease).view(torch.uint8)
                target, source = (on_device, lease.data) if to_device else (lease.data, on_device)
                target.copy_(source, non_blocking=True)
        return lane.last
