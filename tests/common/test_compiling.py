import pytest
import torch
from torch._inductor.utils import fresh_cache

from megatrain_tiered.common.compiling import compiled


@pytest.mark.gpu
def test_a_new_kernel_that_works_in_place_pins_no_host_memory():
    values = torch.ones(1 << 26, device="cuda")
    torch.cuda.reset_peak_memory_stats()  # PyTorch would time it on a copy on the GPU, if that made no new peak
    before = torch.cuda.host_memory_stats()["allocated_bytes.current"]
    with fresh_cache(), torch.no_grad():
        compiled(lambda each: each.mul_(2).add_(1))(values)
    assert torch.cuda.host_memory_stats()["allocated_bytes.current"] == before
    assert values.unique().tolist() == [3]  # last, since reading a number from the GPU pins a few bytes itself
