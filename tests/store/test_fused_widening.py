import math

import pytest
import torch

from megatrain_tiered.store.layout import MXFP4, Quantisation, Tensor
from megatrain_tiered.store.widening import widen

CASES = {
    "mxfp4": (MXFP4, (5, 96, 200)),
    "blocks": (Quantisation("e4m3", "fp32", (128, 128)), (3, 256, 384)),
    "ragged blocks": (Quantisation("e4m3", "fp32", (24, 48)), (3, 50, 301)),
    "by row": (Quantisation("e5m2", "fp32", (1, 300)), (70, 300)),
    "by tensor": (Quantisation("e4m3", "fp32", (70, 300)), (70, 300)),
    "mxfp8": (Quantisation("e4m3", "e8m0", (1, 32)), (2, 130, 480)),
}


def stored_at_random(kept, shape):
    """Has every code and every scale of one byte, so also infinities, NaN, and values too small to be normal."""
    generator = torch.Generator().manual_seed(0)
    memory = torch.randint(256, (kept.nbytes(shape),), dtype=torch.uint8, generator=generator)
    if kept.scales == "fp32":
        memory[kept.scales_start(shape) :].view(torch.float32).uniform_(1e-4, 1, generator=generator)
    return memory.view(torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("kept", "shape"), CASES.values(), ids=CASES)
def test_the_kernel_gives_the_bits_of_widening_on_the_cpu(kept, shape):
    from megatrain_tiered.store.fused_widening import widen_fused

    tensor, stored = Tensor("weight", shape, "bf16", quantisation=kept), stored_at_random(kept, shape)
    expected = torch.empty(tensor.elements, dtype=torch.bfloat16)
    widen(tensor, stored, expected, 0)
    expected = expected.view(-1, math.prod(shape[-2:]))
    for first in range(len(expected)):
        found = torch.ones(expected[first:].numel() + 64, dtype=torch.bfloat16, device="cuda")
        widen_fused(tensor, stored.cuda(), found[:-64], first)
        wanted = torch.cat([expected[first:].flatten(), expected.new_ones(64)])
        assert found.isnan().cpu().equal(wanted.isnan())
        assert found.cpu().view(torch.int16)[~wanted.isnan()].equal(wanted.view(torch.int16)[~wanted.isnan()])
