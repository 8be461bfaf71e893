"""The operations that move data between the cache and the device's buffers, the optimizer's update among them."""

from collections.abc import Callable, Sequence
from itertools import cycle

import torch

from megatrain_tiered.cache.chunk_cache import Fence, Lease
from megatrain_tiered.chunks import REMAINDER, WEIGHT, Mode
from megatrain_tiered.engine.buffers import Buffers, StagingBuffer
from megatrain_tiered.engine.lanes import Guarded, Lane, Lanes
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.optim import master
from megatrain_tiered.optim.adamw import AdamW, CompiledAdamW, Segment, Update
from megatrain_tiered.schedule import Action, Operation


class Transfers:
    """Each method issues one operation, and returns the event after which its chunks' slots are no longer in use.

    A lease may be on host memory or on the device's.
    """

    def __init__(
        self,
        lanes: Lanes,
        buffers: Buffers,
        plans: Sequence[UnitPlan],
        chunk_bytes: int,
        optimizer: AdamW | CompiledAdamW,
    ) -> None:
        self._lanes, self._buffers, self._plans, self._chunk_bytes = lanes, buffers, plans, chunk_bytes
        self._optimizer, self._stagings = optimizer, cycle(buffers.stagings)

    def load(self, operation: Operation, leases: list[Lease]) -> Fence:
        assert operation.stage is not None
        buffer, label = self._buffers.weights[operation.stage], self._label(operation)
        if len(leases) == 1:  # bf16 weights are the `weight` plane as it is
            target = self._buffers.placed[operation.stage][operation.unit].values[slice(*operation.span)]
            return self._copy(self._lanes.upload, label, leases, lambda lease: target, buffer, to_device=True)
        staging, fence = self._stage(operation, leases)
        with self._lanes.update.run(label, reads=[staging], writes=[buffer]):
            self._deliver(operation, staging)
        return fence

    def update(self, operation: Operation, leases: list[Lease], update: Update) -> Fence:
        (start, stop), label = operation.span, self._label(operation)
        segments = [
            Segment(max(low, start) - start, min(high, stop) - start, decays)
            for low, high, decays in self._plans[operation.unit].segments
            if low < stop and high > start
        ]
        staging, _ = self._stage(operation, leases)
        planes = {plane: values[: stop - start] for plane, values in staging.planes.items()}
        targets = [] if operation.stage is None else [self._buffers.weights[operation.stage]]
        with self._lanes.update.run(label, writes=[staging, *targets]):
            self._optimizer.apply(update, segments, planes)
            if targets:
                self._deliver(operation, staging)
        changed = [lease for lease in leases if lease.access.mode is Mode.UPDATE]
        return self._copy(self._lanes.download, label, changed, self._in(staging, start), staging, to_device=False)

    def offload(self, operation: Operation, leases: list[Lease]) -> Fence:
        buffer = self._buffers.weights[operation.unit]
        source, label = buffer.values[slice(*operation.span)], f"{self._label(operation)} gradient"
        return self._copy(self._lanes.download, label, leases, lambda lease: source, buffer, to_device=False)

    def spill(self, operation: Operation, leases: list[Lease]) -> Fence:
        """Save or restore a chunk of activations."""
        assert operation.stage is not None
        if operation.action is Action.SAVE:
            buffer = self._buffers.hidden[(operation.stage - 1) % 2]
        elif operation.action is Action.RESTORE:
            buffer = self._buffers.hidden[(len(self._plans) - 1) % 2]  # where the last layer's input was left
        else:
            buffer = self._buffers.memos[operation.stage % 2]
        (chunk, mode, _), part = leases[0].access, buffer.values[slice(*operation.span)]
        lane = self._lanes.save if mode is Mode.CREATE else self._lanes.restore
        return self._copy(lane, chunk.unit, leases, lambda lease: part, buffer, to_device=mode is not Mode.CREATE)

    def move(self, operation: Operation, leases: list[Lease]) -> Fence:
        """Fill or drain a chunk of the tier."""
        fills = operation.action is Action.FILL
        (source, target), lane = (leases, self._lanes.upload) if fills else (leases[::-1], self._lanes.download)
        with lane.run(source.access.chunk.unit, after=[source.fence, target.fence]):
            target.data.copy_(source.data, non_blocking=True)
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

    def _deliver(self, operation: Operation, staging: StagingBuffer) -> None:
        """Hand the stage the tile's weights, in the dtypes that it computes with."""
        assert operation.stage is not None
        placed, (start, stop) = self._buffers.placed[operation.stage][operation.unit], operation.span
        weight, remainder = staging.planes[WEIGHT], staging.planes[REMAINDER]
        in_fp32 = placed.exact_within(operation.span)
        if placed.values.dtype == torch.float32:
            in_fp32[start, stop] = placed.values[start:stop]
        else:
            placed.values[start:stop].view(torch.int16).copy_(weight[: stop - start])
        for (low, high), values in in_fp32.items():
            master.join(weight[low - start : high - start], remainder[low - start : high - start], values)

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
