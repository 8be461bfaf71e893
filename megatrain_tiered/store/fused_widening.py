"""What `widen` does, as one Triton kernel that reads each code once and writes each value once.

Triton comes only with PyTorch's builds for CUDA, so this module is imported when a run on a GPU compiles.
"""

import torch
import triton
import triton.language as tl

from megatrain_tiered.store.layout import CODE_BITS, MXFP4, Tensor

_EXPONENT_BITS = {"e2m1": 2, "e4m3": 4, "e5m2": 5}
_TILES = {4: (128, 32), 8: (8, 256)}  # rows and bytes of one program, by the bits of a code. The best of six each


def widen_fused(tensor: Tensor, stored: torch.Tensor, target: torch.Tensor, matrix: int) -> None:
    kept = tensor.quantisation
    assert kept and stored.dtype == target.dtype == torch.bfloat16
    memory, bits, order = stored.view(torch.uint8), CODE_BITS[kept.codes], -1 if kept == MXFP4 else 1
    scales = memory[kept.scales_start(tensor.shape) :].view(torch.float32 if kept.scales == "fp32" else torch.uint8)
    shape = (1, 1, *tensor.shape)[-2:]
    (rows, columns), block, strides = shape[::order], kept.block[::order], (shape[1], 1)[::order]
    high, wide = _TILES[bits]
    programs = triton.cdiv(rows, high), triton.cdiv(columns * bits // 8, wide), len(target) // (rows * columns)
    _kernel[programs](
        *(memory, scales, target, matrix),
        *(rows, columns, *block, *strides, bits, _EXPONENT_BITS[kept.codes], high, wide),
    )


@triton.jit(do_not_specialize=["first"])
def _kernel(
    codes: tl.tensor,
    scales: tl.tensor,
    target: tl.tensor,
    first: tl.tensor,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block_rows: tl.constexpr,
    block_columns: tl.constexpr,
    row_stride: tl.constexpr,
    column_stride: tl.constexpr,
    bits: tl.constexpr,
    exponent_bits: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_bytes: tl.constexpr,
) -> None:
    """Rows and columns are in the order of the codes. The strides are those of `target`."""
    in_byte: tl.constexpr = 8 // bits
    matrix = tl.program_id(2).to(tl.int64)
    codes += (first + matrix) * (rows * columns // in_byte)
    scales += (first + matrix) * tl.cdiv(rows, block_rows) * tl.cdiv(columns, block_columns)
    target += matrix * (rows * columns)
    row = (tl.program_id(0) * tile_rows + tl.arange(0, tile_rows))[:, None].to(tl.int64)
    byte = (tl.program_id(1) * tile_bytes + tl.arange(0, tile_bytes))[None, :]
    inside = (row < rows) & (byte < columns // in_byte)
    packed = tl.load(codes + row * (columns // in_byte) + byte, mask=inside).to(tl.int32)
    block = row // block_rows * tl.cdiv(columns, block_columns) + byte // (block_columns // in_byte)
    factor = _factor(tl.load(scales + block, mask=inside))
    for part in tl.static_range(in_byte):
        value = _value(packed >> (part * bits), bits, exponent_bits) * factor
        place = row * row_stride + (byte * in_byte + part).to(tl.int64) * column_stride
        tl.store(target + place, value.to(target.dtype.element_ty), mask=inside)


@triton.jit
def _value(code: tl.tensor, bits: tl.constexpr, exponent_bits: tl.constexpr) -> tl.tensor:
    """Read the low bits as an fp16 with their mantissa in place, and correct for the exponent's bias."""
    magnitude, sign = code & ((1 << (bits - 1)) - 1), (code >> (bits - 1)) & 1
    half = ((sign << 15) | (magnitude << (11 - bits + exponent_bits))).to(tl.int16).to(tl.float16, bitcast=True)
    value = half.to(tl.float32) * (1 << (16 - (1 << (exponent_bits - 1))))
    if exponent_bits == 4:  # it has no infinity, and one NaN
        value = tl.where(magnitude == 127, float("nan"), value)
    return value


@triton.jit
def _factor(scale: tl.tensor) -> tl.tensor:
    if scale.dtype == tl.uint8:  # an fp32's exponent, but 0 stands for 2^-127 and 255 for NaN
        exponent = scale.to(tl.int32)
        scale = ((exponent << 23) | tl.where((exponent == 0) | (exponent == 255), 1 << 22, 0)).to(
            tl.float32, bitcast=True
        )
    return scale
