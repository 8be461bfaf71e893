"""A stage's weights as the model takes them: views of its buffer, whose gradients go to its accumulator."""

import math
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from megatrain_tiered.actions import Role
from megatrain_tiered.common.quantities import round_up
from megatrain_tiered.engine.buffers import Buffers
from megatrain_tiered.model.linear import Route, Routing
from megatrain_tiered.model.stages import Weights
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.planes import ALIGNMENT
from megatrain_tiered.store.layout import Tensor
from megatrain_tiered.store.widening import Widen


class _Bound(NamedTuple):
    weights: Weights
    routes: dict[int, Route]
    recompute_routes: dict[int, Route]


class StageWeights:
    """Binds one stage at a time. A recompute leaves out the products of the weights named in `needless`.

    Quantised tensors are widened when their stage is first bound, but experts `in_pieces` for each of their products.
    """

    def __init__(
        self, buffers: Buffers, plans: Sequence[UnitPlan], needless: Collection[str], *, in_pieces: bool
    ) -> None:
        self._buffers, self._plans, self._needless, self._in_pieces = buffers, plans, needless, in_pieces
        self._widen: Widen  # of the latest call to `bind`
        self._routing = Routing()
        self._widened: int | None = None  # the stage whose quantised tensors are decoded
        self._last: tuple[tuple[int, bool], _Bound] | None = None

    def bind(self, stage: int, widen: Widen, *, trains: bool, recomputes: bool = False) -> Weights:
        """Return the stage's weights, and route their gradients until the next call.

        The caller is on the compute stream, and reads the stage's buffer.
        """
        self._widen = widen
        if self._last is None or self._last[0] != (stage, trains):
            self._last = (stage, trains), self._views(stage, trains)
        if self._widened != stage:
            for tensor, stored, widened in self._quantised(stage):
                widen(tensor, stored, widened, 0)
            self._widened = stage
        weights, routes, recompute_routes = self._last[1]
        self._routing.set(recompute_routes if recomputes else routes)
        return weights

    def release(self) -> None:
        self._routing.close()
        self._widened = None

    def _quantised(self, stage: int) -> Iterator[tuple[Tensor, torch.Tensor, torch.Tensor]]:
        """Yield the tensors that are widened whole, each with its range of the stage's buffer and its place."""
        start = 0
        for unit, placed in self._buffers.placed[stage].items():
            pieced = self._pieced(unit)
            for tensor in (each for each in self._plans[unit].unit.tensors if each.quantisation and each not in pieced):
                stored = placed.values[tensor.offset : tensor.padded_stop]
                yield tensor, stored, self._buffers.widened.narrow(0, start, tensor.elements)
                start += round_up(tensor.elements, ALIGNMENT)

    def _pieced(self, unit: int) -> tuple[Tensor, ...]:
        return self._plans[unit].experts if self._in_pieces else ()

    def _piece(self, tensor: Tensor, stored: torch.Tensor, first: int, stop: int) -> torch.Tensor:
        """Widen these experts at the end of the buffer, in place of the last piece."""
        piece = self._buffers.widened[-(stop - first) * math.prod(tensor.shape[1:]) :]
        self._widen(tensor, stored, piece, first)
        return piece.view(-1, *tensor.shape[1:])

    def _views(self, stage: int, trains: bool) -> _Bound:
        weights: dict[str, torch.Tensor] = {}
        routes, skipped, widened = {}, {}, {tensor: values for tensor, _, values in self._quantised(stage)}
        for unit, placed in self._buffers.placed[stage].items():
            plan, accumulator = self._plans[unit], self._buffers.get(Role.ACCUMULATOR, self._buffers.stage_of(unit))
            apart = placed.exact | widened
            for tensor in plan.unit.tensors:
                if tensor in self._pieced(unit):
                    stored = placed.values[tensor.offset : tensor.padded_stop]
                    weights[tensor.name] = stored[0].expand(tensor.shape).data  # only its shape and address count
                    routes[stored.data_ptr()] = Route(None, pieces=partial(self._piece, tensor, stored))
                    continue
                values = apart[tensor] if tensor in apart else placed.values[tensor.offset :]
                # `data` hides from autograd that the buffer has other weights between a held forward and its backward.
                view, total = values[: tensor.elements].view(tensor.shape).data, None
                if trains and tensor.name not in plan.frozen:
                    total = accumulator.narrow(0, tensor.offset, tensor.elements).view(tensor.shape)
                    view.requires_grad_().register_post_accumulate_grad_hook(partial(_accumulate, total))
                if trains and tensor.elements:
                    routes[view.data_ptr()] = Route(total)
                    if tensor.name in self._needless:  # NaN, so that a use of it after all could not go unnoticed
                        skipped[view.data_ptr()] = Route(total, fill=float("nan"))
                weights |= dict.fromkeys((tensor.name, *tensor.aliases), view)  # an adapter's copy comes last
        return _Bound(weights, routes, routes | skipped)


def _accumulate(total: torch.Tensor, weight: torch.Tensor) -> None:
    """Add in fp32 and let go at once, so that a stage's gradients never exist all together in the compute dtype."""
    if weight.grad is not None:
        total.add_(weight.grad)
        weight.grad = None
