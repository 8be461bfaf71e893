"""A peer's model, its group of one rank, and its timed steps."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.speed.cases import Case
from benchmarks.speed.peers.batches import Batch, micro_batch_size, micro_batches
from benchmarks.speed.steps import Duration, Result, summary
from benchmarks.speed.workloads import LORA_RANK, Model, Workload
from megatrain_tiered.common.hardware import choose_device

Step = Callable[[Sequence[Batch]], torch.Tensor]  # from the micro-batches to their mean loss, with the update


def set_up(case: Case) -> torch.device:
    torch.backends.cuda.enable_cudnn_sdp(case.settings["cudnn"])  # it plans anew for each shape of a micro-batch
    return choose_device("auto")


def build_model(model: Model, dtype: torch.dtype, **implementations: str) -> Any:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**model.config())
    return AutoModelForCausalLM.from_config(config, dtype=dtype, **{"attn_implementation": "sdpa"} | implementations)


def compile_layers(model: Any, *, dynamic: bool) -> None:
    """Each layer's `forward` and not the module, so that FSDP's hooks stay outside the graph."""
    # Newer transformers checkpoint inside it, and set a context variable there, which would leave it uncompiled.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    for layer in model.model.layers:
        layer.forward = torch.compile(layer.forward, dynamic=dynamic)


def with_lora(model: Any) -> Any:
    """Give the model PEFT's adapters in place, so that it keeps its class. They are fp32, as is PEFT's default."""
    import peft

    return peft.get_peft_model(
        model, peft.LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear")
    ).get_base_model()


def model_of(workload: Workload, dtype: torch.dtype) -> Any:
    if workload.lora:
        return with_lora(model_of(replace(workload, lora=False), torch.bfloat16))
    if not workload.pretrained:
        with choose_device("auto"):  # a CPU takes a minute to draw the random weights
            return build_model(workload.model, dtype).cpu()
    source = workload.given.source
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype, attn_implementation="sdpa", use_cache=False)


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


class Stopwatch:
    """What the GPU held only while the model was built is not counted. Disk bytes are the kernel's count."""

    def __init__(self, case: Case, duration: Duration, device: torch.device) -> None:
        self._case, self._duration, self._on_gpu = case, duration, device.type == "cuda"
        self.steps: list[Result] = []

    @property
    def is_over(self) -> bool:
        return self._duration.is_over(self.steps[self._case.settings["warm_steps"] :])

    def start(self) -> None:
        if self._on_gpu and not self.steps:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self._before, self._start = psutil.Process().io_counters(), time.perf_counter()

    def stop(self, loss: float) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()
        seconds, after = time.perf_counter() - self._start, psutil.Process().io_counters()
        if not math.isfinite(loss):
            raise ValueError(f"the loss of step {len(self.steps) + 1} is {loss}")
        self.steps.append(
            {
                "seconds": seconds,
                "loss": loss,
                "disk_read_bytes": after.read_bytes - self._before.read_bytes,
                "disk_write_bytes": after.write_bytes - self._before.write_bytes,
                "peak_gpu_bytes": torch.cuda.max_memory_reserved() if self._on_gpu else 0,
                "peak_gpu_allocated_bytes": torch.cuda.max_memory_allocated() if self._on_gpu else 0,
            }
        )
        print(self.steps[-1], flush=True)

    def result(self) -> Result:
        workload, count = self._case.workload, self._case.workload.sequences // micro_batch_size(self._case)
        return summary(workload, self.steps, self._case.settings["warm_steps"]) | {"micro_batches": count}


def time_steps(
    case: Case, duration: Duration, device: torch.device, step: Step, *, inputs_on_host: bool = False
) -> Result:
    watch, place = Stopwatch(case, duration, device), "cpu" if inputs_on_host else device
    while not watch.is_over:
        batches = [{key: each[key].to(place) for key in each} for each in micro_batches(case, len(watch.steps))]
        watch.start()
        watch.stop(step(batches).item())
    return watch.result()
