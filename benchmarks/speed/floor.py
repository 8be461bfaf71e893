"""The least time that a step can take with the memory it has.

It is the sum, over forward and backward, of the largest of three times: compute, the disk's and PCIe's. The bytes are
the fewest that the memory allows, as if every byte of it held something of use.
"""

from typing import NamedTuple

from benchmarks.speed.workloads import Workload
from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.planes import EXP_AVG_8, EXP_AVG_SQ_8, MOMENT_SCALES, REMAINDER_8, parameter_bytes
from megatrain_tiered.sizing.speeds import Speeds

_LEAN_PLANES = (REMAINDER_8, EXP_AVG_8, EXP_AVG_SQ_8, MOMENT_SCALES)


class Moved(NamedTuple):
    """Bytes that cross a link: towards the device, and away from it."""

    read: int
    written: int


class LayerSeconds(NamedTuple):
    """Of one layer timed alone, for each token."""

    forward: float
    backward: float  # with the recompute


class Rooms(NamedTuple):
    """The bytes that can stay in each memory."""

    host: int
    gpu: int  # anything
    gpu_activations: int = 0  # activations only


def fewest_bytes(parameters: int, activation_bytes: int, room_bytes: int) -> tuple[Moved, Moved]:
    """What forward and backward must fetch from the tier below a memory, and send there.

    The room goes first to what saves most. Activations wait from forward to backward and gradients from backward to
    forward, so one byte holds one of each and saves 4. A byte of weights saves 3, and any other 2.
    """

    def keep(nbytes: int) -> int:
        nonlocal room_bytes
        kept = min(nbytes, room_bytes)
        room_bytes -= kept
        return kept

    shared = keep(min(activation_bytes, 2 * parameters))
    weights, others, gradients, activations = (
        nbytes - keep(nbytes)
        for nbytes in (2 * parameters, 10 * parameters, 2 * parameters - shared, activation_bytes - shared)
    )
    return Moved(weights + others + gradients, weights + others + activations), Moved(weights + activations, gradients)


def fewest_lean_bytes(parameters: int, activation_bytes: int, room_bytes: int) -> tuple[Moved, Moved]:
    """The same for --lean. A byte of weights saves 3, and any other 2: of state in backward, or else of activations."""
    sizes, left = (2 * parameters, round(parameter_bytes(_LEAN_PLANES) * parameters), activation_bytes), []
    for nbytes in sizes:
        left.append(max(0, nbytes - room_bytes))
        room_bytes -= nbytes - left[-1]
    weights, others, activations = left
    return Moved(weights, activations), Moved(weights + others + activations, weights + others)


def fewest_lora_bytes(weight_bytes: int, activation_bytes: int, room_bytes: int) -> tuple[Moved, Moved]:
    """The same for LoRA, without its adapters: the less of one pass that spills, and of passes that do not.

    Forward finds all the room full of the base. Backward finds only what the activations have left of it.
    """

    def in_passes(count: int) -> tuple[Moved, Moved]:
        left = room_bytes - activation_bytes // count
        forward, backward = (count * max(0, weight_bytes - each) for each in (room_bytes, max(0, left)))
        spilled = count * max(0, -left)
        return Moved(forward, spilled), Moved(backward + spilled, 0)

    rooms = [each for each in (room_bytes, room_bytes - weight_bytes) if each > 0]  # for a pass's activations
    counts = [1, *(max(1, ceil_div(activation_bytes, each)) for each in rooms)]
    return min(map(in_passes, counts), key=lambda halves: sum(map(sum, halves)))


def spare_gpu_bytes(workload: Workload, gpu_bytes: int) -> int:
    """Beside two units of weights, a unit's fp32 gradient and two hidden states. LoRA has no such gradient."""
    largest = max(workload.model.layer_parameters, workload.model.head_parameters)
    if workload.lora:
        return max(0, gpu_bytes - 2 * workload.model.weight_bytes // workload.model.layers - 2 * workload.hidden_bytes)
    return max(0, gpu_bytes - 8 * largest - 2 * workload.hidden_bytes)


def floor_seconds(workload: Workload, rooms: Rooms, layer: LayerSeconds, speeds: Speeds, lean: bool = False) -> float:
    model, fewest = workload.model, fewest_lean_bytes if lean else fewest_bytes
    fewest, size = (fewest_lora_bytes, model.weight_bytes) if workload.lora else (fewest, model.parameters)
    activation_bytes = max(0, (model.layers - 1) * workload.hidden_bytes - rooms.gpu_activations)
    disk, pcie = (fewest(size, activation_bytes, room) for room in (rooms.host + rooms.gpu, rooms.gpu))
    forward, backward = (seconds * model.layers * workload.tokens for seconds in layer)
    compute = forward, backward + workload.head_flops / speeds.matrix_flops
    return sum(
        max(
            seconds,
            sum(on_disk) / speeds.disk_bytes_per_second,
            max(copied) / speeds.copy_bytes_per_second,
            sum(copied) / speeds.duplex_bytes_per_second,
        )
        for seconds, on_disk, copied in zip(compute, disk, pcie, strict=True)
    )
