"""The arithmetic and the memory traffic of a layer, from the sizes of its tensors."""

from typing import NamedTuple

from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.planes import DEFAULT_PLANES, MOMENT_SCALES, REMAINDER_8, parameter_bytes
from megatrain_tiered.sizing.workload import Workload
from megatrain_tiered.store.adapter import FACTOR_SUFFIXES

# By whether the kernels are compiled: how often forward moves each input and output of a product, outside the product.
PASSES = {False: 3.5, True: 0.75}
ADAPTER_PASSES = {False: 2.5, True: 1.5}  # in all: A reads its input, and B's result is written and added
LOGIT_BYTES = {False: 40, True: 10}  # moved for each logit, by the loss and its gradient
_WIDENING_BYTES = {False: 40, True: 4}  # that could be moved while one element is widened
_UPDATE_BYTES = {False: 96, True: 30}  # moved for each parameter by fp32 AdamW
_EAGER_ROUNDING_BYTES = {REMAINDER_8: 360, MOMENT_SCALES: 900}  # more, by the sizes of the operators' tensors
_EXPERT_EFFICIENCY = 0.94  # of grouped products, against one large one
EXPERT_PASSES = 2.5  # at least, since their rows are gathered on the way in and on the way out


class Products(NamedTuple):
    """A layer's matrices. Each sum is of their elements, as far as a token uses them."""

    used: float
    trained: float
    needless: float  # in a recompute
    widths: float  # of their inputs and outputs
    expert_widths: float  # the same, counted apart
    elements: int  # used or not
    trained_experts: int  # elements, used or not
    adapter_widths: float = 0.0  # counted apart too, since memory and not arithmetic sets the pace of their products


def update_bytes(workload: Workload, compiled: bool) -> float:
    """Estimate the device's memory traffic for the update of one parameter."""
    planes = workload.scheduler.planes
    if compiled and not workload.scheduler.whole_matrices:
        return _UPDATE_BYTES[True] + 2 * (parameter_bytes(planes) - parameter_bytes(DEFAULT_PLANES))
    return _UPDATE_BYTES[False] + max(_EAGER_ROUNDING_BYTES.get(plane, 0) for plane in planes)


def widening_traffic(workload: Workload, compiled: bool) -> int:
    """Estimate the time to widen one element, as the bytes that the device's memory moves in it."""
    return _WIDENING_BYTES[compiled and workload.footprint.fuses_widening]


def bytes_spared_by_compiling(workload: Workload, tokens: float, whole_tokens: float) -> float:
    """Estimate the memory traffic that compiling saves in a step of `tokens`, `whole_tokens` of them not sliced."""
    footprint, widths = workload.footprint, 0.0
    for plan in workload.plans[1:-1]:
        products = products_of(plan, footprint.needless, footprint.expert_share)
        widths += (PASSES[False] - PASSES[True]) * products.widths
        widths += (ADAPTER_PASSES[False] - ADAPTER_PASSES[True]) * products.adapter_widths
        widths += (PASSES[False] - EXPERT_PASSES) * products.expert_widths
    layers = 4 * whole_tokens * widths * workload.scheduler.item_bytes  # forward, recompute, and twice in backward
    trained = sum(plan.trained_parameters for plan in workload.plans) / workload.scheduler.ranks
    logits = tokens * footprint.vocabulary * (LOGIT_BYTES[False] - LOGIT_BYTES[True])
    widened = 2 * sum(plan.unit.widened_elements for plan in workload.plans)
    layers += widened * (widening_traffic(workload, False) - widening_traffic(workload, True))
    return layers + logits + trained * (update_bytes(workload, False) - update_bytes(workload, True))


def products_of(plan: UnitPlan, needless: frozenset[str], expert_share: float) -> Products:
    used = trained = skipped = 0.0
    widths, trained_experts, adapter_widths = {False: 0.0, True: 0.0}, 0, 0.0
    for tensor in {each.name: each for each in plan.tensors}.values():
        expert, trains = ".experts." in tensor.name and expert_share < 1, plan.trains(tensor)
        share = expert_share if expert else 1.0
        if "bias" in tensor.name:
            widths[False] += expert * share * tensor.elements  # gathered for each row, and added
        elif len(tensor.shape) >= 2 and tensor.elements:
            elements = tensor.elements * (share / _EXPERT_EFFICIENCY if expert else 1.0)
            used += elements
            trained += elements * trains
            skipped += elements * (tensor.name in needless)
            sides = share * tensor.elements * (1 / tensor.shape[-1] + 1 / tensor.shape[-2])
            if tensor.name.endswith(FACTOR_SUFFIXES):
                adapter_widths += sides
            else:
                widths[expert] += sides
            trained_experts += tensor.elements * (expert and trains)
    return Products(
        used, trained, skipped, widths[False], widths[True], plan.computed_elements, trained_experts, adapter_widths
    )
