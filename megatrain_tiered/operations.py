"""The operations of a schedule, and which of them load, update or spill one unit. schedule.py puts them in order."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, groupby
from typing import NamedTuple

from megatrain_tiered.actions import Action, BufferMap
from megatrain_tiered.chunks import Access, Chunk, Course, Mode, Span, cut, overlaps
from megatrain_tiered.common.quantities import round_up
from megatrain_tiered.distributed.tile_owners import Round, deal_tiles
from megatrain_tiered.planes import (
    ACTIVATION,
    ALIGNMENT,
    DEFAULT_PLANES,
    GRADIENT,
    MASTER_PLANES,
    WEIGHT,
    chunk_parameters,
    master_planes,
    smallest_cache_slots,
    span_bytes,
    tile_elements,
)

PANES = 2
"""A window of hidden states has room for so many micro-batches: one that computes, and one that comes or goes."""


class Operation(NamedTuple):
    action: Action
    stage: int | None
    unit: int = 0
    span: Span = (0, 0)
    micro_batch: int = 0
    accesses: tuple[Access, ...] = ()  # to chunks in the cache
    tier_accesses: tuple[Access, ...] = ()  # to chunks in the tier
    part: int = 0  # counts the slices of a micro-batch, in the order in which they run


@dataclass(frozen=True)
class UnitShape:
    name: str
    elements: int
    trained: tuple[Span, ...]
    exact: tuple[Span, ...] = ()  # used in fp32 even when the compute dtype is bf16
    matrices: tuple[Span, ...] = ()  # that the optimizer needs whole. They have no values in the last plane
    widened: int = 0  # elements that its quantised tensors have once they are decoded
    beside: int | None = None  # the stage of an adapter. Adapters come after all the model's own units


def tier_move(action: Action, access: Access, in_tier: Mode) -> Operation:
    """Return the operation that copies a chunk between the cache, where it has this access, and the tier."""
    return Operation(action, None, accesses=(access,), tier_accesses=(access._replace(mode=in_tier),))


def accesses_of(operations: Iterable[Operation]) -> list[Access]:
    return [access for operation in operations for access in operation.accesses]


def exposed_units(operations: Iterable[Operation]) -> set[str]:
    """Name the units that the first two stages move, since no layer's compute hides their transfers."""
    return {access.chunk.unit for each in operations if each.stage in (0, 1) for access in each.accesses}


def course_of(operations: Sequence[Operation], forecast: Sequence[Operation]) -> Course:
    turns, place = [], 0
    for operation in chain(operations, forecast):
        if operation.accesses:
            place += len(operation.accesses)
        elif operation.action is Action.BEGIN_PASS or (operation.action is Action.HEAD and not operation.micro_batch):
            turns.append(place)
    return Course(accesses_of(operations), accesses_of(forecast), turns, exposed_units(forecast))


