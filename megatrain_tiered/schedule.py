"""The order of everything in a step, known before it runs.

A schedule is a list of operations, each with the chunks it touches. The engine carries out the operations, and the
cache, which sees only the chunks, prefetches and evicts along the same list.

Stage 0 is the embedding, stages 1 to n the layers, and stage n + 1 the head. Stage s computes out of weight buffer
s % 2 while the other buffer is emptied of its gradient and filled for the next stage. Those transfers are dealt out
between the micro-batches and their slices, so that neither a late chunk nor a long queue of kernels keeps the other
from being issued.

Under LoRA a stage has a second unit, its adapter, and a step may be several passes over its micro-batches.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

from megatrain_tiered.actions import VISITS, Action
from megatrain_tiered.chunks import Chunk, Mode, cut
from megatrain_tiered.common.quantities import ceil_div, round_up
from megatrain_tiered.operations import Operation, UnitOperations, UnitShape

_JSON_KEYS = {
    key: key
    for key in (
        "chunk_bytes",
        "item_bytes",
        "tied",
        "rank",
        "ranks",
        "planes",
        "in_backward",
        "whole_matrices",
        "pane_bytes",
        "pass_bytes",
    )
}
_JSON_KEYS |= {"held": "held_layers", "memo_bytes": "attention_bytes"}
_JSON_CHUNKS = {"kept": "tier_chunks", "lodgers": "lodgers"}
_PRODUCTS_IN_BLOCKS = 2  # at usual sizes, a slice's other work takes as long as attending to so many slices


_Spill = tuple[Action, str, Mode]  # with the name of its chunks


class Pass(NamedTuple):
    """A forward and a backward over the next micro-batches of a step."""

    micro_batches: int
    attention_bytes: int  # that a layer keeps for backward


@dataclass(frozen=True)
class Scheduler(UnitOperations):
    """Makes the schedules of one rank in one run."""

    def to_json(self) -> dict[str, Any]:
        """Describe the scheduler for `status.json`. `joined` is left out, since readers simulate other cache sizes."""
        document = {key: getattr(self, name) for key, name in _JSON_KEYS.items()}
        chunks = {key: sorted(getattr(self, name)) for key, name in _JSON_CHUNKS.items()}
        return document | {"units": [astuple(unit) for unit in self.units]} | chunks

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Scheduler":
        settings = {name: document[key] for key, name in _JSON_KEYS.items() if key in document}
        for key, name in _JSON_CHUNKS.items():
            settings[name] = frozenset(Chunk(*chunk) for chunk in document.get(key) or [])
        return cls([UnitShape(*unit) for unit in document["units"]], **settings)

    @cached_property
    def lowest_trained(self) -> int:
        return min((self.stage_of(index) for index, unit in enumerate(self.units) if unit.trained), default=self.head)

    @cached_property
    def trains(self) -> bool:
        """Whether anything trains. If not, a step is a forward alone."""
        return any(unit.trained for unit in self.units)

    @property
    def backward_layers(self) -> range:
        return range(max(1, self.lowest_trained), self.head)

    def step(
        self,
        activation_bytes: Sequence[int],
        *,
        update: bool,
        attention_bytes: int | None = None,
        slices: Sequence[int] = (),
        passes: Sequence[Pass] = (),
    ) -> list[Operation]:
        """Schedule a training step over micro-batches whose hidden states have these sizes, each in so many slices.

        Without `passes`, it has as few as `pass_bytes` allows. They share out `attention_bytes`, if it is given.
        """
        if most := self.pane_bytes or self.pass_bytes:  # a caller that knows only the step's size gets full ones
            activation_bytes = [high - low for size in activation_bytes for low, high in cut(size, most)]
        slices = slices or [1] * len(activation_bytes)
        if not self.trains:
            return self.evaluation(activation_bytes, slices, update=False)
        counts = [each.micro_batches for each in passes] or self.pass_lengths(activation_bytes)
        operations: list[Operation] = []
        for number, (start, stop) in enumerate(pairwise([0, *accumulate(counts)])):
            sizes = activation_bytes[start:stop]
            saved = passes[number].attention_bytes if passes else self.attention_bytes
            saved = saved if attention_bytes is None else attention_bytes * sum(sizes) // max(1, sum(activation_bytes))
            operations += [Operation(Action.BEGIN_PASS, None, micro_batch=start)] * (len(counts) > 1)
            first, last = number == 0, number == len(counts) - 1
            operations += self._pass(sizes, slices[start:stop], saved, update=update and first, first=first, last=last)
        return operations

    def pass_lengths(self, activation_bytes: Sequence[int]) -> list[int]:
        """Return the number of micro-batches in each pass. There are as few as can be, and of like sizes."""
        sizes = [round_up(size, self.chunk_bytes) if self.pane_bytes else size for size in activation_bytes]
        if not self.pass_bytes or sum(sizes) <= self.pass_bytes:
            return [len(sizes)]
        fewest, limits = len(_filled(sizes, self.pass_bytes)), range(self.pass_bytes + 1)
        return _filled(sizes, bisect_left(limits, True, key=lambda limit: len(_filled(sizes, limit)) <= fewest))

    def _pass(
        self,
        activation_bytes: Sequence[int],
        slices: Sequence[int],
        attention_bytes: int,
        *,
        update: bool,
        first: bool,
        last: bool,
    ) -> list[Operation]:
        ends = list(accumulate(activation_bytes))
        # The last layer's input, and the attention of the last two, are still in place when backward begins.
        with_input, with_attention = self.backward_layers[: -max(1, self.held_layers)], self.backward_layers[:-2]
        with_input = range(0) if self.pane_bytes else with_input

        # Forward. A layer's input is saved while the layer reads it, and its attention while the next layer runs.
        saves = {stage: self._spill_step(Action.SAVE, stage, ends[-1]) for stage in with_input}
        for stage in with_attention:
            saves[stage + 1] = self._spill_step(Action.SAVE_ATTENTION, stage, attention_bytes) + saves.get(
                stage + 1, []
            )
        operations = self._forward(slices, update and not self.in_backward, saves, self.held_layers)
        if not first:  # before the head's first micro-batch
            operations[-len(ends) : -len(ends)] = self._sum(Action.RESTORE_SUM, self.head)

        # Backward. The idle weight buffer is done with the last stage before it takes the next stage's weights.
        offload = self._finish(self.head, operations, last=last)
        for stage in range(self.head - 1, self.lowest_trained - 1, -1):
            transfers = offload + (self._reload(stage - 1) if stage > self.lowest_trained else [])
            if stage - 1 in with_attention:
                transfers += self._spill_step(Action.RESTORE_ATTENTION, stage - 1, attention_bytes)
            restores = self._spill_step(Action.RESTORE, stage - 1, ends[-1]) if stage - 1 in with_input else []
            restored = 0
            operations += [] if first else self._sum(Action.RESTORE_SUM, stage)
            for micro_batch, share in enumerate(_deal(transfers, len(ends))):
                # The next input overwrites this one, so a chunk comes back only once its micro-batches have begun.
                begun = bisect_right(restores, ends[micro_batch], key=lambda restore: restore.span[1])
                free = len(restores) if micro_batch == len(ends) - 1 else begun
                operations += _visit(Action.BACKWARD, stage, micro_batch, slices, restores[restored:free], share)
                restored = free
            offload = self._finish(stage, operations, last=last)
        return self._paged(operations + offload, activation_bytes, trains=True)

    def evaluation(self, activation_bytes: Sequence[int], slices: Sequence[int], *, update: bool) -> list[Operation]:
        return self._paged(self._forward(slices, update, {}, held=0), activation_bytes, trains=False)

    def update(self) -> list[Operation]:
        """Schedule the pending update alone, in the order in which a forward pass applies it."""
        return [
            operation._replace(stage=None)
            for stage in range(self.head + 1)
            for operation in self._load(stage, update=True)
            if operation.action not in (Action.LOAD, Action.GATHER)
        ]

    def _forward(
        self, slices: Sequence[int], update: bool, saves: dict[int, list[Operation]], held: int
    ) -> list[Operation]:
        operations, count = list(self._load(0, update)), len(slices)
        for stage in range(self.head):
            action = Action.HOLD if stage >= self.head - held else Action.FORWARD
            # Dealt apart, since the disk and PCIe would be idle for as long as saves to the GPU's tier go first.
            shares = zip(_deal(saves.get(stage, []), count), _deal(self._load(stage + 1, update), count), strict=True)
            for micro_batch, (saving, loading) in enumerate(shares):
                operations += _visit(action, stage, micro_batch, slices, saving, loading)
        return operations + [Operation(Action.HEAD, self.head, micro_batch=index) for index in range(count)]

    def _paged(self, operations: list[Operation], sizes: Sequence[int], *, trains: bool) -> list[Operation]:
        """Surround each visit with the copies of its hidden states, if the hidden buffers are a window."""
        if not self.pane_bytes:
            return operations
        paged: list[Operation] = []
        firsts = [0, *accumulate(ceil_div(size, self.chunk_bytes) for size in sizes)]  # no chunk has two micro-batches
        following_parts = islice([*(each.part for each in operations if each.action in VISITS), 0], 1, None)
        for operation in operations:
            action, stage, _, _, batch, *_, part = operation
            if action not in VISITS:
                paged.append(operation)
                continue
            assert stage is not None
            coming, going = self._paging(action, stage, trains=trains)
            # The next micro-batch arrives in the other pane while this one computes. A stage's first must not come
            # sooner than this, since the stage before it may still be using that pane.
            for number in [0] * (batch == 0) + [batch + 1] * (batch + 1 < len(sizes)) if part == 0 else []:
                paged += [
                    each for kind in coming for each in self._spill(*kind, stage, sizes[number], number, firsts[number])
                ]
            paged.append(operation)
            if next(following_parts) == 0:  # it was the micro-batch's last slice
                paged += [
                    each for kind in going for each in self._spill(*kind, stage, sizes[batch], batch, firsts[batch])
                ]
        return paged

    def _paging(self, action: Action, stage: int, *, trains: bool) -> tuple[list[_Spill], list[_Spill]]:
        """Return what a visit needs from the cache, and what it leaves there."""
        name, gradient = f"{self.units[stage].name} input", "hidden gradient"
        handed_down = [(Action.PAGE_GRADIENT_OUT, gradient, Mode.CREATE)] * (trains and stage > self.lowest_trained)
        if action is Action.BACKWARD:
            restored = [(Action.RESTORE, name, Mode.CONSUME)] * (stage > 0)
            return [*restored, (Action.PAGE_GRADIENT_IN, gradient, Mode.CONSUME)], handed_down
        mode = Mode.READ if trains and stage in self.backward_layers else Mode.CONSUME
        coming = [(Action.PAGE_IN, name, mode)] * (stage > 0)
        if action is Action.HEAD:
            return coming, handed_down
        return coming, [(Action.PAGE_OUT, f"{self.units[stage + 1].name} input", Mode.CREATE)]

    def _finish(self, stage: int, operations: list[Operation], *, last: bool) -> list[Operation]:
        """Close the stage's gradient in `operations`, and return the operations that apply it or take it away."""
        if not self.units[index := self.trained_unit(stage)].trained:
            return []
        if not last:  # the next pass adds to the very same sum, so passes change no bit
            operations += [*self._sum(Action.SAVE_SUM, stage), Operation(Action.CLEAR_SUM, stage, index)]
            return []
        operations.append(Operation(Action.FINISH, stage, index))
        if (Action.FINISH, stage) not in self._made:
            self._made[Action.FINISH, stage] = self._applying(stage) if self.in_backward else self._offloading(stage)
        return self._made[Action.FINISH, stage]


