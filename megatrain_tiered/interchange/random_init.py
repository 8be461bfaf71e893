"""Random weights as the model's own code would draw them, but a piece at a time.

The model initialises its vectors for real. Its matrices stay on the meta device, where what it asks for is recorded.
"""

import logging
from collections import defaultdict
from functools import partial
from typing import Any

import torch
import xxhash
from torch.utils._python_dispatch import TorchDispatchMode

from megatrain_tiered.interchange.lazy import LazyTensor, Reader
from megatrain_tiered.model.skeleton import initialise

logger = logging.getLogger(__name__)

_BLOCK = 1 << 16  # elements with a seed of their own, so that the weights do not depend on the chunk size
_Fill = tuple[int, int, str, tuple[Any, ...]]  # start, stop, and the in-place method with its arguments


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.fills: dict[int, list[_Fill]] = defaultdict(list)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        method = func.overloadpacket.__name__
        if method in ("normal_", "uniform_", "fill_", "zero_") and args[0].is_meta and args[0].is_contiguous():
            start = args[0].storage_offset()
            self.fills[args[0].untyped_storage()._cdata].append((start, start + args[0].numel(), method, args[1:]))
        return func(*args, **(kwargs or {}))


def random_tensors(model: Any, dtype: torch.dtype, seed: int) -> dict[str, LazyTensor]:
    """The state of `model`, an fp32 skeleton of no further use. Tied parameters appear once."""
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.ndim < 2:
                setattr(module, name, torch.nn.Parameter(torch.zeros_like(parameter, device="cpu")))
    with torch.random.fork_rng(devices=[]), _Recorder() as recorder:
        torch.default_generator.manual_seed(seed)
        initialise(model)

    state = model.state_dict()
    tensors = {name: LazyTensor.whole(each, each.clone) for name, each in model.named_buffers() if name in state}
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    unknown = []
    for name, parameter in model.named_parameters():
        if not parameter.is_meta:
            values = parameter.detach().to(dtype)
            tensors[name] = LazyTensor.whole(values, values.clone)
            continue
        fills = recorder.fills[parameter.untyped_storage()._cdata]
        whole = [index for index, fill in enumerate(fills) if fill[:2] == (0, parameter.numel())]
        if not whole:
            unknown.append(name)
        fills = fills[whole[-1] :] if whole else [(0, parameter.numel(), "normal_", (0.0, spread))]
        tensors[name] = LazyTensor(tuple(parameter.shape), dtype, partial(_reader, f"{seed} {name}", fills, dtype))
    if unknown:
        logger.warning(
            "%d tensors, such as %s, have an initialisation that cannot be drawn in pieces. They get N(0, %g).",
            *(len(unknown), unknown[0], spread),
        )
    return tensors


def _reader(key: str, fills: list[_Fill], dtype: torch.dtype) -> Reader:
    def read(start: int, stop: int) -> torch.Tensor:
        result, block, generator = torch.empty(stop - start, dtype=dtype), torch.empty(_BLOCK), torch.Generator()
        for base in range(start - start % _BLOCK, stop, _BLOCK):
            generator.manual_seed(xxhash.xxh3_64_intdigest(f"{key} {base}".encode()))
            for low, high, method, args in fills:
                random = {"generator": generator} if method in ("normal_", "uniform_") else {}
                getattr(block[max(low - base, 0) : max(high - base, 0)], method)(*args, **random)
            low, high = max(start, base), min(stop, base + _BLOCK)
            result[low - start : high - start] = block[low - base : high - base]
        return result

    return read
