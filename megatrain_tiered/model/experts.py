"""A layer's experts as two grouped products, registered with transformers.

It computes what transformers' `grouped_mm` does. But there, backward scatters the gradients of tokens and biases with
one addition at a time in the compute dtype, which the compiler makes atomic: in no fixed order, and in bf16 too coarse
for the thousands of rows that share a bias. Here backward only gathers and multiplies, and rounds each sum once.
"""

import logging
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from megatrain_tiered.chunks import cut
from megatrain_tiered.model.kernel_choice import groups_products
from megatrain_tiered.model.linear import route_of

logger = logging.getLogger(__name__)

GROUPED = "megatrain_tiered"
GROUPED_TYPES = frozenset({"deepseek_v3", "gpt_oss", "mixtral", "qwen3_moe", "qwen3_next"})
"""The tests compare these with transformers. The experts of another may have parts that `run_experts` lacks."""

_WEIGHTS = ("gate_up_proj", "down_proj")
_PIECE_ELEMENTS = 1 << 27  # enough that the GPU takes longer over a piece than the host does
_LOOP = "eager"  # transformers' name for one expert after the other
_ROW_ALIGNMENT = 16  # in bytes, which a grouped product insists on
_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")


def register() -> None:
    ALL_EXPERTS_FUNCTIONS.register(GROUPED, run_experts)


def implementation(config: Any, dtype: torch.dtype) -> str | None:
    """Choose transformers' `experts_implementation`. None leaves the choice to it."""
    if config.model_type not in GROUPED_TYPES or config._experts_implementation == _LOOP:
        return None
    widths = config.hidden_size, getattr(config, "moe_intermediate_size", None) or config.intermediate_size
    return _LOOP if any(width * dtype.itemsize % _ROW_ALIGNMENT for width in widths) else GROUPED