@dataclass(frozen=True)
class UnitOperations:
    """Makes one rank's operations on the units of one run."""

    units: Sequence[UnitShape]
    chunk_bytes: int
    item_bytes: int  # of the compute dtype
    tied: bool
    rank: int = 0
    ranks: int = 1
    planes: Sequence[str] = DEFAULT_PLANES
    in_backward: bool = False  # whether a unit is updated as soon as its gradient is complete
    whole_matrices: bool = False  # whether the optimizer works on a unit's directions, between two passes over it
    held_layers: int = 0  # how many of the last layers keep their graph, and are not recomputed
    attention_bytes: int = 0  # the most attention output that a layer keeps for backward in a pass
    pane_bytes: int = 0  # for one micro-batch, if the hidden buffers are a window and do not hold a whole step
    pass_bytes: int = 0  # the most hidden state in one pass, a whole number of chunks. 0 if a step is always one pass
    joined: int = 1  # the most tiles, or chunks of a spill, in one operation. The cache must have room for them
    tier_chunks: frozenset[Chunk] = field(default=frozenset(), repr=False)
    lodgers: frozenset[Chunk] = field(default=frozenset(), repr=False)  # those of them in an activation's place
    _made: dict[tuple[Action, int], list[Operation]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @cached_property
    def adapters(self) -> dict[int, int]:
        """The unit of each stage's adapter."""
        return {unit.beside: index for index, unit in enumerate(self.units) if unit.beside is not None}

    @cached_property
    def head(self) -> int:
        return len(self.units) - len(self.adapters) - 1

    def stage_of(self, unit: int) -> int:
        return unit if (beside := self.units[unit].beside) is None else beside

    def trained_unit(self, stage: int) -> int:
        """Return the one unit of the stage that may train."""
        return self.adapters.get(stage, stage)

    @property
    def staged_planes(self) -> tuple[str, ...]:
        """The planes that pass through a staging buffer. A model beside adapters keeps its remainders of 16 bits."""
        return tuple(dict.fromkeys((*self.planes, *(MASTER_PLANES if self.adapters else ()))))

    @cached_property
    def tile_elements(self) -> int:
        return tile_elements(self.planes, self.chunk_bytes)

    @property
    def smallest_cache_slots(self) -> int:
        return smallest_cache_slots(self.planes, self.chunk_bytes)

    @cached_property
    def buffer_map(self) -> BufferMap:
        # The ranks sum one accumulator as the other fills.
        return BufferMap(self.head, self.tied and not self.adapters, min(2, self.ranks))

    def pane(self, micro_batch: int) -> int:
        return micro_batch % PANES if self.pane_bytes else 0

    @cached_property
    def rounds(self) -> list[dict[Span, Round]]:
        """Each unit's all-gather rounds, keyed by their range of elements."""
        dealt = deal_tiles([unit.elements for unit in self.units], self.tile_elements, self.ranks)
        return [{each.span: each for each in rounds} for rounds in dealt]

    def units_of(self, stage: int) -> tuple[int, ...]:
        """Return the units in the stage's buffer, in order. A tied head borrows the embedding."""
        own = (0, stage) if self.tied and stage == self.head else (stage,)
        return (*own, self.adapters[stage]) if stage in self.adapters else own

    def owned_tiles(self, unit: int) -> list[Span]:
        return [tile for each in self.rounds[unit].values() for tile in each.owned_by(self.rank)]

    def owned_chunks(self, plane: str) -> Iterator[Chunk]:
        """Yield this rank's chunks of a plane, frozen or not."""
        for index, unit in enumerate(self.units):
            for tile in self.owned_tiles(index):
                yield from (access.chunk for access in self._accesses(unit, [plane], tile, Mode.READ))

    def _load(self, stage: int, update: bool) -> list[Operation]:
        key = (Action.UPDATE if update else Action.LOAD, stage)
        if key not in self._made:
            self._made[key] = operations = []
            for unit in self.units_of(stage):
                updates = update and unit == self.trained_unit(stage)
                operations += self._directions(stage, gradient_in_cache=True) if updates else []
                for each in self.rounds[unit].values():
                    operations += self._load_tiles(stage, unit, each.owned_by(self.rank), updates)
                    operations.append(Operation(Action.GATHER, stage, unit, each.span))
        return self._made[key]

    def _reload(self, stage: int) -> list[Operation]:
        """Load the stage in backward. Its lodgers first move back into the places that activations have left."""
        if (key := (Action.FILL, stage)) not in self._made:
            self._made[key] = operations = []
            for load in self._load(stage, update=False):
                ousted = (each for each in load.tier_accesses if each.chunk in self.lodgers)
                operations += [*(tier_move(Action.FILL, each, Mode.CREATE) for each in ousted), load]
        return self._made[key]

    def _load_tiles(self, stage: int, index: int, tiles: list[Span], update: bool) -> list[Operation]:
        unit = self.units[index]

        def needs(tile: Span) -> tuple[bool, bool]:
            updates = update and bool(overlaps(unit.trained, *tile))
            return updates, updates or self.item_bytes == 4 or bool(overlaps(unit.exact, *tile))

        return [
            self._load_span(stage, index, span, *kind)
            for kind, alike in groupby(tiles, key=needs)
            for span in self._join(list(alike))
        ]

    def _load_span(self, stage: int, index: int, span: Span, update: bool, exact: bool) -> Operation:
        unit = self.units[index]
        masters = MASTER_PLANES if self.adapters and unit.beside is None else master_planes(self.planes)
        if not update:
            accesses = self._accesses(unit, masters if exact else [WEIGHT], span, Mode.READ)
        else:  # the stage needs all of the span's masters, even a chunk in which everything is frozen
            accesses = self._accesses(replace(unit, trained=(span,)), masters, span, Mode.UPDATE)
        if update and not self.whole_matrices:
            accesses += self._accesses(unit, self.planes[2:], span, Mode.UPDATE)
            accesses += self._accesses(unit, [GRADIENT], span, Mode.CONSUME)
        return self._transfer(Action.UPDATE if update else Action.LOAD, stage, index, span, accesses)

    def _directions(self, stage: int, *, gradient_in_cache: bool) -> list[Operation]:
        """Schedule the first two passes of an optimizer that needs whole matrices."""
        if not (self.whole_matrices and (unit := self.units[index := self.trained_unit(stage)]).trained):
            return []
        *everywhere, last = self.planes[2:]
        others = replace(unit, trained=tuple(span for span in unit.trained if span not in unit.matrices))
        operations = []
        for span in self._trained_spans(index):
            accesses = self._accesses(unit, everywhere, span, Mode.UPDATE) + self._accesses(
                others, [last], span, Mode.UPDATE
            )
            accesses += self._accesses(unit, [GRADIENT], span, Mode.CONSUME) if gradient_in_cache else ()
            operations.append(self._transfer(Action.DIRECT, stage, index, span, accesses))
        return [*operations, Operation(Action.ORTHOGONALISE, stage, index)]

    def _sum(self, action: Action, stage: int) -> list[Operation]:
        """Save or restore the fp32 sum of the stage's gradient, between two passes."""
        unit, mode = self.units[self.trained_unit(stage)], Mode.CREATE if action is Action.SAVE_SUM else Mode.CONSUME
        return self._spill(action, f"{unit.name} sum", mode, stage, 4 * unit.elements) if unit.trained else []

    def _offloading(self, stage: int) -> list[Operation]:
        index = self.trained_unit(stage)
        return [
            self._transfer(Action.OFFLOAD, stage, index, span, accesses)
            for each in self.rounds[index].values()
            for start, stop in self._join(each.owned_by(self.rank))
            for span in cut(stop, self.joined * self.chunk_bytes // self.item_bytes, start)
            if (accesses := self._accesses(self.units[index], [GRADIENT], span, Mode.CREATE))
        ]

    def _applying(self, stage: int) -> list[Operation]:
        unit, others = (
            self.units[index := self.trained_unit(stage)],
            self.planes[1:2] if self.whole_matrices else self.planes[1:],
        )
        # The stage's buffer still has the bf16 weights, so they are written back without being read again.
        weight_mode = Mode.CREATE if self.item_bytes == 2 else Mode.UPDATE
        operations = [Operation(Action.CLIP, stage, index), *self._directions(stage, gradient_in_cache=False)]
        for span in self._trained_spans(index):
            accesses = self._accesses(unit, [WEIGHT], span, weight_mode) + self._accesses(
                unit, others, span, Mode.UPDATE
            )
            operations.append(self._transfer(Action.APPLY, stage, index, span, accesses))
        return operations

    def _trained_spans(self, index: int) -> list[Span]:
        """Return the spans of the operations on those of this rank's tiles of a unit that are not wholly frozen."""
        return [
            span
            for each in self.rounds[index].values()
            for trains, tiles in groupby(
                each.owned_by(self.rank), lambda tile: bool(overlaps(self.units[index].trained, *tile))
            )
            for span in (self._join(list(tiles)) if trains else [])
        ]

    def _join(self, tiles: list[Span]) -> list[Span]:
        """Group tiles that follow each other into the spans of operations."""
        return cut(tiles[-1][1], self.joined * self.tile_elements, tiles[0][0]) if tiles else []

    def _accesses(self, unit: UnitShape, planes: Iterable[str], span: Span, mode: Mode) -> tuple[Access, ...]:
        """List the planes' chunks over `span`. A chunk in which everything is frozen is only ever read."""
        accesses = []
        for plane in planes:
            like = WEIGHT if plane == GRADIENT and self.item_bytes == 2 else plane  # a gradient has the compute dtype
            elements = chunk_parameters(like, self.chunk_bytes)
            accesses += [
                Access(Chunk(unit.name, plane, start // elements), mode, self._bytes(span_bytes(like, stop - start)))
                for start, stop in cut(span[1], elements, span[0])
                if mode is Mode.READ or overlaps(unit.trained, start, stop)
            ]
        return tuple(accesses)

    def _spill_step(self, action: Action, stage: int, nbytes: int) -> list[Operation]:
        """Save or restore a buffer. All micro-batches share its chunks, so their number does not change the traffic."""
        mode = Mode.CREATE if action in (Action.SAVE, Action.SAVE_ATTENTION) else Mode.CONSUME
        name = self.units[stage].name + ("" if action in (Action.SAVE, Action.RESTORE) else " attention")
        return self._spill(action, name, mode, stage, nbytes)

    def _spill(
        self, action: Action, name: str, mode: Mode, stage: int, nbytes: int, batch: int = 0, first: int = 0
    ) -> list[Operation]:
        """Copy bytes between a buffer, or a micro-batch's pane of it, and the chunks from the number `first` on."""
        offset = self.pane(batch) * self.pane_bytes

        def move(start: int, stop: int) -> Operation:
            accesses = tuple(
                Access(Chunk(name, ACTIVATION, first + low // self.chunk_bytes), mode, self._bytes(high - low))
                for low, high in cut(stop, self.chunk_bytes, start)
            )
            return self._transfer(action, stage, 0, (offset + start, offset + stop), accesses, batch)

        size, end = self.joined * self.chunk_bytes, round_up(nbytes, ALIGNMENT)
        # The whole ones serve later steps too, except in a window, where their chunks follow each step's sizes.
        whole, made = end // size, [] if self.pane_bytes else self._made.setdefault((action, stage), [])
        made += [move(number * size, (number + 1) * size) for number in range(len(made), whole)]
        return made[:whole] + ([move(whole * size, end)] if end % size else [])

    def _bytes(self, nbytes: int) -> int:
        """Return `nbytes`, as one shared object if it is a whole chunk. A schedule can have a million accesses."""
        return self.chunk_bytes if nbytes == self.chunk_bytes else nbytes

    def _transfer(
        self, action: Action, stage: int, unit: int, span: Span, accesses: tuple[Access, ...], batch: int = 0
    ) -> Operation:
        in_tier = tuple(access for access in accesses if access.chunk in self.tier_chunks)
        cached = tuple(access for access in accesses if access.chunk not in self.tier_chunks) if in_tier else accesses
        return Operation(action, stage, unit, span, batch, cached, in_tier)
