"""A model's parameters as units, and what a run does with each: train, decay, keep in fp32."""

import fnmatch
import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from megatrain_tiered.common.quantities import round_up
from megatrain_tiered.errors import ModelError, OptionError
from megatrain_tiered.model.experts import is_grouped_weight, piece_experts
from megatrain_tiered.model.lora import attach
from megatrain_tiered.model.skeleton import keeps_fp32
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.operations import UnitShape
from megatrain_tiered.optim.optimizer import Segment
from megatrain_tiered.planes import ALIGNMENT
from megatrain_tiered.store.adapter import Adapter
from megatrain_tiered.store.layout import Layout, Tensor, Unit

# The same parameters that transformers' Trainer leaves without weight decay.
_NO_DECAY = re.compile(r"bias|layernorm|rmsnorm|(^|\.|_)norm($|\.)")


def group_parameters(staged: StagedModel) -> dict[str, list[Tensor]]:
    """Return the tensors of each unit. Parameters that text never reaches, such as a vision tower's, are in none."""
    names_of: dict[int, list[str]] = defaultdict(list)
    for name, parameter in staged.parameters.items():
        names_of[id(parameter)].append(name)
    groups = {
        "embedding": staged.embedding_names,
        **{f"layer-{index:03d}": staged.layer_names(index) for index in range(len(staged.layers))},
        "head": staged.head_names,
    }
    units: dict[str, list[Tensor]] = {unit: [] for unit in groups}
    owners: dict[int, str] = {}
    for unit, names in groups.items():
        for name in names:
            parameter = staged.parameters[name]
            if id(parameter) not in owners:
                owners[id(parameter)] = unit
                aliases = tuple(each for each in names_of[id(parameter)] if each != name)
                units[unit].append(Tensor(name, tuple(parameter.shape), "fp32", aliases=aliases))
            elif owners[id(parameter)] != unit and (owners[id(parameter)], unit) != ("embedding", "head"):
                kind = staged.model.config.model_type
                raise ModelError(f"A {kind} model is not supported: its layers share parameters, such as {name}.")
    return units


@dataclass(frozen=True)
class UnitPlan:
    """A unit in one run."""

    unit: Unit
    frozen: frozenset[str]
    exact: tuple[Tensor, ...]  # computed with in fp32 although the compute dtype is bf16
    segments: tuple[Segment, ...]
    matrices: tuple[Tensor, ...] = ()  # that the optimizer needs whole
    own_trained_parameters: int = 0
    adapter: "UnitPlan | None" = None  # the unit that trains beside this one
    experts: tuple[Tensor, ...] = ()  # the quantised tensors that can be widened in pieces

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that its stage computes with. A copy that trains comes after the tensor that it stands in for."""
        return self.unit.tensors + (self.adapter.unit.tensors if self.adapter else ())

    @property
    def computed_elements(self) -> int:
        """The length that the unit would have if none of it were quantised."""
        return sum(round_up(tensor.elements, ALIGNMENT) for tensor in self.unit.tensors)

    @property
    def pieced_elements(self) -> int:
        """The room for its widened tensors, if `experts` share that of one piece."""
        whole = sum(round_up(each.elements, ALIGNMENT) for each in self.experts)
        pieces = (piece_experts(each.shape) * math.prod(each.shape[1:]) for each in self.experts)
        return self.unit.widened_elements - whole + round_up(max(pieces, default=0), ALIGNMENT)

    def trains(self, tensor: Tensor) -> bool:
        own = self.adapter or self
        return tensor.name not in own.frozen and tensor in own.unit.tensors

    def is_exact(self, tensor: Tensor) -> bool:
        return tensor in self.exact or bool(self.adapter and tensor in self.adapter.exact)

    @property
    def kind(self) -> tuple[tuple[int, ...], ...]:
        """The shapes of the stage's tensors. Layers of one kind run the same code."""
        return tuple(tensor.shape for tensor in self.tensors)

    @property
    def trained_parameters(self) -> int:
        return (self.adapter or self).own_trained_parameters

    @property
    def shape(self) -> UnitShape:
        trained = tuple((segment.start, segment.stop) for segment in self.segments)
        exact = tuple((tensor.offset, tensor.padded_stop) for tensor in self.exact)
        matrices = tuple((segment.start, segment.stop) for segment in self.segments if segment.matrix)
        return UnitShape(self.unit.name, self.unit.elements, trained, exact, matrices, self.unit.widened_elements)