def warn_if_looped(config: Any, dtype: torch.dtype, device: torch.device) -> None:
    chosen, slower = implementation(config, dtype), "The experts run one after the other, which is slower: "
    if chosen == _LOOP:
        logger.warning("%sgrouped products need widths divisible by %d.", slower, _ROW_ALIGNMENT // dtype.itemsize)
    elif chosen == GROUPED and device.type == "cuda" and not groups_products(dtype, device):
        logger.warning("%sPyTorch groups products only in bf16, on Hopper and data-centre Blackwell GPUs.", slower)


def is_grouped(module: torch.nn.Module) -> bool:
    return hasattr(module, "_apply_gate") and getattr(module.config, "_experts_implementation", None) == GROUPED


def is_grouped_weight(module: torch.nn.Module, name: str) -> bool:
    """Whether only `run_experts` multiplies by the module's parameter of this name."""
    return is_grouped(module) and name.rpartition(".")[2] in _WEIGHTS


def piece_experts(shape: Sequence[int]) -> int:
    """Return how many experts of such a weight are in one piece."""
    return min(shape[0], max(1, _PIECE_ELEMENTS // (shape[1] * shape[2])))


def visited_share(config: Any) -> float:
    """Return the share of a layer's experts that each token visits, which is 1 for a dense model."""
    text = config.get_text_config()
    count = next(filter(None, (getattr(text, key, None) for key in _COUNTS)), 1)
    return min(1.0, (getattr(text, "num_experts_per_tok", None) or count) / count)


def run_experts(module: Any, hidden: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """Run each token through its experts.

    `chosen` and `shares` have a column for each choice, and each becomes a row.
    """
    experts, choices = chosen.flatten().sort(stable=True)
    rows = torch.empty_like(choices).scatter_(0, choices, torch.arange(len(choices), device=hidden.device))
    numbers = torch.arange(module.num_experts, device=hidden.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)

    def multiply(inputs: Tensor, weight: Tensor, transposed: bool) -> Tensor:
        product = _Product.apply if torch.compiler.is_compiling() or route_of(weight) else _product
        return product(inputs, weight, ends, transposed)

    def project(inputs: Tensor, name: str) -> Tensor:
        result = multiply(inputs, getattr(module, name), module.is_transposed)
        if scale := getattr(module, "lora_scales", {}).get(name):
            narrow = multiply(inputs, getattr(module, f"{name}_lora_A"), False) * scale
            result = result + multiply(narrow, getattr(module, f"{name}_lora_B"), False)
        return result + _Biases.apply(getattr(module, f"{name}_bias"), experts) if module.has_bias else result

    inputs = _Gather.apply(hidden, choices // chosen.shape[1], rows.view(chosen.shape))
    outputs = _Gather.apply(project(module._apply_gate(project(inputs, "gate_up_proj")), "down_proj"), rows, choices)
    return (outputs.view(*chosen.shape, -1) * shares[..., None]).sum(dim=1).to(hidden.dtype)


class _Gather(torch.autograd.Function):
    """Computes `source[index]` with a backward that gathers too.

    `uses` has the places of each source row in the result.
    """

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor, uses: Tensor) -> Tensor:
        ctx.save_for_backward(uses)
        return source[index]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (uses,) = ctx.saved_tensors
        return gradient[uses].sum(dim=1) if uses.ndim == 2 else gradient[uses], None, None


class _Biases(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, biases: Tensor, experts: Tensor) -> Tensor:
        ctx.save_for_backward(experts)
        ctx.count = len(biases)
        return biases[experts]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (experts,) = ctx.saved_tensors
        members = experts[:, None] == torch.arange(ctx.count, device=experts.device)
        return members.to(gradient.dtype).T @ gradient, None


def _empty_product(inputs: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    return inputs.new_empty(inputs.shape[0], weight.shape[2 if transposed else 1])


def _product(inputs: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    """Multiply the rows up to `ends[n]` by expert n's weight, which is (experts, inputs, outputs) if `transposed`."""
    if (route := route_of(weight)) and route.fill is not None:
        return _empty_product(inputs, weight, ends, transposed).fill_(route.fill)
    return _multiply(inputs, weight, ends, flipped=not transposed)


def _product_backward(gradient: Tensor, inputs: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    route = route_of(weight)
    assert route
    if route.total is not None:
        left, right = (inputs, gradient) if transposed else (gradient, inputs)
        route.total.add_(grouped_mm(left.T, right, offs=ends))
    return _multiply(gradient, weight, ends, flipped=transposed)


def _multiply(inputs: Tensor, weight: Tensor, ends: Tensor, *, flipped: bool) -> Tensor:
    if not ((route := route_of(weight)) and route.pieces):
        return grouped_mm(inputs, weight.mT if flipped else weight, offs=ends)
    # Each expert's product is the one that it has in the whole. The host waits here, to learn each piece's rows.
    result, starts = _empty_product(inputs, weight, ends, not flipped), [0, *ends.tolist()]
    for first, stop in cut(len(weight), piece_experts(weight.shape)):
        if (low := starts[first]) < (high := starts[stop]):
            piece = route.pieces(first, stop)
            result[low:high] = grouped_mm(inputs[low:high], piece.mT if flipped else piece, offs=ends[first:stop] - low)
    return result


# As operators, the two are opaque to the compiler, which takes grouped products in bf16 alone.
_product_operator = torch.library.custom_op("megatrain_tiered::experts", _product, mutates_args=())
_backward_operator = torch.library.custom_op("megatrain_tiered::experts_backward", _product_backward, mutates_args=())
_product_operator.register_fake(_empty_product)
_backward_operator.register_fake(lambda gradient, inputs, *others: inputs.new_empty(inputs.shape))


class _Product(torch.autograd.Function):
    """The weight's gradient goes to the total of its route."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight, ends)
        ctx.transposed = transposed
        return _product_operator(inputs, weight, ends, transposed)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _backward_operator(gradient.contiguous(), *ctx.saved_tensors, ctx.transposed), None, None, None
