"""A trial of every kind of operation, on weights of zero, before the cache is sized.

CUDA's libraries load their kernels on first use and the compiler makes its own then, into host memory that the cache
must not count on. And a micro-batch that is too large for the GPU fails now.
"""

import logging
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from megatrain_tiered.actions import Dependencies
from megatrain_tiered.common.counters import UPDATE
from megatrain_tiered.common.hardware import release_cached
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.data.dataset import Row, Sequences
from megatrain_tiered.data.records import NOT_TRAINED
from megatrain_tiered.distributed.ranks import ALONE
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.engine.kernels import CompilingError, Kernels, compiled_kernels
from megatrain_tiered.engine.objectives import Objective, RowFunction
from megatrain_tiered.model.kernel_choice import WIDE_SLICES
from megatrain_tiered.model.skeleton import first_line
from megatrain_tiered.optim.optimizer import Segment, Update
from megatrain_tiered.sizing.choices import BatchPlan
from megatrain_tiered.sizing.placement import WarmUpResult
from megatrain_tiered.sizing.workload import Workload

logger = logging.getLogger(__name__)

_UPDATE = Update(count=1, learning_rate=0.0, beta1=0.0, beta2=0.0, epsilon=1.0, weight_decay=0.0, clip_factor=0.5)


class _Trial(RowFunction):
    """Takes the kernels that a function of rows does, on any rows."""

    def __init__(self, drops_out: bool) -> None:
        self.drops_out = drops_out

    def _by_row(
        self, scores: Sequence[torch.Tensor], rows: Sequence[Row], references: torch.Tensor
    ) -> list[torch.Tensor]:
        return [torch.cat(list(scores)).sum()]


def needs_warm_up(device: torch.device, options: TrainOptions) -> bool:
    return device.type == "cuda" or bool(options.torch_compile)


def warm_up(
    compute: Compute, workload: Workload, batch_plan: BatchPlan, dataset: Sequences
) -> tuple[Kernels, WarmUpResult]:
    """Returns the kernels to train with, and what they took."""
    from torch._dynamo.exc import TorchDynamoException

    rows = [dataset[index] for index in workload.fullest[0].example(workload.lengths[0], workload.rows)]
    trials = [rows]
    if size := batch_plan.layer_slice_tokens:
        # One slice runs whole, and a few take all the kernels that a hundred would.
        trials = [[_beginning(row, slices * size) for row in rows] for slices in (1, WIDE_SLICES + 1)]
    batches = [max(batch_plan.grouping.split(each), key=lambda batch: batch.input_ids.size) for each in trials]
    # The caller's own function is not called on weights of zero.
    plain = not isinstance(compute.objective, RowFunction)
    compute = replace(compute, objective=Objective() if plain else _Trial(compute.objective.drops_out))
    if workload.options.torch_compile:
        logger.info("Compiling, which can take minutes the first time. --no-torch-compile skips it.")
        start, kernels = time.perf_counter(), compiled_kernels(compute.staged, compute.kernels)
        try:
            tried = _try_out(replace(compute, kernels=kernels, ranks=ALONE), workload, batches)
        except (TorchDynamoException, CompilingError) as error:
            logger.warning("Compiling failed, so this run is not compiled and is slower: %s.", first_line(error))
        else:
            logger.info("Compiled in %.0f s.", time.perf_counter() - start)
            return kernels, tried
    return compute.kernels, _try_out(replace(compute, ranks=ALONE), workload, batches)


def _beginning(row: Row, tokens: int) -> Row:
    """Cut a row to its first tokens, and train on all of them, since its own targets may come later."""
    ends = np.unique(np.minimum(np.cumsum(row.document_lengths), tokens))
    labels = row.input_ids[:tokens].copy()
    labels[ends[:-1]] = NOT_TRAINED  # a document's first token is no target of the one before
    return Row(
        row.input_ids[:tokens],
        labels,
        tuple(np.diff(ends, prepend=0).tolist()),
        row.weights[: len(ends)],
        row.paired and len(ends) == 2,
    )


def _try_out(compute: Compute, workload: Workload, batches: list[MicroBatch]) -> WarmUpResult:
    streams, head, planes = compute.streams, len(workload.plans) - 1, compute.buffers.stagings[0].planes
    stages = [
        0,
        *{(plan.kind, plan.trained_parameters): stage for stage, plan in enumerate(workload.plans[1:-1], 1)}.values(),
    ]
    streams.synchronize()  # the buffers were filled on the default stream
    with torch.random.fork_rng([streams.device] if streams.overlapped else []):
        with streams.run(Dependencies(UPDATE), "warm-up"):
            if trains := workload.scheduler.trains:
                compute.kernels.optimizer.apply(_UPDATE, [Segment(0, len(next(iter(planes.values()))), False)], planes)
        for batch in batches:
            (slices,) = compute.begin([batch], seed=(0, 0) if trains else None).slices
            parts = {stage: range(slices if stage else 1) for stage in stages}
            for stage in stages:
                for part in parts[stage]:
                    compute.forward(stage, 0, part)
            compute.head(head, 0)
            for stage in reversed(stages) if trains else ():
                for part in parts[stage]:
                    compute.backward(stage, 0, part)
            compute.end()
        held = [
            _held_bytes(compute, stage, batches[0])
            for stage in stages[1:]
            if trains and streams.overlapped and not batches[1:]
        ]
    streams.take_intervals()
    return WarmUpResult(compute.kernels.compiled, release_cached(streams.device), max(held, default=0.0))


def _held_bytes(compute: Compute, stage: int, batch: MicroBatch) -> float:
    """Measure the GPU memory for each token of a layer that is not to be recomputed."""
    compute.begin([batch], seed=(0, 0))
    compute.forward(0, 0)
    before = torch.cuda.memory_allocated(compute.streams.device)
    compute.forward(stage, 0, hold=True)
    held = torch.cuda.memory_allocated(compute.streams.device) - before
    compute.end()
    return held / batch.input_ids.size
