"""What an operation of a schedule can do, on which stream, and which device buffers it reads and writes.

The engine orders its streams by this table, and the planner's simulator times a step by it.
"""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import NamedTuple

from megatrain_tiered.common.counters import COMPUTE, DOWNLOAD, EXCHANGE, RESTORE, SAVE, UPDATE, UPLOAD


class Action(Enum):
    LOAD = auto()  # copy tiles of a unit's weights into the stage's buffer
    UPDATE = auto()  # apply the pending update to tiles, and load the result unless there is no stage
    APPLY = auto()  # apply this step's update to tiles whose gradient and weights are on the device, in backward
    CLIP = auto()  # wait for the norm of the unit's gradient, and so decide that update
    DIRECT = auto()  # turn the gradient of tiles into their direction, for an optimizer that needs whole matrices
    ORTHOGONALISE = auto()  # finish the unit's directions
    GATHER = auto()  # exchange a round of loaded tiles with the other ranks
    FORWARD = auto()
    HOLD = auto()  # a forward that keeps its graph, so that backward need not recompute it
    HEAD = auto()  # compute the loss, and its gradient if the step trains
    BACKWARD = auto()  # recompute the stage, and add to its gradient
    FINISH = auto()  # sum the unit's gradient over the ranks, add it to the norm, and round it to the compute dtype
    OFFLOAD = auto()  # copy a range of that gradient to the cache
    SAVE = auto()  # copy a byte range of the stage's input to the cache
    RESTORE = auto()  # and back
    SAVE_ATTENTION = auto()  # the same for the saved attention of a layer that runs in slices
    RESTORE_ATTENTION = auto()
    PAGE_IN = auto()  # if the hidden buffers are a window: copy a micro-batch's input to the stage, in forward
    PAGE_OUT = auto()  # and its output to the cache
    PAGE_GRADIENT_IN = auto()  # the same for the gradient of those, in backward
    PAGE_GRADIENT_OUT = auto()
    BEGIN_PASS = auto()  # in a step of several passes: go on with the micro-batches from this one
    SAVE_SUM = auto()  # copy a byte range of the stage's accumulator to the cache, until the next pass
    CLEAR_SUM = auto()  # and empty it for the next stage
    RESTORE_SUM = auto()
    FILL = auto()  # copy a chunk from the cache to its place in the tier
    DRAIN = auto()  # and back, for a checkpoint


class Role(Enum):
    """A device buffer, named by what it is to a stage."""

    WEIGHTS = auto()  # and after backward, their gradient on its way to the cache
    INPUT = auto()  # in forward
    OUTPUT = auto()
    RESTORED_INPUT = auto()  # in backward, where the last layer's input was left
    HIDDEN_GRADIENT = auto()  # the last layer's output, which the head and each layer's backward rewrite in place
    ATTENTION = auto()
    ACCUMULATOR = auto()
    TIED_ACCUMULATOR = auto()
    STAGING = auto()  # for the state of tiles on their way through the update
    STAGED_GRADIENT = auto()  # the rest of a staging buffer, which does not come back and so is free sooner


class Phase(NamedTuple):
    """The part of an action that runs on one stream."""

    stream: str
    reads: tuple[Role, ...] = ()
    writes: tuple[Role, ...] = ()


VISITS = (Action.FORWARD, Action.HOLD, Action.HEAD, Action.BACKWARD)
"""The actions that take a micro-batch, or a slice of one, through a stage."""
STAGED = (Action.UPDATE, Action.APPLY, Action.DIRECT)
"""The actions that take tiles through a staging buffer. A unit's gradient on the device needs no role, since only the
update's stream touches it."""

STAGINGS = 4
"""On a GPU: one each on its way up, being updated and on its way down, and one that keeps the link busy while the
update waits for a long matrix product to end."""

