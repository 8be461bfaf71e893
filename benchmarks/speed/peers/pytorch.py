"""PyTorch's own ways: everything on the GPU in bf16, and FSDP2 with fp32 masters and the update on the CPU."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard

from benchmarks.speed.cases import Case
from benchmarks.speed.peers.batches import Batch
from benchmarks.speed.peers.common import Step, build_model, compile_layers, one_rank, set_up, time_steps
from benchmarks.speed.steps import Duration, Result
from benchmarks.speed.workloads import LEARNING_RATE, MAX_GRAD_NORM, WEIGHT_DECAY
from megatrain_tiered.optim.optimizer import clip_factor


def run_plain(case: Case, duration: Duration, scratch: Path) -> Result:
    device = set_up(case)
    model = _model(case, torch.bfloat16, device)
    step = _step(model, lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM))
    return time_steps(case, duration, device, step)


def run_fsdp2(case: Case, duration: Duration, scratch: Path) -> Result:
    device = set_up(case)
    with one_rank(device, scratch):
        model = _model(case, torch.float32, device)
        policies: dict[str, Any] = {
            "mesh": init_device_mesh(device.type, (1,)),
            "mp_policy": MixedPrecisionPolicy(param_dtype=torch.bfloat16),
            "offload_policy": CPUOffloadPolicy(pin_memory=device.type == "cuda"),
        }
        layers = list(model.model.layers)
        for module in (*layers, model):
            fully_shard(module, **policies)
        for layer, following in pairwise(layers):
            layer.set_modules_to_forward_prefetch([following])
        step = _step(model, lambda: clip_on_cpu([each.grad.to_local() for each in model.parameters()], MAX_GRAD_NORM))
        return time_steps(case, duration, device, step)


@torch.no_grad()
def clip_on_cpu(gradients: Sequence[torch.Tensor], most_norm: float) -> None:
    """As clip_grad_norm_ does, but taking the norm by rows, which the CPU's threads can share."""
    norm = torch.cat([torch.linalg.vector_norm(each, dim=-1).flatten() for each in gradients]).norm().item()
    if (factor := clip_factor(norm, most_norm)) < 1:
        for each in gradients:
            each.mul_(factor)


def _model(case: Case, dtype: torch.dtype, device: torch.device) -> Any:
    with device:
        model = build_model(case.workload.model, dtype).train()
    if case.settings["recompute"]:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    if case.settings["torch_compile"]:
        compile_layers(model, dynamic=False)
    return model


def _step(model: Any, clip: Callable[[], object]) -> Step:
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step(micro_batches: Sequence[Batch]) -> torch.Tensor:
        losses = []
        for batch in micro_batches:
            loss = model(**batch).loss
            (loss / len(micro_batches)).backward()
            losses.append(loss.detach())
        clip()
        optimizer.step()
        optimizer.zero_grad()
        return torch.stack(losses).mean()

    return step
