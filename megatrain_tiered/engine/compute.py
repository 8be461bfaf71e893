"""The operations that run the model: forward, head and backward of one micro-batch, or a slice, through one stage.

In forward, stage s writes hidden buffer s % 2. The head turns the last of them into its gradient, which backward then
rewrites in place, while the other buffer holds the input of the layer being recomputed.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
import xxhash

from megatrain_tiered.actions import Action, Dependencies, Role
from megatrain_tiered.common.counters import COMPUTE
from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.data.records import Row
from megatrain_tiered.distributed.ranks import Ranks
from megatrain_tiered.engine.buffers import Buffers
from megatrain_tiered.engine.kernels import Kernels
from megatrain_tiered.engine.objectives import Head, Objective
from megatrain_tiered.engine.streams import Streams
from megatrain_tiered.engine.weights import StageWeights
from megatrain_tiered.model.loss import RouterLoss
from megatrain_tiered.model.packed_attention import Documents
from megatrain_tiered.model.slices import SlicedLayers
from megatrain_tiered.model.stages import LayerCall, StagedModel, Weights
from megatrain_tiered.operations import Operation
from megatrain_tiered.schedule import Pass

KEPT_CALL_TOKENS = 1 << 19
"""With a window, only so many of a pass's tokens keep their position embeddings and masks between their visits."""

# What a rank runs in a step that has no row for it: nothing but padding.
_IDLE = MicroBatch(np.zeros((1, 2), np.int64), np.zeros(1, np.int64), np.zeros(0, np.int64), np.zeros(0, np.int64))


class _Graph(NamedTuple):
    """A layer's forward, ready for backward."""

    hidden: torch.Tensor
    output: torch.Tensor
    router_sums: list[torch.Tensor]


@dataclass
class _OnDevice:
    """A micro-batch on the device, and what the step has made of it so far."""

    input_ids: torch.Tensor
    real: torch.Tensor  # 1 for each token and 0 for padding
    places: torch.Tensor
    targets: torch.Tensor
    documents: Documents | None
    rows: Sequence[Row]
    given: torch.Tensor | None  # for the objective
    pane: int
    offset: int  # its first byte in the hidden buffers
    keeps_calls: bool
    slices: int = 1
    attention: slice | None = None  # its bytes in the buffers of saved attention, if it has several slices
    calls: list[LayerCall] = field(default_factory=list)
    held: dict[int, _Graph] = field(default_factory=dict)
    running: Iterator[slice] | None = None  # a layer's pass, between two of its slices

    def run_slice(self, part: int) -> slice:
        assert self.running
        tokens = next(self.running)
        if part == self.slices - 1:
            self.running = None
        return tokens


class StepShape(NamedTuple):
    activation_bytes: list[int]  # of each micro-batch's hidden state
    slices: list[int]  # in which each micro-batch goes through a layer
    passes: list[Pass]