_STAGED = (Role.STAGING, Role.STAGED_GRADIENT)
_STAGE, _UNSTAGE = Phase(UPLOAD, writes=_STAGED), Phase(DOWNLOAD, reads=(Role.STAGING,))
_FORWARD = Phase(COMPUTE, (Role.WEIGHTS, Role.INPUT), (Role.OUTPUT, Role.ATTENTION))
PHASES: dict[Action, tuple[Phase, ...]] = {
    Action.LOAD: (Phase(UPLOAD, writes=(Role.WEIGHTS,)),),
    Action.UPDATE: (_STAGE, Phase(UPDATE, writes=(*_STAGED, Role.WEIGHTS)), _UNSTAGE),
    Action.APPLY: (_STAGE, Phase(UPDATE, (Role.WEIGHTS,), _STAGED), _UNSTAGE),
    Action.CLIP: (),
    Action.DIRECT: (_STAGE, Phase(UPDATE, writes=_STAGED), _UNSTAGE),
    Action.ORTHOGONALISE: (Phase(UPDATE),),
    Action.GATHER: (Phase(EXCHANGE, writes=(Role.WEIGHTS,)),),
    Action.FORWARD: (_FORWARD,),
    Action.HOLD: (_FORWARD,),
    Action.HEAD: (Phase(COMPUTE, (Role.WEIGHTS,), (Role.HIDDEN_GRADIENT, Role.ACCUMULATOR, Role.TIED_ACCUMULATOR)),),
    Action.BACKWARD: (
        Phase(COMPUTE, reads=(Role.RESTORED_INPUT,)),  # copies the input, so that the next one can arrive
        Phase(COMPUTE, (Role.WEIGHTS, Role.ATTENTION), (Role.HIDDEN_GRADIENT, Role.ACCUMULATOR)),
    ),
    Action.FINISH: (
        Phase(EXCHANGE, writes=(Role.ACCUMULATOR,)),
        Phase(UPDATE, writes=(Role.ACCUMULATOR, Role.WEIGHTS)),
    ),
    Action.OFFLOAD: (Phase(DOWNLOAD, reads=(Role.WEIGHTS,)),),
    Action.SAVE: (Phase(SAVE, reads=(Role.INPUT,)),),
    Action.RESTORE: (Phase(RESTORE, writes=(Role.RESTORED_INPUT,)),),
    Action.SAVE_ATTENTION: (Phase(SAVE, reads=(Role.ATTENTION,)),),
    Action.RESTORE_ATTENTION: (Phase(RESTORE, writes=(Role.ATTENTION,)),),
    Action.PAGE_IN: (Phase(RESTORE, writes=(Role.INPUT,)),),
    Action.PAGE_OUT: (Phase(SAVE, reads=(Role.OUTPUT,)),),
    Action.PAGE_GRADIENT_IN: (Phase(RESTORE, writes=(Role.HIDDEN_GRADIENT,)),),
    Action.PAGE_GRADIENT_OUT: (Phase(SAVE, reads=(Role.HIDDEN_GRADIENT,)),),
    Action.BEGIN_PASS: (),
    Action.SAVE_SUM: (Phase(SAVE, reads=(Role.ACCUMULATOR,)),),
    Action.CLEAR_SUM: (Phase(COMPUTE, writes=(Role.ACCUMULATOR,)),),
    Action.RESTORE_SUM: (Phase(RESTORE, writes=(Role.ACCUMULATOR,)),),
    Action.FILL: (Phase(UPLOAD),),
    Action.DRAIN: (Phase(DOWNLOAD),),
}

Place = tuple[str, int]
"""A physical buffer: its kind, and which of that kind."""


class Dependencies(NamedTuple):
    """A phase, with its roles resolved for one stage."""

    stream: str
    reads: tuple[Place, ...] = ()
    writes: tuple[Place, ...] = ()


@dataclass(frozen=True)
class BufferMap:
    """Which physical buffer has each role for each stage."""

    head: int
    tied: bool  # and the embedding gets gradient from the head
    accumulators: int  # that take turns. One more, with this index, is the tied embedding's

    def place(self, role: Role, stage: int) -> Place:
        tied = role is Role.TIED_ACCUMULATOR or (self.tied and stage == 0)
        accumulator = "accumulator", self.accumulators if tied else stage % self.accumulators
        return {
            Role.WEIGHTS: ("weights", stage % 2),
            Role.INPUT: ("hidden", (stage - 1) % 2),
            Role.OUTPUT: ("hidden", stage % 2),
            Role.RESTORED_INPUT: ("hidden", self.head % 2),
            Role.HIDDEN_GRADIENT: ("hidden", (self.head - 1) % 2),
            Role.ATTENTION: ("attention", stage % 2),
            Role.ACCUMULATOR: accumulator,
            Role.TIED_ACCUMULATOR: accumulator,
        }[role]

    @cache  # noqa: B019, since a map is three numbers
    def phases(
        self, action: Action, stage: int | None, staging: int | None = None, pane: int = 0, *, state: bool = True
    ) -> tuple[Dependencies, ...]:
        """Resolve the action's phases. Without a stage or a staging buffer, their roles are left out.

        Where the hidden buffers are a window, each micro-batch uses one `pane` of them. Without `state`, only a
        gradient is staged.
        """

        def places(roles: tuple[Role, ...]) -> tuple[Place, ...]:
            found = [self.place(role, stage) for role in roles if role not in _STAGED and stage is not None]
            found = [(kind, index + 2 * pane * (kind == "hidden")) for kind, index in found]
            staged = _STAGED if state else (Role.STAGED_GRADIENT,)
            found += [(role.name, staging) for role in roles if role in staged and staging is not None]
            # The embedding and the head may overlap in the middle of the two weight buffers.
            return (*found, *[("weights", 2)] * (Role.WEIGHTS in roles and stage in (0, self.head)))

        return tuple(Dependencies(stream, places(reads), places(writes)) for stream, reads, writes in PHASES[action])
