"""What a run computes with: PyTorch's kernels one by one, or what torch.compile fuses them into."""

from functools import cache
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface

from megatrain_tiered.common.compiling import compiled
from megatrain_tiered.model import attention
from megatrain_tiered.model.kernel_choice import Scoring, has_fused_kernel
from megatrain_tiered.model.loss import Criterion, log_probabilities, summed_cross_entropy
from megatrain_tiered.model.skeleton import first_line
from megatrain_tiered.model.stages import LayerRunner, StagedModel, run_layer
from megatrain_tiered.optim.optimizer import Optimizer
from megatrain_tiered.store.layout import Tensor
from megatrain_tiered.store.widening import Widen, fuses, widen

_NOT_PLAIN = ("sliding_window", "softcap", "s_aux")
_ATTENTION_NAMES = ("linear_attn", "self_attn")


class CompilingError(RuntimeError):
    """A kernel of our own could not be built."""


class Kernels(NamedTuple):
    compiled: bool
    run_layer: LayerRunner
    criterion: Criterion
    optimizer: Optimizer
    log_probabilities: Criterion = log_probabilities
    widen: Widen = widen


def eager_kernels(optimizer: Optimizer) -> Kernels:
    return Kernels(False, run_layer, summed_cross_entropy, optimizer)


def compiled_kernels(staged: StagedModel, eager: Kernels) -> Kernels:
    """Make the kernels of a compiled run. Each compiles when it first runs, and all layers of a kind share one."""
    uncompiled = torch.compiler.disable(attention.attend)

    def attend(
        module: torch.nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *args: Any, **kwargs: Any
    ) -> Any:
        """Attend, outside the graph unless it is plain attention. Other kinds would compile again for each length."""
        plain = all(kwargs.get(name) is None for name in _NOT_PLAIN)
        if plain and kwargs.get("documents") is not None:  # without a fused kernel, it loops over them
            scoring = Scoring(1.0, kwargs.get("dropout", 0.0), None, None, None)
            plain = has_fused_kernel(query, value, scoring)
        return (attention.attend if plain else uncompiled)(module, query, key, value, *args, **kwargs)

    AttentionInterface.register(attention.STREAMED, attend)
    for mixer in _linear_attentions(staged):
        mixer.__class__ = _uncompiled_class(mixer.__class__)  # type: ignore[arg-type]
    return Kernels(
        True,
        compiled(run_layer),
        compiled(summed_cross_entropy),
        eager.optimizer.compiled(),
        compiled(log_probabilities),
        _widen_compiled,
    )


def _widen_compiled(tensor: Tensor, stored: torch.Tensor, target: torch.Tensor, matrix: int) -> None:
    if not fuses(target.device.type, target.dtype):
        return widen(tensor, stored, target, matrix)
    try:
        from megatrain_tiered.store.fused_widening import widen_fused

        return widen_fused(tensor, stored, target, matrix)
    except Exception as error:  # Triton and the C compiler that it calls fail in many ways
        raise CompilingError(first_line(error)) from error


def _linear_attentions(staged: StagedModel) -> list[torch.nn.Module]:
    kinds = getattr(staged.model.config.get_text_config(), "layer_types", None) or ()
    layers = (layer for layer, kind in zip(staged.layers, kinds, strict=False) if kind == "linear_attention")
    return [child for layer in layers for name, child in layer.named_children() if name in _ATTENTION_NAMES]


@cache
def _uncompiled_class(original: Any) -> type:
    """Derive a class that is never compiled. The compiler would unroll linear attention for each length, in minutes."""
    return type(original.__name__, (original,), {"forward": torch.compiler.disable(original.forward)})
