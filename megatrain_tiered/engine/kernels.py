"""What a run computes with: PyTorch's kernels one by one, or what torch.compile fuses them into."""

from collections.abc import Iterable
from functools import cache
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from megatrain_tiered.compiling import compiled
from megatrain_tiered.model import attention
from megatrain_tiered.model.loss import Criterion, summed_cross_entropy
from megatrain_tiered.model.stages import LayerRunner, run_layer
from megatrain_tiered.optim.adamw import AdamW, CompiledAdamW

_NOT_PLAIN = ("sliding_window", "softcap", "s_aux", "documents")


class Kernels(NamedTuple):
    compiled: bool
    run_layer: LayerRunner
    criterion: Criterion
    optimizer: AdamW | CompiledAdamW


def eager_kernels(tile_elements: int, device: torch.device) -> Kernels:
    return Kernels(False, run_layer, summed_cross_entropy, AdamW(tile_elements, device))


def compiled_kernels(layers: Iterable[torch.nn.Module]) -> Kernels:
    """Nothing is compiled until it first runs. The weights are inputs, so all layers of a kind share their kernels."""
    uncompiled = torch.compiler.disable(attention.attend)

    def attend(*args: Any, **kwargs: Any) -> Any:
        """Other than plain attention chooses its blocks by the lengths, and would be compiled again for each."""
        plain = all(kwargs.get(name) is None for name in _NOT_PLAIN)
        return (attention.attend if plain else uncompiled)(*args, **kwargs)

    AttentionInterface.register(attention.STREAMED, attend)
    for layer in layers:
        if mixer := getattr(layer, "linear_attn", None):
            mixer.__class__ = _uncompiled_class(mixer.__class__)
    return Kernels(True, compiled(run_layer), compiled(summed_cross_entropy), CompiledAdamW())


@cache
def _uncompiled_class(original: Any) -> type:
    """Linear attention loops over the sequence, which the compiler would unroll for each length, in minutes."""
    return type(original.__name__, (original,), {"forward": torch.compiler.disable(original.forward)})
