"""Decodes FP8 and MXFP4 to bf16, alike for `convert`, for `export` and on the device.

FP8 has a byte for each element, in their order. MXFP4 keeps a stack of (inputs, outputs) as (outputs, inputs), with
two codes in a byte, the low half first, and its scales in that order too.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache

import torch

from megatrain_tiered.chunks import cut
from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.store.layout import MXFP4, SCALE_BYTES, Quantisation, Tensor

Reader = Callable[[int, int], torch.Tensor]
"""From a start and a stop to those elements of a flattened tensor."""
Widen = Callable[[Tensor, torch.Tensor, torch.Tensor, int], None]
"""A function that does what `widen` does."""

FP8_DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # an FP4 value's magnitude, by its low three bits
_ELEMENTS_AT_ONCE = {"cpu": 1 << 20, "cuda": 1 << 24}  # unless a slab has more
_TEMPORARY_BYTES = 16  # for each of them


def slab_elements(quantisation: Quantisation, shape: Sequence[int]) -> int:
    """Return the length of the shortest range that can be decoded alone: a row, or in MXFP4 a matrix."""
    rows, columns = (1, 1, *shape)[-2:]
    return columns * (rows if quantisation == MXFP4 else 1)


def factors_of(scales: torch.Tensor) -> torch.Tensor:
    """Convert scales to factors. A scale of one byte b is an e8m0, which stands for 2^(b - 127)."""
    return (scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales).float()


def decode(
    quantisation: Quantisation, shape: Sequence[int], codes: Reader, scales: Reader, first: int, stop: int
) -> torch.Tensor:
    """Return the slabs from `first` to `stop` in bf16. `codes` gives bytes, and `scales` bytes or fp32."""
    rows, columns = (1, 1, *shape)[-2:]
    (height, width), (_, grid_rows, grid_columns) = quantisation.block, quantisation.grid(shape)
    if quantisation == MXFP4:
        packed, count = codes(first * rows * columns // 2, stop * rows * columns // 2), grid_rows * grid_columns
        values = _pairs(packed.device).index_select(0, packed.int()).view(torch.bfloat16).view(-1, height)
        return values.mul_(factors_of(scales(first * count, stop * count))[:, None]).view(-1, columns, rows).mT
    values = codes(first * columns, stop * columns).view(FP8_DTYPES[quantisation.codes]).bfloat16().view(-1, columns)
    low, high = (row // rows * grid_rows + row % rows // height for row in (first, stop - 1))
    factors = factors_of(scales(low * grid_columns, (high + 1) * grid_columns)).view(-1, grid_columns)
    row = torch.arange(first, stop, device=values.device)
    factors = factors[row // rows * grid_rows + row % rows // height - low]
    # The product of bf16 and fp32 is taken in fp32, and rounded once.
    if columns % width:
        return values.mul_(factors[:, torch.arange(columns, device=values.device) // width])
    return values.view(len(values), -1, width).mul_(factors[..., None]).view(-1, columns)


def stored_decoder(tensor: Tensor, read_bytes: Reader) -> Reader:
    """Return `decode` for a tensor in a store, whose bytes `read_bytes` gives."""
    kept = tensor.quantisation
    assert kept
    begin, size = kept.scales_start(tensor.shape), SCALE_BYTES[kept.scales]

    def scales(start: int, stop: int) -> torch.Tensor:
        return read_bytes(begin + size * start, begin + size * stop).view(torch.uint8 if size == 1 else torch.float32)

    return lambda first, stop: decode(kept, tensor.shape, read_bytes, scales, first, stop)


def widen(tensor: Tensor, stored: torch.Tensor, target: torch.Tensor, matrix: int) -> None:
    """Fill the flat `target` with whole matrices of the tensor, from this one on.

    `stored` is the tensor's range of a weight buffer, where fp32 has the bytes in its upper half.
    """
    assert tensor.quantisation
    halves = stored.view(torch.int16)[1::2] if stored.dtype == torch.float32 else stored.view(torch.int16)

    def read_bytes(start: int, stop: int) -> torch.Tensor:
        return halves[start // 2 : ceil_div(stop, 2)].contiguous().view(torch.uint8).narrow(0, start % 2, stop - start)

    slabs, size = stored_decoder(tensor, read_bytes), slab_elements(tensor.quantisation, tensor.shape)
    first = matrix * math.prod(tensor.shape[-2:]) // size
    for low, high in cut(len(target) // size, max(1, _ELEMENTS_AT_ONCE[target.device.type] // size)):
        values = slabs(first + low, first + high)
        target[low * size : high * size].view(values.shape).copy_(values)


def temporary_bytes(tensor: Tensor, device: str) -> int:
    """Return the most memory that `widen` takes on this type of device, which is none for a plain tensor."""
    if not tensor.quantisation:
        return 0
    at_once = max(_ELEMENTS_AT_ONCE[device], slab_elements(tensor.quantisation, tensor.shape))
    return _TEMPORARY_BYTES * min(at_once, tensor.elements)


def fuses(device: str, dtype: torch.dtype) -> bool:
    """Whether a compiled run widens with one kernel, which needs no temporaries."""
    return device == "cuda" and dtype == torch.bfloat16


def from_slabs(slabs: Reader, size: int) -> Reader:
    """Make a reader of any range from one that reads only whole slabs of `size` elements."""

    def read(start: int, stop: int) -> torch.Tensor:
        first = start // size
        return slabs(first, ceil_div(stop, size)).reshape(-1)[start - first * size : stop - first * size]

    return read


@cache
def _pairs(device: torch.device) -> torch.Tensor:
    """Return the two bf16 values of each byte of FP4, as one int32."""
    values, byte = torch.tensor([*E2M1, *(-each for each in E2M1)], dtype=torch.bfloat16), torch.arange(256)
    return torch.stack([values[byte & 15], values[byte >> 4]], dim=1).view(torch.int32).flatten().to(device)
