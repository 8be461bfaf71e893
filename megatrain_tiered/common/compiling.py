"""torch.compile as a run needs it: the same kernels for every length and at every start, and no pool of processes."""

import warnings
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_MOST_VARIANTS = 64  # kinds of layer, times one sequence or several, times training or evaluation


def compiled(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor
    from torch.fx.experimental import _config as shapes

    warnings.filterwarnings("ignore", r"\s*Online softmax is disabled")  # of the loss, and nothing a user can act on
    inductor.compile_threads = 1  # each worker would take hundreds of MiB from --host-memory
    # Choosing among reductions by their timing would make the rounding differ from one start to the next.
    # Fusing a norm's two reductions is decided anew at three numbers of tokens, each of which would compile again.
    # To time a kernel that works in place, PyTorch copies its tensor to pinned memory, and keeps that: 1 GiB or more.
    inner = torch.compile(
        function,
        dynamic=True,
        options={"deterministic": True, "triton.mix_order_reduction": False, "triton.autotune_pointwise": False},
    )
    # Sizes that happen to be equal at first must not be taken for the same size. And a model's floats are constants:
    # as variables they can take a kernel on the CPU, for which the compiler first spends a minute on finding its tools.
    limits = dynamo.patch(recompile_limit=_MOST_VARIANTS, specialize_float=True)  # type: ignore[attr-defined]
    return limits(shapes.patch(use_duck_shape=False)(inner))  # type: ignore[attr-defined]
