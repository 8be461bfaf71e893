"""The order of everything in a step, known before it runs.

A schedule is a list of operations, each with the chunks it touches. The engine carries out the operations, and the
cache, which sees only the chunks, prefetches and evicts along the same list.

Stage 0 is the embedding, stages 1 to n the layers, and stage n + 1 the head. Stage s computes out of weight buffer
s % 2 while the other buffer is emptied of its gradient and filled for the next stage. Those transfers are dealt out
between the micro-batches, so that neither a late chunk nor a long queue of kernels keeps the other from being issued.
"""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass
from enum import Enum, auto
from itertools import accumulate
from typing import Any, NamedTuple

from megatrain_tiered.chunks import (
    ACTIVATION,
    ALIGNMENT,
    EXP_AVG,
    EXP_AVG_SQ,
    GRADIENT,
    REMAINDER,
    WEIGHT,
    Access,
    Chunk,
    Mode,
    Span,
    overlaps,
)
from megatrain_tiered.quantities import round_up

SMALLEST_CACHE_SLOTS = 8
"""The most chunks in one operation: an update's weight and remainder, and two each of three fp32 arrays."""


class Action(Enum):
    LOAD = auto()  # bring a range of a unit's weights into the stage's buffer
    UPDATE = auto()  # apply the pending update to a range, and load the result unless there is no stage
    FORWARD = auto()
    HEAD = auto()  # the loss, and its gradient if the step trains
    BACKWARD = auto()  # recompute, then accumulate the gradient
    FINISH = auto()  # add the unit's gradient to the norm, and put it where the weights were
    OFFLOAD = auto()  # hand a range of that gradient to the cache
    SAVE = auto()  # hand a byte range of the stage's input to the cache, or keep it on the device
    RESTORE = auto()  # and bring it back


class Operation(NamedTuple):
    action: Action
    stage: int | None
    unit: int = 0
    span: Span = (0, 0)
    micro_batch: int = 0
    accesses: tuple[Access, ...] = ()


@dataclass(frozen=True)
class UnitShape:
    name: str
    elements: int
    trained: tuple[Span, ...]
    exact: tuple[Span, ...] = ()  # used in fp32 even when the compute dtype is bf16


def accesses_of(operations: Iterable[Operation]) -> list[Access]:
    return [access for operation in operations for access in operation.accesses]


