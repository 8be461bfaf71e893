"""How the tiers and a cache that evicts share a step's activations, which take room only from forward to backward."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from megatrain_tiered.actions import Action
from megatrain_tiered.cache.residency import prefetch_depth
from megatrain_tiered.chunks import Chunk, Mode
from megatrain_tiered.operations import Operation, accesses_of
from megatrain_tiered.planes import ACTIVATION, GRADIENT, SPILLS, WEIGHT
from megatrain_tiered.schedule import Scheduler
from megatrain_tiered.sizing.choices import QUEUE_SLOTS
from megatrain_tiered.sizing.tier_choice import Filled, Pool, fill_pools

_QUEUE_SHARE = 3  # beside a tier in host memory, the cache keeps no more than one slot in so many for the disk's queue
_NO_POOL = Pool(0, ())
_RESTORES = (Action.RESTORE, Action.RESTORE_ATTENTION)


class Tiered(NamedTuple):
    scheduler: Scheduler
    gpu: Filled
    host: Filled


@dataclass(frozen=True)
class TierSharing:
    scheduler: Scheduler  # with no tier yet
    shape: list[int]  # of the largest step
    on_gpu: Pool

    def filled(self, on_host: Pool = _NO_POOL, *, first: Iterable[Chunk] = (), never: Collection[Chunk] = ()) -> Tiered:
        first = _written(self._step) if self.scheduler.adapters else set(first)
        gpu, host = fill_pools(self._step, (self.on_gpu, on_host), first=first, never=set(never))
        chunks = frozenset((*gpu.offsets, *host.offsets))
        return Tiered(replace(self.scheduler, tier_chunks=chunks) if chunks else self.scheduler, gpu, host)

    def under_lora(self, slots: int) -> Tiered:
        """Keep all that a step writes, if it fits. `slots` is the host's room, for its tier and the cache together.

        Activations are best off in the cache. It lends their slots to the base, from backward to the next forward.
        """
        size, planes = self.scheduler.chunk_bytes, self.scheduler.planes
        on_host = Pool(room_bytes := self.host_room_bytes(slots), (*planes, *SPILLS), only_written=True)
        fixed = self.filled(on_host)
        if _written(fixed.scheduler.step(self.shape, update=True)):
            return self.filled(on_host._replace(planes=(*planes, GRADIENT)))
        makes_room = WEIGHT in self.on_gpu.planes  # for the base, to take an activation off the GPU
        movable = [chunk for chunk in self._activations() if makes_room or chunk not in fixed.gpu.offsets]
        free_bytes = min(room_bytes, (slots - prefetch_depth(slots) - 1) * size) - fixed.host.nbytes
        cached = movable[: max(0, free_bytes // size + sum(chunk in fixed.host.offsets for chunk in movable))]
        return self.filled(on_host._replace(nbytes=room_bytes - size * len(cached)), never=cached)

    def with_lodgers(self, tiered: Tiered) -> Tiered:
        """Let chunks of a LoRA's base have the places of the GPU's activations, from backward to the next forward.

        A lodger is of a lower layer than its activation, so forward reads it before it is overwritten.
        """
        scheduler, gpu, host = tiered
        if not scheduler.adapters or WEIGHT not in self.on_gpu.planes:
            return tiered
        vacated: dict[int | None, dict[int, None]] = defaultdict(dict)  # offsets, by the stage that restores from them
        cached: dict[str, dict[Chunk, None]] = defaultdict(dict)
        for operation in scheduler.step(self.shape, update=False):
            for chunk, _, nbytes in operation.tier_accesses if operation.action in _RESTORES else ():
                if chunk in gpu.offsets and nbytes == scheduler.chunk_bytes:
                    vacated[operation.stage][gpu.offsets[chunk]] = None
            for chunk, _, _ in operation.accesses:
                cached[chunk.unit][chunk] = None
        # A stage loads while the one above it runs, and a window restores the input of that one only then.
        lag, free, offsets = 2 if scheduler.pane_bytes else 1, list[int](), dict[Chunk, int]()
        for stage in reversed(scheduler.backward_layers):
            free += vacated[stage + lag]
            base = [chunk for chunk in cached[scheduler.units[stage].name] if chunk.plane not in SPILLS]
            offsets |= {base.pop(): free.pop() for _ in range(min(len(base), len(free)))}
        lodged = replace(scheduler, tier_chunks=scheduler.tier_chunks.union(offsets), lodgers=frozenset(offsets))
        return Tiered(lodged, gpu._replace(offsets=gpu.offsets | offsets), host)

    def host_room_bytes(self, slots: int) -> int:
        queue = max(self.scheduler.smallest_cache_slots, min(QUEUE_SLOTS, slots // _QUEUE_SHARE))
        return (slots - queue) * self.scheduler.chunk_bytes

    def updating_in_backward(self, slots: int) -> Tiered:
        """Leave forward a quarter of the disk's traffic, as it has a quarter of the compute to hide that.

        The state is read in backward. But for each activation that forward puts in the cache, it writes a chunk out.
        """
        plain = self.filled()
        sizes = {chunk: nbytes for chunk, _, nbytes in accesses_of(plain.scheduler.step(self.shape, update=True))}
        missed = sum(sizes.values()) // self.scheduler.chunk_bytes - slots  # each is written once, and read once
        if missed <= 0 or WEIGHT not in self.on_gpu.planes:
            return plain
        return self.filled(first=self._activations()[missed // 2 :])

    @cached_property
    def _step(self) -> list[Operation]:
        return self.scheduler.step(self.shape, update=True)

    def _activations(self) -> list[Chunk]:
        """List the chunks of activations that fill a slot. Any stretch of them has a like share of every layer."""
        whole = {each.chunk: None for each in accesses_of(self._step) if each.nbytes == self.scheduler.chunk_bytes}
        return sorted((chunk for chunk in whole if chunk.plane == ACTIVATION), key=lambda chunk: chunk.number)


def _written(step: list[Operation]) -> set[Chunk]:
    return {chunk for chunk, mode, _ in accesses_of(step) if mode is not Mode.READ}
