from megatrain_tiered.cache.residency import Residency
from megatrain_tiered.operations import course_of


def steady_traffic(scheduler, activation_bytes, *, slots, policy, steps=3):
    """The traffic of step number `steps` in a run whose steps all have this shape, with no sampling."""
    residency, steady = Residency(slots, policy), scheduler.step(activation_bytes, update=True)
    for operations in [scheduler.step(activation_bytes, update=False), *[steady] * (steps - 1)]:
        residency.plan(course_of(operations, steady))
        for count in filter(None, (len(operation.accesses) for operation in operations)):
            residency.admit(count)
            residency.release(count)
            residency.admit(0)
        traffic = residency.take_traffic()
    return traffic