class Scheduler:
    """Makes the schedules of one run. `item_bytes` is the size of the compute dtype.

    The inputs of the first `kept` saved stages, which wait longest, stay on the device and touch no chunk.
    """

    def __init__(
        self, units: Sequence[UnitShape], *, chunk_bytes: int, item_bytes: int, tied: bool, kept: int = 0
    ) -> None:
        self.units = tuple(units)
        self.chunk_bytes, self.item_bytes, self.tied = chunk_bytes, item_bytes, tied
        self.head = len(units) - 1
        self.lowest_trained = next(index for index, unit in enumerate(units) if unit.trained)
        self.saved = range(max(1, self.lowest_trained), self.head - 1)  # the last layer's input stays where it is
        self.kept = self.saved[:kept]
        self._transfers: dict[tuple[Action, int], list[Operation]] = {}

    def to_json(self) -> dict[str, Any]:
        settings = {"chunk_bytes": self.chunk_bytes, "item_bytes": self.item_bytes, "tied": self.tied}
        return settings | {"kept": len(self.kept), "units": [astuple(unit) for unit in self.units]}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Scheduler":
        settings = {key: value for key, value in document.items() if key != "units"}
        return cls([UnitShape(*unit) for unit in document["units"]], **settings)

    def units_of(self, stage: int) -> tuple[int, ...]:
        """The units in the stage's buffer, in order. A tied head borrows the embedding."""
        return (0, stage) if self.tied and stage == self.head else (stage,)

    def step(self, activation_bytes: Sequence[int], *, update: bool) -> list[Operation]:
        """Forward, head and backward, over micro-batches whose hidden states have these sizes."""
        ends = list(accumulate(activation_bytes))
        saves = {stage: self._activations(Action.SAVE, stage, ends[-1]) for stage in self.saved}
        operations = self._forward(len(ends), update, saves)
        offload = self._finish(self.head, operations)
        for stage in range(self.head - 1, self.lowest_trained - 1, -1):
            transfers = offload + (self._load(stage - 1, update=False) if stage > self.lowest_trained else [])
            restores = self._activations(Action.RESTORE, stage - 1, ends[-1]) if stage - 1 in saves else []
            restored = 0
            for micro_batch, share in enumerate(_deal(transfers, len(ends))):
                # The next input overwrites this one, so a chunk comes back only once its micro-batches have begun.
                free = len(restores) if micro_batch == len(ends) - 1 else ends[micro_batch] // self.chunk_bytes
                operations += [Operation(Action.BACKWARD, stage, micro_batch=micro_batch)]
                operations += restores[restored:free] + share
                restored = free
            offload = self._finish(stage, operations)
        return operations + offload

    def evaluation(self, micro_batches: int, *, update: bool) -> list[Operation]:
        return self._forward(micro_batches, update, {})

    def update(self) -> list[Operation]:
        """The pending update alone, in the order in which a forward pass applies it."""
        return [
            operation._replace(stage=None)
            for stage in range(len(self.units))
            for operation in self._load(stage, update=True)
            if operation.action is Action.UPDATE
        ]

    def _forward(self, micro_batches: int, update: bool, saves: dict[int, list[Operation]]) -> list[Operation]:
        operations = list(self._load(0, update))
        for stage in range(self.head):
            transfers = saves.get(stage, []) + self._load(stage + 1, update)
            for micro_batch, share in enumerate(_deal(transfers, micro_batches)):
                operations += [Operation(Action.FORWARD, stage, micro_batch=micro_batch), *share]
        return operations + [Operation(Action.HEAD, self.head, micro_batch=index) for index in range(micro_batches)]

    def _load(self, stage: int, update: bool) -> list[Operation]:
        key = (Action.UPDATE if update else Action.LOAD, stage)
        if key not in self._transfers:
            self._transfers[key] = [
                self._load_span(stage, unit, span, update and unit == stage)
                for unit in self.units_of(stage)
                for span in _cut(self.units[unit].elements, self.chunk_bytes // 2)
            ]
        return self._transfers[key]

    def _load_span(self, stage: int, index: int, span: Span, update: bool) -> Operation:
        unit = self.units[index]
        update = update and bool(overlaps(unit.trained, *span))
        mode = Mode.UPDATE if update else Mode.READ
        accesses = self._accesses(unit, WEIGHT, 2, span, mode)
        if update or self.item_bytes == 4 or overlaps(unit.exact, *span):
            accesses += self._accesses(unit, REMAINDER, 2, span, mode)
        if update:
            accesses += self._accesses(unit, EXP_AVG, 4, span, mode)
            accesses += self._accesses(unit, EXP_AVG_SQ, 4, span, mode)
            accesses += self._accesses(unit, GRADIENT, self.item_bytes, span, Mode.CONSUME)
        return Operation(Action.UPDATE if update else Action.LOAD, stage, index, span, accesses=accesses)

    def _finish(self, stage: int, operations: list[Operation]) -> list[Operation]:
        """Close the stage's gradient in `operations`, and return the transfers that take it away."""
        unit = self.units[stage]
        if unit.trained:
            operations.append(Operation(Action.FINISH, stage, stage))
        if (Action.OFFLOAD, stage) not in self._transfers:
            self._transfers[Action.OFFLOAD, stage] = [
                Operation(Action.OFFLOAD, stage, stage, span, accesses=accesses)
                for span in _cut(unit.elements, self.chunk_bytes // self.item_bytes)
                if (accesses := self._accesses(unit, GRADIENT, self.item_bytes, span, Mode.CREATE))
            ]
        return self._transfers[Action.OFFLOAD, stage]

    def _accesses(self, unit: UnitShape, plane: str, item_bytes: int, span: Span, mode: Mode) -> tuple[Access, ...]:
        """The plane's chunks over `span`. Moments and gradients have none where everything is frozen."""
        elements = self.chunk_bytes // item_bytes
        return tuple(
            Access(Chunk(unit.name, plane, start // elements), mode, (stop - start) * item_bytes)
            for start, stop in _cut(span[1], elements, span[0])
            if mode is Mode.READ or overlaps(unit.trained, start, stop)
        )

    def _activations(self, action: Action, stage: int, nbytes: int) -> list[Operation]:
        """All micro-batches share one range of chunks, so that their number does not change the traffic."""
        mode, kept = Mode.CREATE if action is Action.SAVE else Mode.CONSUME, stage in self.kept
        return [
            Operation(action, stage, span=(start, stop), accesses=() if kept else (Access(chunk, mode, stop - start),))
            for start, stop in _cut(round_up(nbytes, ALIGNMENT), self.chunk_bytes)
            for chunk in [Chunk(self.units[stage].name, ACTIVATION, start // self.chunk_bytes)]
        ]


def _cut(stop: int, size: int, start: int = 0) -> list[Span]:
    return [(low, min(low + size, stop)) for low in range(start, stop, size)]


def _deal(operations: list[Operation], shares: int) -> list[list[Operation]]:
    count = len(operations)
    return [operations[count * share // shares : count * (share + 1) // shares] for share in range(shares)]