def _filled(sizes: Sequence[int], limit: int) -> list[int]:
    """Group the sizes in order, each group up to the limit or a single one, and return the groups' lengths."""
    lengths, room = list[int](), -1
    for size in sizes:
        if size > room:
            lengths.append(0)
            room = limit
        lengths[-1] += 1
        room -= size
    return lengths


def _deal(operations: list[Operation], shares: int) -> list[list[Operation]]:
    count = len(operations)
    return [operations[count * share // shares : count * (share + 1) // shares] for share in range(shares)]


def _visit(
    action: Action, stage: int, micro_batch: int, slices: Sequence[int], *transfers: list[Operation]
) -> list[Operation]:
    """Schedule one micro-batch through a stage, each of its slices followed by a share of the transfers."""
    shares = slice_shares(slices[micro_batch] if stage else 1, backward=action is Action.BACKWARD)
    operations = []
    for part, (begun, ended) in enumerate(pairwise([0, *accumulate(shares)])):
        operations.append(Operation(action, stage, micro_batch=micro_batch, part=part))
        for each in transfers:
            operations += each[len(each) * begun // sum(shares) : len(each) * ended // sum(shares)]
    return operations


def slice_shares(slices: int, *, backward: bool) -> range:
    """Estimate the relative time of each part of a visit. A later slice attends to more, and backward starts there."""
    shares = range(_PRODUCTS_IN_BLOCKS, _PRODUCTS_IN_BLOCKS + slices)
    return shares[::-1] if backward else shares