@dataclass(kw_only=True)
class Compute:
    staged: StagedModel
    router: RouterLoss | None
    sliced: SlicedLayers | None  # for the micro-batches that are longer than its slices
    kernels: Kernels
    weights: StageWeights
    streams: Streams
    buffers: Buffers
    ranks: Ranks
    labels: Sequence[str]  # of the stages
    loss_slice_tokens: int
    objective: Objective = field(default_factory=Objective)

    def __post_init__(self) -> None:
        device, self._phases = self.streams.device, self.buffers.map.phases
        self._batches: list[_OnDevice] = []  # from the first of the pass that is under way
        self._done = 0  # micro-batches of earlier passes
        self._seed: tuple[int, int] | None = None
        self._divisor = 0  # of the loss, over all ranks
        self._figures: list[torch.Tensor] = []  # the objective's, of each micro-batch
        on_gpu = device.type == "cuda"
        self._generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator

    def begin(
        self,
        micro_batches: Sequence[MicroBatch],
        seed: tuple[int, int] | None,
        pass_lengths: Callable[[Sequence[int]], list[int]] | None = None,
    ) -> StepShape:
        """Start on this rank's micro-batches, and train if there is a `seed`.

        `pass_lengths` cuts them into passes, by the sizes of their hidden states.
        """
        self._seed, self._batches, self._done = seed, [], 0
        if self.staged.model.training != (drops_out := seed is not None and self.objective.drops_out):
            self.staged.model.train(drops_out)
        waiting, token_bytes = [*micro_batches] or [_IDLE], self.staged.width * self.buffers.dtype.itemsize
        lengths = (
            pass_lengths([each.input_ids.size * token_bytes for each in waiting]) if pass_lengths else [len(waiting)]
        )
        shares = self.ranks.gather([sum(self.objective.count(each.rows) for each in micro_batches), len(lengths)])
        self._divisor, idle = sum(divisor for divisor, _ in shares), max(count for _, count in shares) - len(lengths)
        batches = iter(waiting + [_IDLE] * idle)  # the ranks gather each pass's weights together
        accumulators = tuple(("accumulator", index) for index in range(len(self.buffers.accumulators)))
        with self.streams.run(Dependencies(COMPUTE, writes=accumulators), "batch"):
            passes = [self._place(list(islice(batches, length)), token_bytes) for length in lengths + [1] * idle]
            for tensor in (self.buffers.loss, self.buffers.squared_norm, *self.buffers.accumulators):
                tensor.zero_()
        if self.router:
            self.router.reset()
        sizes = [batch.real.numel() * token_bytes for batch in self._batches]
        return StepShape(sizes, [batch.slices for batch in self._batches], passes)

    def _place(self, micro_batches: Sequence[MicroBatch], token_bytes: int) -> Pass:
        """Move one pass's micro-batches to the device, and give them their places in its buffers."""
        offset, attention_bytes, tokens, device = 0, 0, 0, self.streams.device
        for index, batch in enumerate(micro_batches):
            rows, length = batch.input_ids.shape
            real = (np.arange(length) < batch.lengths[:, None]).astype(np.float32)
            arrays = (batch.input_ids, real, batch.places, batch.targets)
            input_ids, mask, places, targets = (torch.from_numpy(each).to(device) for each in arrays)
            documents = Documents.of(batch.documents, device) if batch.documents else None
            given, pane = self.objective.constants(batch.rows), self.buffers.pane(index)
            given = None if given is None else given.to(device)
            offset = pane * self.buffers.pane_bytes if self.buffers.pane_bytes else offset
            tokens += batch.input_ids.size
            keeps = tokens <= KEPT_CALL_TOKENS or not (self.buffers.pane_bytes and self.staged.remakes_calls)
            placed = _OnDevice(input_ids, mask, places, targets, documents, batch.rows, given, pane, offset, keeps)
            self._batches.append(placed)
            offset += batch.input_ids.size * token_bytes
            if self.sliced and length > self.sliced.slice_tokens:
                placed.slices = ceil_div(length, self.sliced.slice_tokens)
                placed.attention = slice(attention_bytes, attention_bytes + self.sliced.attention_bytes(rows, length))
                attention_bytes = placed.attention.stop
        return Pass(len(micro_batches), attention_bytes)

    def end(self) -> tuple[float, float, dict[str, float]]:
        """Wait for all work. Returns the mean loss of all ranks, the gradient's norm, and the objective's figures."""
        self.streams.synchronize()
        figures = torch.stack(self._figures).sum(dim=0).tolist() if self._figures else []
        sums = self.ranks.gather([self.buffers.loss.item(), self.buffers.squared_norm.item(), *figures])
        loss, squares, *figures = map(sum, zip(*sums, strict=True))
        means = {name: each / self._divisor for name, each in zip(self.objective.figures, figures, strict=True)}
        self.release()
        return loss / self._divisor + (self.router.total().item() if self.router else 0.0), squares**0.5, means

    def release(self) -> None:
        """Free what a step holds, whether or not it ended."""
        self._batches, self._figures = [], []
        self.weights.release()

    def begin_pass(self, operation: Operation) -> None:
        """Let go of the earlier passes' micro-batches. Operations count from this pass's first."""
        del self._batches[: operation.micro_batch - self._done]
        self._done = operation.micro_batch

    def clear_sum(self, operation: Operation) -> None:
        assert operation.stage is not None
        with self.streams.run(self._phases(operation.action, operation.stage)[0], self.labels[operation.stage]):
            self.buffers.get(Role.ACCUMULATOR, operation.stage).zero_()

    def forward(self, stage: int, index: int, part: int = 0, *, hold: bool = False) -> None:
        """Run a micro-batch through a stage. One with slices takes a call for each, with `part` counting from 0."""
        batch = self._batches[index]
        hidden, output = self._hidden(Role.INPUT, stage, batch), self._hidden(Role.OUTPUT, stage, batch)
        with self.streams.run(self._phases(Action.FORWARD, stage, None, batch.pane)[0], self.labels[stage]):
            self._reseed(stage, index)
            if stage == 0:
                weights = self._bind(stage, trains=False)
                embedded, calls = self.staged.embed(weights, batch.input_ids, batch.documents)
                batch.calls = calls if batch.keeps_calls else []
                output.copy_(embedded)
            elif self.sliced and batch.attention:
                batch.running = batch.running or self.sliced.forward(
                    *(stage - 1, self._bind(stage, trains=False), hidden, self._call(stage, index), output),
                    self.buffers.get(Role.ATTENTION, stage)[batch.attention] if self._seed else None,
                    seed=partial(self._reseed, stage, index),
                )
                tokens = batch.run_slice(part)
                if self.router:
                    self.router.count(batch.real[:, tokens].flatten())
            else:
                # A compiled layer rounds alike in forward and in recompute only if both run the same kernels.
                recorded = hold or (self.kernels.compiled and self._seed is not None)
                hidden = hidden.clone() if hold or self.kernels.compiled else hidden
                with torch.set_grad_enabled(recorded):
                    result = self._layer(stage, index, self._bind(stage, trains=recorded), hidden)
                    sums = self.router.count(batch.real.flatten()) if self.router else []
                output.copy_(result.detach())
                if hold:
                    batch.held[stage] = _Graph(hidden, result, sums)

    def head(self, stage: int, index: int) -> None:
        batch, trains = self._batches[index], self._seed is not None
        with self.streams.run(self._phases(Action.HEAD, stage, None, batch.pane)[0], "head"):
            if self.router and index == 0:
                self.router.share(self.ranks)
            self._reseed(stage, index)
            head = Head(
                staged=self.staged,
                weights=self._bind(stage, trains=trains),
                kernels=self.kernels,
                slice_tokens=self.loss_slice_tokens,
                hidden=self._hidden(Role.HIDDEN_GRADIENT, stage, batch).flatten(0, 1),
                places=batch.places,
                targets=batch.targets,
                rows=batch.rows,
                given=batch.given,
            )
            loss, *figures = self.objective.sums(head, 1 / self._divisor if trains else None)
            self.buffers.loss += loss
            self._figures += [torch.stack(figures)] if figures else []

    @torch.enable_grad()
    def backward(self, stage: int, index: int, part: int = 0) -> None:
        batch, label = self._batches[index], f"{self.labels[stage]} backward"
        gradient, graph = self._hidden(Role.HIDDEN_GRADIENT, stage, batch), batch.held.pop(stage, None)
        copying, computing = self._phases(Action.BACKWARD, stage, None, batch.pane)
        if stage and not graph and part == 0:
            with self.streams.run(copying, label):
                hidden = self._hidden(Role.RESTORED_INPUT, stage, batch).clone()
        with self.streams.run(computing, label):
            weights, router = self._bind(stage, trains=True, recomputes=True), self.router
            self._reseed(stage, index)
            if stage == 0:
                output, _ = self.staged.embed(weights, batch.input_ids, batch.documents)
                if output.requires_grad:
                    output.backward(gradient)
            elif self.sliced and batch.attention:
                batch.running = batch.running or self.sliced.backward(
                    *(stage - 1, weights, hidden, self._call(stage, index), gradient),
                    self.buffers.get(Role.ATTENTION, stage)[batch.attention],
                    seed=partial(self._reseed, stage, index),
                    terms=lambda tokens: router.terms(batch.real[:, tokens].flatten()) if router else [],
                )
                batch.run_slice(part)
            elif graph:
                _propagate(graph.hidden, graph.output, router.weigh(graph.router_sums) if router else [], gradient)
            else:
                output = self._layer(stage, index, weights, hidden)
                _propagate(hidden, output, router.terms(batch.real.flatten()) if router else [], gradient)

    def _bind(self, stage: int, *, trains: bool, recomputes: bool = False) -> Weights:
        return self.weights.bind(stage, self.kernels.widen, trains=trains, recomputes=recomputes)

    def _layer(self, stage: int, index: int, weights: Weights, hidden: torch.Tensor) -> torch.Tensor:
        hidden.requires_grad_(torch.is_grad_enabled())
        return self.staged.layer(stage - 1, weights, hidden, self._call(stage, index), self.kernels.run_layer)

    def _call(self, stage: int, index: int) -> LayerCall:
        if (batch := self._batches[index]).keeps_calls:
            return batch.calls[stage - 1]
        call = self.staged.calls(batch.input_ids, batch.documents)[stage - 1]
        self._reseed(stage, index)  # since the embedding's dropout has drawn from the generator
        return call

    def _hidden(self, role: Role, stage: int, batch: _OnDevice) -> torch.Tensor:
        """Return the micro-batch's part of a buffer of hidden states."""
        tokens = self.buffers.get(role, stage)[batch.offset :].view(self.buffers.dtype)
        return tokens[: batch.real.numel() * self.staged.width].view(*batch.input_ids.shape, self.staged.width)

    def _reseed(self, stage: int, index: int, *part: int) -> None:
        """Seed dropout alike for forward and recompute."""
        key = repr((self._seed, stage, self._done + index, *part)).encode()
        self._generator.manual_seed(xxhash.xxh3_64_intdigest(key, seed=self.ranks.rank))


def _propagate(hidden: torch.Tensor, output: torch.Tensor, losses: list[torch.Tensor], gradient: torch.Tensor) -> None:
    """Turn the `gradient` of the output into that of `hidden`."""
    torch.autograd.backward([output, *losses], [gradient, *map(torch.ones_like, losses)])
    assert hidden.grad is not None
    gradient.copy_(hidden.grad)
