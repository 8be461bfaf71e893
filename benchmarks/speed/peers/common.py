"""A peer's model, its group of one rank, and its timed steps."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.cases import Case
from benchmarks.speed.steps import Duration, Result, summary
from benchmarks.speed.workloads import Model

Step = Callable[[Sequence[torch.Tensor]], torch.Tensor]  # from the micro-batches to their mean loss, with the update


def build_model(model: Model, dtype: torch.dtype, **implementations: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**model.config())
    return AutoModelForCausalLM.from_config(config, dtype=dtype, **{"attn_implementation": "sdpa"} | implementations)


@contextmanager
def one_rank(device: torch.device, scratch: Path) -> Iterator[str]:
    """Yields the backend. The rendezvous is a file, and the backends listen on loopback only."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1", MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_RAS_ENABLE="0")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    torch.distributed.init_process_group(backend, (scratch / "rendezvous").as_uri(), rank=0, world_size=1)
    try:
        yield backend
    finally:
        torch.distributed.destroy_process_group()


def micro_batch_size(case: Case) -> int:
    """Micro-batches are of one size, so that the mean of their losses is the step's."""
    return math.gcd(case.settings["micro_batch_size"], case.workload.sequences)


def time_steps(case: Case, duration: Duration, device: torch.device, step: Step) -> Result:
    """What the GPU held only while the model was built is not counted. Disk bytes are the kernel's count."""
    on_gpu, warm_steps, process = device.type == "cuda", case.settings["warm_steps"], psutil.Process()
    micro_batches = torch.from_numpy(case.workload.rows()).to(device).split(micro_batch_size(case))
    if on_gpu:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    steps: list[Result] = []
    while not duration.is_over(steps[warm_steps:]):
        before, start = process.io_counters(), time.perf_counter()
        loss = step(micro_batches).item()
        if on_gpu:
            torch.cuda.synchronize()
        seconds, after = time.perf_counter() - start, process.io_counters()
        if not math.isfinite(loss):
            raise ValueError(f"the loss of step {len(steps) + 1} is {loss}")
        steps.append(
            {
                "seconds": seconds,
                "loss": loss,
                "disk_read_bytes": after.read_bytes - before.read_bytes,
                "disk_write_bytes": after.write_bytes - before.write_bytes,
                "peak_gpu_bytes": torch.cuda.max_memory_reserved() if on_gpu else 0,
                "peak_gpu_allocated_bytes": torch.cuda.max_memory_allocated() if on_gpu else 0,
            }
        )
        print(steps[-1], flush=True)
    return summary(case.workload, steps, warm_steps) | {"micro_batches": len(micro_batches)}
