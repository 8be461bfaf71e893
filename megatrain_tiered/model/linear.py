"""Linear layers and embeddings whose weight gradient goes straight into an fp32 total, and never exists on its own.

The total is found by the address of the weight. As an argument, it would be a tensor that backward changes in place,
which a compiled layer would copy.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding, linear

from megatrain_tiered.model.kernel_choice import has_wide_product

_LOOKUP_TOKENS = 16384  # whose gradient exists in fp32 at once


class Route(NamedTuple):
    total: Tensor | None  # None if the weight is frozen
    fill: float | None = None  # if given, the product is not computed, and its result is this value
    # If given, the weight is a placeholder, and this widens its experts from a first to a stop.
    pieces: Callable[[int, int], Tensor] | None = None


_routes: dict[int, Route] = {}


def route_of(weight: Tensor) -> Route | None:
    return _routes.get(weight.data_ptr())


class Routing:
    """The routes of one user. A weight without a route behaves as in plain PyTorch."""

    def __init__(self) -> None:
        self._own: Mapping[int, Route] = {}

    def set(self, routes: Mapping[int, Route]) -> None:
        """Replace this user's routes. They are keyed by the `data_ptr` of the weight."""
        if routes is not self._own:
            for address in self._own:
                del _routes[address]
            _routes.update(routes)
            self._own = routes

    def close(self) -> None:
        self.set({})


def reroute(model: torch.nn.Module) -> None:
    for module in model.modules():
        if type(module) is torch.nn.Linear:
            module.__class__ = Linear
        elif isinstance(module, torch.nn.Embedding) and module.max_norm is None and not module.scale_grad_by_freq:
            module.__class__ = _embedding_class(module.__class__)  # type: ignore[arg-type]


def _product(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if (route := route_of(weight)) and route.fill is not None:
        return inputs.new_full((len(inputs), len(weight)), route.fill)
    return linear(inputs, weight, bias)


def _product_backward(gradient: Tensor, inputs: Tensor, weight: Tensor) -> Tensor:
    total = _routes[weight.data_ptr()].total
    if total is not None:
        if gradient.dtype == total.dtype:
            total.addmm_(gradient.T, inputs)
        elif has_wide_product(total.device):
            torch.addmm(total, gradient.T, inputs, out_dtype=total.dtype, out=total)
        else:
            total.add_(gradient.T @ inputs)
    return gradient @ weight


# As operators, the two are opaque to the compiler. Eager code calls them directly, which is quicker.
_product_operator = torch.library.custom_op("megatrain_tiered::product", _product, mutates_args=())
_backward_operator = torch.library.custom_op("megatrain_tiered::product_backward", _product_backward, mutates_args=())
_product_operator.register_fake(lambda inputs, weight, bias: inputs.new_empty(inputs.shape[0], weight.shape[0]))
_backward_operator.register_fake(lambda gradient, inputs, weight: inputs.new_empty(inputs.shape))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        return (_product_operator if torch.compiler.is_compiling() else _product)(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor | None]:
        propagate = _backward_operator if torch.compiler.is_compiling() else _product_backward
        return propagate(gradient, *ctx.saved_tensors), None, gradient.sum(0) if ctx.needs_input_grad[2] else None


def routed_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    # Were the input's gradient of no use, the compiler would drop the operator that also adds the weight's.
    routed = inputs.requires_grad and (torch.compiler.is_compiling() or weight.data_ptr() in _routes)
    rows = (_Product.apply if routed else linear)(inputs.reshape(-1, weight.shape[1]), weight, bias)
    return rows.view(*inputs.shape[:-1], rows.shape[1])


class Linear(torch.nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return routed_linear(input, self.weight, self.bias)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, padding: int | None, route: Route) -> Tensor:
        ctx.ids, ctx.padding, ctx.total = ids.flatten(), padding, route.total
        return embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None, None]:
        parts = ctx.ids.split(_LOOKUP_TOKENS), gradient.reshape(len(ctx.ids), -1).split(_LOOKUP_TOKENS)
        for ids, part in zip(*parts, strict=True):
            rows = part.to(ctx.total.dtype, copy=True)
            if ctx.padding is not None:
                rows.masked_fill_((ids == ctx.padding)[:, None], 0)
            if rows.is_cuda:  # on each device, the one of the two that adds in a fixed order
                ctx.total.index_put_((ids,), rows, accumulate=True)
            else:
                ctx.total.index_add_(0, ids, rows)
        return None, None, None, None


class Embedding(torch.nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        if self.weight.requires_grad and (route := route_of(self.weight)):
            return _Lookup.apply(input, self.weight, self.padding_idx, route)
        return super().forward(input)


@cache
def _embedding_class(original: type) -> type:
    """Return the routed version of an embedding class.

    A subclass keeps its `forward`, and reaches ours through `super`.
    """
    if issubclass(original, Embedding):
        return original
    return Embedding if original is torch.nn.Embedding else type(original.__name__, (original, Embedding), {})
