"""FP8 and MXFP4 releases, read as the bf16 tensors that they stand for."""

import math
from collections.abc import Callable
from typing import Any

import torch

from megatrain_tiered.errors import ModelError
from megatrain_tiered.interchange.lazy import LazyTensor, Reader
from megatrain_tiered.quantities import ceil_div

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # an FP4 value's magnitude, by its low three bits
_ACTIVATION_SCALES = ("input_scale", "activation_scale", "input_scale_ub", "k_scale", "v_scale")


def check_method(quantisation: dict[str, Any]) -> None:
    method = quantisation.get("quant_method")
    if method in ("fp8", "fbgemm_fp8", "mxfp4"):
        return
    if method == "compressed-tensors" and quantisation.get("format") in ("float-quantized", "naive-quantized"):
        return
    raise ModelError(
        f"This model is quantised with {method or 'an unknown method'}, and only FP8 and MXFP4 can be dequantised. "
        "Convert its unquantised release instead."
    )


def dequantised(tensors: dict[str, LazyTensor], quantisation: dict[str, Any]) -> dict[str, LazyTensor]:
    """The tensors with each quantised one replaced, and the scales gone."""
    result = {name: each for name, each in tensors.items() if not name.endswith(_ACTIVATION_SCALES)}
    for name, tensor in tensors.items():
        if tensor.dtype in _FP8:
            scale = next((each for each in (f"{name}_scale_inv", f"{name}_scale") if each in tensors), None)
            if scale is None:
                raise ModelError(f"{name} is FP8, but the source has no scale for it. Download the model again.")
            result[name] = _fp8(name, tensor, result.pop(scale), _declared_block(quantisation))
        elif name.endswith("_blocks") and tensor.dtype == torch.uint8:
            base = name.removesuffix("_blocks")
            scales = result.pop(f"{base}_scales", None)
            if scales is None or len(tensor.shape) != 4 or tensor.shape != (*scales.shape, 16):
                raise ModelError(f"{name} is MXFP4, but the source has no scales that fit it. Download it again.")
            result[base] = _mxfp4(result.pop(name), scales)
    return result


def _declared_block(quantisation: dict[str, Any]) -> tuple[int, int] | None:
    schemes = [group.get("weights") or {} for group in (quantisation.get("config_groups") or {}).values()]
    blocks = [quantisation.get("weight_block_size"), *(scheme.get("block_structure") for scheme in schemes)]
    blocks += [(1, scheme["group_size"]) for scheme in schemes if (scheme.get("group_size") or 0) > 0]
    distinct = {
        (int(h), int(w)) for h, w in (each.split("x") if isinstance(each, str) else each for each in blocks if each)
    }
    if len(distinct) > 1:
        raise ModelError(f"This model has FP8 blocks of several shapes, {sorted(distinct)}. Convert its bf16 release.")
    return min(distinct, default=None)


def _fp8(name: str, weight: LazyTensor, scale: LazyTensor, block: tuple[int, int] | None) -> LazyTensor:
    """One scale for each block of the last two dimensions; a block may be a whole row, or the whole matrix."""
    *leading, rows, columns = weight.shape
    matrices = math.prod(leading)
    own = scale.shape[len(leading) :]
    grid = (own[0] if own else 1, own[1] if len(own) > 1 else 1)
    shapes = [(rows, columns), (1, columns), *([block] if block else [])]  # a guessed block could fit, and be wrong
    fitting = [each for each in shapes if grid == (ceil_div(rows, each[0]), ceil_div(columns, each[1]))]
    if scale.elements != matrices * math.prod(grid) or not fitting:
        raise ModelError(
            f"The scales of {name} have shape {scale.shape}, which does not fit {weight.shape} in the blocks that the "
            "config declares. Convert the model's bf16 release instead."
        )
    height, width = fitting[0]

    def open_() -> Reader:
        read, scales = weight.open(), scale.load().float().reshape(matrices, *grid)

        def slab(first: int, stop: int) -> torch.Tensor:
            row = torch.arange(first, stop)
            factors = scales[row // rows, row % rows // height].repeat_interleave(width, dim=1)[:, :columns]
            return read(first * columns, stop * columns).float().view(-1, columns) * factors

        return _from_slabs(slab, columns)

    return LazyTensor(weight.shape, torch.bfloat16, open_)


def _mxfp4(blocks: LazyTensor, scales: LazyTensor) -> LazyTensor:
    """(experts, outputs, groups, 16 bytes), two values to a byte, becomes (experts, inputs, outputs)."""
    experts, outputs, groups, _ = blocks.shape
    count = outputs * groups
    values = torch.tensor([*_E2M1, *(-each for each in _E2M1)])

    def open_() -> Reader:
        read_blocks, read_scales = blocks.open(), scales.open()

        def slab(first: int, stop: int) -> torch.Tensor:
            packed = read_blocks(first * count * 16, stop * count * 16)
            codes = torch.stack([packed & 15, packed >> 4], dim=-1).view(-1, 32).int()
            exponents = read_scales(first * count, stop * count).int()[:, None] - 127
            return torch.ldexp(values[codes], exponents).view(-1, outputs, groups * 32).mT

        return _from_slabs(slab, count * 32)

    return LazyTensor((experts, groups * 32, outputs), torch.bfloat16, open_)


def _from_slabs(slab: Callable[[int, int], torch.Tensor], size: int) -> Reader:
    """A reader of any range, from one that makes whole slabs of `size` elements."""

    def read(start: int, stop: int) -> torch.Tensor:
        first = start // size
        return slab(first, ceil_div(stop, size)).bfloat16().reshape(-1)[start - first * size : stop - first * size]

    return read
