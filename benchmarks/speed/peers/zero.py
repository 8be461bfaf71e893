"""DeepSpeed's ZeRO stage 3, with parameters and optimizer on the disk (ZeRO-Infinity) or in RAM (also with ReFlow)."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import HfDeepSpeedConfig

from benchmarks.speed.cases import INFINITY, REFLOW, Case
from benchmarks.speed.peers.batches import Batch, micro_batch_size
from benchmarks.speed.peers.common import build_model, one_rank, set_up, time_steps
from benchmarks.speed.steps import Duration, Result
from benchmarks.speed.workloads import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY


def build(builder: str) -> None:
    os.nice(10)  # a layer is being timed meanwhile
    extension = getattr(_deepspeed().ops.op_builder, builder)()
    with suppress(ImportError):  # the disk's is built by then, and needs another that `load` would have built first
        extension.jit_load(False)


def config(case: Case, folder: Path) -> dict[str, Any]:
    model, settings, sequences = case.workload.model, case.settings, micro_batch_size(case)
    mlp = model.hidden * model.intermediate
    largest = max(mlp, model.head_parameters, model.hidden**2)
    parameters: dict[str, Any] = {"device": "cpu", "pin_memory": True}
    optimizer, extra = dict(parameters), {}
    if case.system == INFINITY:
        on_disk = {"device": "nvme", "nvme_path": str(folder)}
        buffers = {"buffer_count": settings["parameter_buffers"], "buffer_size": largest + (1 << 20)}
        parameters |= on_disk | buffers | {"max_in_cpu": 0}
        # Four buffers for each of the sub-groups that are being read, updated and written.
        optimizer |= on_disk | {"buffer_count": 12, "pipeline_read": True, "pipeline_write": True}
        extra["aio"] = {
            "block_size": settings["aio_block_bytes"],
            "queue_depth": settings["aio_depth"],
            "intra_op_parallelism": settings["aio_threads"],
            "single_submit": False,
            "overlap_events": True,
        }
    return extra | {
        "train_micro_batch_size_per_gpu": sequences,
        "gradient_accumulation_steps": case.workload.sequences // sequences,
        "gradient_clipping": MAX_GRAD_NORM,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": LEARNING_RATE, "weight_decay": WEIGHT_DECAY}},
        "zero_optimization": {
            "stage": 3,
            "offload_param": parameters,
            "offload_optimizer": optimizer,
            "overlap_comm": True,
            "contiguous_gradients": True,
            "sub_group_size": settings["sub_group_size"],
            "reduce_bucket_size": max(largest, 3 * mlp),
            "stage3_prefetch_bucket_size": 3 * mlp,
            "stage3_max_live_parameters": 2 * largest + 6 * mlp,
            "stage3_max_reuse_distance": 6 * mlp,
            "stage3_param_persistence_threshold": 10 * model.hidden,
            **({"reflow": {}} if case.system == REFLOW else {}),
        },
        "steps_per_print": 10**9,
    }


def run(case: Case, duration: Duration, scratch: Path) -> Result:
    os.environ["DS_PIN_MEMORY_BACKEND"] = case.settings["pin"]
    deepspeed, device, settings = _deepspeed(), set_up(case), config(case, scratch)
    if case.system == REFLOW and device.type != "cuda":
        raise ValueError("ReFlow needs a GPU's streams")
    with one_rank(device, scratch) as backend:
        deepspeed.init_distributed(backend, auto_mpi_discovery=False)
        _partitioning = HfDeepSpeedConfig(settings)  # while it lives, transformers builds models under zero.Init
        model = build_model(case.workload.model, torch.bfloat16).train()
        if case.settings["recompute"]:
            model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": True})
        engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=settings)[0]

        def step(micro_batches: Sequence[Batch]) -> torch.Tensor:
            losses = []
            for batch in micro_batches:
                loss = engine(**batch).loss
                engine.backward(loss)
                losses.append(loss.detach())
                del loss
                engine.step()
            return torch.stack(losses).mean()

        return time_steps(case, duration, device, step) | {"deepspeed": deepspeed.__version__}


def _deepspeed() -> Any:
    os.environ["DS_ACCELERATOR"] = "cuda" if torch.cuda.is_available() else "cpu"
    import deepspeed

    if not torch.cuda.is_available():  # so that the benchmark itself can be tested
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # of no use to one rank, and slow to compile
    return deepspeed
