"""The traffic of a steady step, from the real schedule and policy, with no data and no disk."""

from collections.abc import Sequence

from megatrain_tiered.cache.residency import Residency
from megatrain_tiered.chunks import GRADIENT, Access, Mode
from megatrain_tiered.counters import Traffic
from megatrain_tiered.schedule import Operation, Scheduler, accesses_of


def steady_traffic(
    scheduler: Scheduler, activation_bytes: Sequence[int], *, slots: int, policy: str, steps: int = 3
) -> Traffic:
    """The traffic of step number `steps` in a run whose steps all have this shape."""
    residency = Residency(slots, policy)
    steady = scheduler.step(activation_bytes, update=True)
    forecast = accesses_of(steady)
    traffic = _run(residency, scheduler.step(activation_bytes, update=False), forecast)
    for _ in range(steps - 1):
        traffic = _run(residency, steady, forecast)
    return traffic


def slots_to_hold(operations: Sequence[Operation]) -> int:
    """The slots in which a steady step of these operations needs no disk, before any are set aside for prefetching."""
    accesses = accesses_of(operations)
    lasting = {access.chunk for access in accesses if access.mode in (Mode.READ, Mode.UPDATE)}
    live = most = len({access.chunk for access in accesses if access.chunk.plane == GRADIENT})
    for access in accesses:
        live += (access.mode is Mode.CREATE) - (access.mode is Mode.CONSUME)
        most = max(most, live)
    return len(lasting) + most


def _run(residency: Residency, operations: Sequence[Operation], forecast: Sequence[Access]) -> Traffic:
    residency.plan(accesses_of(operations), forecast)
    for operation in operations:
        if count := len(operation.accesses):
            residency.admit(count)
            residency.release(count)
            residency.admit(0)
    return residency.take_traffic()