def plan_units(
    layout: Layout,
    staged: StagedModel,
    freeze: Sequence[str],
    dtype: torch.dtype,
    *,
    whole_matrices: bool = False,
    adapter: Adapter | None = None,
    trains: bool = True,
) -> list[UnitPlan]:
    """Return the plan of each stage's unit. An `adapter` is attached to the model, and is then all that trains."""
    _check_same_model(layout, staged)
    if adapter:
        attach(staged, adapter)
    own_layout = adapter.layout if adapter else layout
    frozen = (
        _frozen(own_layout, freeze) if trains else {each.name for unit in own_layout.units for each in unit.tensors}
    )

    def plan(unit: Unit, frozen: set[str], is_layer: bool) -> UnitPlan:
        trained = [tensor for tensor in unit.tensors if tensor.name not in frozen]
        matrices = [each for each in trained if whole_matrices and is_layer and _is_matrix(each)]
        segments: list[Segment] = []
        for tensor in trained:
            segment = Segment(tensor.offset, tensor.padded_stop, _decays(staged, tensor.name), tensor in matrices)
            if segments and segments[-1][1:] == (segment.start, *segment[2:]):
                segment = segment._replace(start=segments.pop().start)
            segments.append(segment)
        exact = [each for each in unit.tensors if dtype != torch.float32 and keeps_fp32(staged.model, each.name)]
        count = sum(adapter.parameters_of(each) if adapter else each.elements for each in trained)
        names = frozenset(frozen & {tensor.name for tensor in unit.tensors})
        quantised = (each for each in unit.tensors if each.quantisation)
        experts = tuple(each for each in quantised if is_grouped_weight(staged.module_of(each.name), each.name))
        return UnitPlan(unit, names, tuple(exact), tuple(segments), tuple(matrices), count, experts=experts)

    plans = []
    for index, unit in enumerate(layout.units):
        is_layer = 0 < index < len(layout.units) - 1
        own = plan(unit, {tensor.name for tensor in unit.tensors} if adapter else frozen, is_layer)
        beside = adapter.beside(unit.name) if adapter else None
        plans.append(replace(own, adapter=plan(beside, frozen, is_layer)) if beside else own)
    return plans


def all_units(plans: Sequence[UnitPlan]) -> list[UnitPlan]:
    """List the units as a schedule numbers them: the model's own, and then the adapters."""
    return [*plans, *(plan.adapter for plan in plans if plan.adapter)]


def unit_shapes(plans: Sequence[UnitPlan]) -> list[UnitShape]:
    adapters = [replace(plan.adapter.shape, beside=stage) for stage, plan in enumerate(plans) if plan.adapter]
    return [plan.shape for plan in plans] + adapters


def _frozen(layout: Layout, freeze: Sequence[str]) -> set[str]:
    tensors = [tensor for unit in layout.units for tensor in unit.tensors]
    frozen: set[str] = set()
    for pattern in freeze:
        matched = {each.name for each in tensors if any(_matches(pattern, n) for n in (each.name, *each.aliases))}
        if not matched:
            example = layout.units[len(layout.units) > 1].tensors[0].name
            raise OptionError(f"--freeze {pattern!r} matches no tensor. This model's names look like {example!r}.")
        frozen |= matched
    if len(frozen) == len(tensors):
        raise OptionError("--freeze leaves nothing to train. Narrow the patterns.")
    return frozen


def is_tied(layout: Layout, staged: StagedModel) -> bool:
    """Whether the head computes with a tensor of the embedding."""
    return any(name in staged.head_names for each in layout.units[0].tensors for name in (each.name, *each.aliases))


def _is_matrix(tensor: Tensor) -> bool:
    """Whether it is the weight of a product, or a stack of experts' weights. A convolution's is neither."""
    dimensions = len(tensor.shape) == 2 or (len(tensor.shape) == 3 and ".experts." in tensor.name)
    return dimensions and min(tensor.shape[-2:]) > 1 and "bias" not in tensor.name and "conv" not in tensor.name


def _matches(pattern: str, name: str) -> bool:
    return fnmatch.fnmatchcase(name, f"*{pattern}*")


def _decays(staged: StagedModel, name: str) -> bool:
    module = staged.module_of(name)
    return not isinstance(module, torch.nn.LayerNorm) and not _NO_DECAY.search(name.lower())


def _check_same_model(layout: Layout, staged: StagedModel) -> None:
    built = {(unit, each.name, each.shape) for unit, group in group_parameters(staged).items() for each in group}
    stored = {(unit.name, each.name, each.shape) for unit in layout.units for each in unit.tensors}
    if built != stored:
        raise ModelError(
            f"This version of transformers lays the model out differently from the store, as at "
            f"{min(built ^ stored)[1]}. Install the version that converted it."
        )
