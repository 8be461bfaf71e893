"""The operations that run the model: forward, head and backward of one micro-batch through one stage.

In forward, stage s writes hidden buffer s % 2. The head turns the last of them into its gradient, which backward then
rewrites in place, while the other buffer holds the input of the layer being recomputed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
import xxhash

from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.engine.buffers import Buffers, HiddenBuffer
from megatrain_tiered.engine.lanes import Lanes
from megatrain_tiered.model.attention import Documents
from megatrain_tiered.model.loss import RouterLoss, head_loss
from megatrain_tiered.model.stages import LayerCall, StagedModel, Weights
from megatrain_tiered.model.units import UnitPlan
from megatrain_tiered.optim.adamw import squared_norm


@dataclass
class _OnDevice:
    """A micro-batch for the length of a step."""

    input_ids: torch.Tensor
    real: torch.Tensor
    places: torch.Tensor
    targets: torch.Tensor
    documents: Documents | None
    first_token: int  # in the hidden buffers
    calls: list[LayerCall] = field(default_factory=list)


class Compute:
    def __init__(
        self,
        staged: StagedModel,
        router: RouterLoss | None,
        lanes: Lanes,
        buffers: Buffers,
        plans: Sequence[UnitPlan],
        *,
        slice_tokens: int,
    ) -> None:
        self._staged, self._router, self._lanes, self._buffers, self._plans = staged, router, lanes, buffers, plans
        self._slice_tokens = slice_tokens
        self._head = len(plans) - 1
        self._gradients, self._inputs = buffers.hidden[(self._head - 1) % 2], buffers.hidden[self._head % 2]
        self._batches: list[_OnDevice] = []
        self._bound: tuple[tuple[int, bool], Weights] | None = None
        self._seed: tuple[int, int] | None = None
        self._targets = 0
        self._sums = torch.zeros(2, dtype=torch.float64, device=lanes.device)  # of the loss, and the squared norm
        self._generator = (
            torch.cuda.default_generators[lanes.device.index] if lanes.overlapped else torch.default_generator
        )

    def begin(self, micro_batches: Sequence[MicroBatch], seed: tuple[int, int] | None) -> list[int]:
        """Start a pass, which trains if it has a `seed`. Returns the bytes of each micro-batch's hidden state."""
        self._seed, self._targets = seed, sum(len(batch.targets) for batch in micro_batches)
        if self._staged.model.training != (seed is not None):
            self._staged.model.train(seed is not None)
        self._batches, first_token = [], 0
        with self._lanes.compute.run("batch"):
            for batch in micro_batches:
                real = (np.arange(batch.input_ids.shape[1]) < batch.lengths[:, None]).astype(np.float32).ravel()
                arrays = (batch.input_ids, real, batch.places, batch.targets)
                input_ids, mask, places, targets = (torch.from_numpy(each).to(self._lanes.device) for each in arrays)
                documents = Documents.of(batch.documents, self._lanes.device) if batch.documents else None
                self._batches.append(_OnDevice(input_ids, mask, places, targets, documents, first_token))
                first_token += batch.input_ids.size
            for tensor in (self._sums, *self._buffers.accumulators):
                tensor.zero_()
        if self._router:
            self._router.reset()
        return [batch.input_ids.size * self._staged.width * self._buffers.dtype.itemsize for batch in micro_batches]

    def end(self) -> tuple[float, float]:
        """Wait for the pass. Returns the mean loss of its target tokens, and the norm of the gradient."""
        self._lanes.synchronize()
        loss, squares = self._sums.tolist()
        self._batches, self._bound = [], None
        return loss / self._targets + (self._router.total().item() if self._router else 0.0), squares**0.5

    @torch.no_grad()
    def forward(self, stage: int, index: int) -> None:
        batch, buffers = self._batches[index], self._buffers
        source, target = buffers.hidden[(stage - 1) % 2], buffers.hidden[stage % 2]
        with self._lanes.compute.run(self._label(stage), reads=[buffers.weights[stage % 2], source], writes=[target]):
            weights = self._prepare(stage, index, trains=False)
            if stage == 0:
                output, batch.calls = self._staged.embed(weights, batch.input_ids, batch.documents)
            else:
                output = self._staged.layer(stage - 1, weights, self._hidden(source, batch), batch.calls[stage - 1])
                if self._router:
                    self._router.count(batch.real)
            self._hidden(target, batch).copy_(output)

    def head(self, stage: int, index: int) -> None:
        batch, trains = self._batches[index], self._seed is not None
        with self._lanes.compute.run("head", reads=[self._buffers.weights[stage % 2]], writes=[self._gradients]):
            self._sums[0] += head_loss(
                self._staged,
                self._prepare(stage, index, trains=trains),
                self._hidden(self._gradients, batch).flatten(0, 1),
                batch.places,
                batch.targets,
                slice_tokens=self._slice_tokens,
                scale=1 / self._targets if trains else None,
            )

    @torch.enable_grad()
    def backward(self, stage: int, index: int) -> None:
        batch, label = self._batches[index], f"{self._label(stage)} backward"
        lane, reads = self._lanes.compute, [self._buffers.weights[stage % 2]]
        gradient = self._hidden(self._gradients, batch)
        if stage == 0:
            with lane.run(label, reads=[*reads, self._gradients]):
                weights = self._prepare(stage, index, trains=True)
                output, _ = self._staged.embed(weights, batch.input_ids, batch.documents)
                if output.requires_grad:
                    output.backward(gradient)
            return
        with lane.run(label, reads=[self._inputs]):  # a copy, so that the next input can arrive during the compute
            hidden = self._hidden(self._inputs, batch).clone().requires_grad_()
        with lane.run(label, reads=reads, writes=[self._gradients]):
            weights = self._prepare(stage, index, trains=True)
            output = self._staged.layer(stage - 1, weights, hidden, batch.calls[stage - 1])
            terms = self._router.terms(batch.real) if self._router else []
            torch.autograd.backward([output, *terms], [gradient, *map(torch.ones_like, terms)])
            assert hidden.grad is not None
            gradient.copy_(hidden.grad)

    def finish(self, stage: int) -> None:
        buffer, elements = self._buffers.weights[stage % 2], self._plans[stage].unit.elements
        with self._lanes.compute.run(f"{self._label(stage)} gradient", writes=[buffer]):
            accumulator = self._buffers.accumulator(stage)[:elements]
            self._sums[1] += squared_norm(accumulator)
            buffer.values[:elements].copy_(accumulator)
            accumulator.zero_()

    def _label(self, stage: int) -> str:
        return self._plans[stage].unit.name

    def _hidden(self, buffer: HiddenBuffer, batch: _OnDevice) -> torch.Tensor:
        width = self._staged.width
        flat = buffer.data.view(self._buffers.dtype).narrow(0, batch.first_token * width, batch.real.numel() * width)
        return flat.view(*batch.input_ids.shape, width)

    def _prepare(self, stage: int, index: int, *, trains: bool) -> Weights:
        """Seed dropout alike for forward and recompute, and return views of the stage's weights."""
        self._generator.manual_seed(xxhash.xxh3_64_intdigest(repr((self._seed, stage, index)).encode()))
        if self._bound is None or self._bound[0] != (stage, trains):
            self._bound = (stage, trains), self._views(stage, trains)
        return self._bound[1]

    def _views(self, stage: int, trains: bool) -> Weights:
        weights: dict[str, torch.Tensor] = {}
        for unit, placed in self._buffers.placed[stage].items():
            plan = self._plans[unit]
            for tensor in plan.unit.tensors:
                values = placed.exact[tensor] if tensor in placed.exact else placed.values[tensor.offset :]
                view = values[: tensor.elements].view(tensor.shape).detach()
                if trains and tensor.name not in plan.frozen:
                    total = self._buffers.accumulator(unit).narrow(0, tensor.offset, tensor.elements).view(tensor.shape)
                    view.requires_grad_().register_post_accumulate_grad_hook(partial(_accumulate, total))
                weights |= dict.fromkeys((tensor.name, *tensor.aliases), view)
        return weights


def _accumulate(total: torch.Tensor, weight: torch.Tensor) -> None:
    """Add in fp32 and let go at once, so that a stage's gradients never exist all together in the compute dtype."""
    assert weight.grad is not None
    total.add_(weight.grad)
    weight.grad = None
