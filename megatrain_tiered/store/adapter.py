"""What a LoRA run trains, as its checkpoints describe it.

A target of shape (outputs, inputs) has the factors A of (rank, inputs) and B of (outputs, rank), and stands for itself
plus `scale * B @ A`. For a stack of experts all three have one more dimension in front.
"""

import math
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from megatrain_tiered.common.quantities import round_up
from megatrain_tiered.store.layout import Layout, Tensor, Unit

FACTOR_SUFFIXES = ("_lora_A", "_lora_B")  # after the name of the target
_SUFFIX = "-adapter"
_EXPERT_RANK_STEP = 8  # a grouped product needs rows of a multiple of 16 bytes


def adapter_unit_name(unit: str) -> str:
    return unit + _SUFFIX


@dataclass(frozen=True)
class Target:
    """A parameter of the model that has a low-rank adapter."""

    name: str
    rank: int
    scale: float
    dropout: float
    transposed: bool  # the parameter is (inputs, outputs)
    peft_names: tuple[str, str]  # of A and B, in PEFT's file

    @property
    def factor_names(self) -> tuple[str, str]:
        return self.name + FACTOR_SUFFIXES[0], self.name + FACTOR_SUFFIXES[1]

    def factors(self, shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
        """Return A and B for a parameter of this shape.

        The rank of experts is padded with zeros in both, which therefore get no gradient and stay zeros.
        """
        *experts, outputs, inputs = (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape
        rank, (a, b) = round_up(self.rank, _EXPERT_RANK_STEP) if experts else self.rank, self.factor_names
        return Tensor(a, (*experts, rank, inputs), "fp32"), Tensor(b, (*experts, outputs, rank), "fp32")


@dataclass(frozen=True)
class Adapter:
    """Each unit of `layout` lies beside one of the model's.

    It has the factors of targets, and copies of the parameters that are trained in full, under their own names.
    """

    layout: Layout
    targets: tuple[Target, ...]
    buffers: tuple[str, ...]  # of the modules that are trained in full, which PEFT's file has too
    config: dict[str, Any]  # PEFT's adapter_config.json
    start_checksum: str | None = None  # of the file of --init-adapter

    @cached_property
    def target_of(self) -> dict[str, Target]:
        """The targets, by their own names and by those of their factors."""
        return {name: each for each in self.targets for name in (each.name, *each.factor_names)}

    def beside(self, unit: str) -> Unit | None:
        return self.layout.by_name.get(adapter_unit_name(unit))

    def changes(self, name: str) -> bool:
        """Whether the model's parameter of this name has factors, or a copy that trains."""
        return name in self.target_of or self.layout.find(name) is not None

    def unties(self, tensor: Tensor) -> bool:
        """Whether it makes a parameter of the model that has several names differ between them."""
        return bool(tensor.aliases) and any(map(self.changes, (tensor.name, *tensor.aliases)))

    def parameters_of(self, tensor: Tensor) -> int:
        """Count the parameters in one of the adapter's tensors, without the padding of its rank."""
        if not (target := self.target_of.get(tensor.name)):
            return tensor.elements
        return tensor.elements // tensor.shape[-2 if tensor.name == target.factor_names[0] else -1] * target.rank

    def to_json(self) -> dict[str, Any]:
        units, targets = [unit.to_json() for unit in self.layout.units], list(map(asdict, self.targets))
        return {
            "units": units,
            "targets": targets,
            "buffers": list(self.buffers),
            "config": self.config,
            "start_checksum": self.start_checksum,
        }

    @classmethod
    def from_json(cls, document: dict[str, Any], model: Layout) -> "Adapter":
        """Raises ValueError, KeyError or TypeError if `document` describes no adapter of this model."""
        layout = Layout(model.chunk_bytes, tuple(map(Unit.from_json, document["units"])))
        targets = tuple(Target(**(each | {"peft_names": tuple(each["peft_names"])})) for each in document["targets"])
        expected: dict[str, tuple[int, ...]] = {}
        for target in targets:
            if not (found := model.find(target.name)) or not math.isfinite(target.scale):
                raise ValueError(f"it adapts {target.name!r} with the scale {target.scale!r}")
            expected |= {each.name: each.shape for each in target.factors(found[1].shape)}
        stored = {each.name: each.shape for unit in layout.units for each in unit.tensors}
        expected |= {name: found[1].shape for name in stored if (found := model.find(name))}
        if stored != expected or not {*layout.by_name} <= {*map(adapter_unit_name, model.by_name)}:
            raise ValueError("its adapter's tensors are not those of its targets")
        return cls(layout, targets, tuple(document["buffers"]), dict(document["config"]), document["start_checksum"])
