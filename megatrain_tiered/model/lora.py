"""Gives a staged model its adapters: A and B become parameters of the module that has the target.

Linear layers, embeddings and grouped experts multiply by the two factors, so the model's own weight gets no gradient.
Any other parameter, such as a router's, is replaced by its sum with their product for each call, as in PEFT.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import dropout, embedding
from transformers.pytorch_utils import Conv1D

from megatrain_tiered.errors import OptionError
from megatrain_tiered.model.experts import is_grouped_weight
from megatrain_tiered.model.linear import Embedding, Linear, routed_linear
from megatrain_tiered.model.stages import StagedModel, Weights
from megatrain_tiered.store.adapter import Adapter, Target


class _LowRank(torch.nn.Module):
    weight_lora_A: Tensor
    weight_lora_B: Tensor
    lora_scales: dict[str, float]
    lora_dropout: float


class _AdaptedProduct(_LowRank):
    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = super().forward(input)
        kept = dropout(input, self.lora_dropout) if self.lora_dropout and self.training else input
        narrow = routed_linear(kept.to(self.weight_lora_A.dtype), self.weight_lora_A) * self.lora_scales["weight"]
        return output + routed_linear(narrow, self.weight_lora_B)


class _AdaptedEmbedding(_LowRank, Embedding):
    def forward(self, input: Tensor) -> Tensor:
        narrow = embedding(input, self.weight_lora_A.T, self.padding_idx) * self.lora_scales["weight"]
        return super().forward(input) + routed_linear(narrow, self.weight_lora_B)


@cache
def _adapted_class(original: type) -> type:
    """Derive the class with an adapter. A scaled embedding reaches ours through `super`, and so scales it too."""
    if original is Embedding:
        return _AdaptedEmbedding
    bases = (original, _AdaptedEmbedding) if issubclass(original, Embedding) else (_AdaptedProduct, original)
    return type(original.__name__, bases, {})


def is_product(module: torch.nn.Linear) -> bool:
    """Whether a linear module, of any subclass, returns its product alone. Some routers return their choice too."""
    if type(module) in (torch.nn.Linear, Linear):
        return True
    try:
        with torch.no_grad():
            return isinstance(module(module.weight.new_zeros(1, module.in_features)), Tensor)
    except (RuntimeError, TypeError, ValueError):  # it needs other arguments, or values
        return False


def _takes_factors(module: torch.nn.Module, target: Target) -> bool:
    """Whether the module's input goes through A and then B. Named as a parameter, it may have them the other way."""
    if isinstance(module, Embedding | Conv1D):
        return target.transposed
    return isinstance(module, torch.nn.Linear) and is_product(module)


def attach(staged: StagedModel, adapter: Adapter) -> None:
    for name in {*staged.embedding_names} & {*staged.head_names}:
        if adapter.changes(name):
            raise OptionError(f"This model's head reads {name} itself, so that cannot be adapted or saved.")
    for target in adapter.targets:
        module: Any = staged.module_of(target.name)
        leaf, like = target.name.rpartition(".")[2], staged.parameters[target.name]
        for factor in target.factors(tuple(like.shape)):
            staged.add_parameter(factor.name, torch.empty(factor.shape, dtype=like.dtype, device="meta"))
        module.lora_scales = getattr(module, "lora_scales", {}) | {leaf: target.scale}
        if leaf == "weight" and _takes_factors(module, target):
            module.__class__, module.lora_dropout = _adapted_class(module.__class__), target.dropout
        elif target.dropout:
            raise OptionError(
                f"--lora-dropout does not work with {target.name}, which is no plain linear layer's. "
                "Pass --lora-dropout 0, or name other --lora-target-modules."
            )
        elif not is_grouped_weight(module, leaf):
            staged.derived[target.name] = partial(_merged, target)


def _merged(target: Target, weights: Weights) -> Tensor:
    if target.factor_names[0] not in weights:  # a tied head has borrowed the embedding, and not its adapter
        return weights[target.name]
    a, b = (weights[name] for name in target.factor_names)
    return torch.add(weights[target.name], a.mT @ b.mT if target.transposed else b @ a, alpha=target.scale)
