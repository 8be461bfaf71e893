"""The seconds that the device takes for one micro-batch in one stage, from the sizes of the model's tensors.

A layer's time is that of its matrix products, of its attention, and of the memory traffic of everything between them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from megatrain_tiered.common.quantities import ceil_div
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.model.kernel_choice import cudnn_takes
from megatrain_tiered.model.layer_shapes import AttentionShape
from megatrain_tiered.model.skeleton import entry_of
from megatrain_tiered.model.slices import saved_tokens
from megatrain_tiered.model.units import all_units
from megatrain_tiered.planner.target import Target
from megatrain_tiered.sizing.arithmetic import (
    ADAPTER_PASSES,
    EXPERT_PASSES,
    LOGIT_BYTES,
    PASSES,
    Products,
    products_of,
    update_bytes,
    widening_traffic,
)
from megatrain_tiered.sizing.choices import BatchPlan
from megatrain_tiered.sizing.gpus import FLASH_OVER_CUDNN
from megatrain_tiered.sizing.speeds import Speeds
from megatrain_tiered.sizing.workload import Workload

_SCORE_BYTES = 48  # moved in forward for each score that no fused kernel takes care of
_ATTENTION_BACKWARD = 2.5  # times its forward
_SINK_PASSES = 32  # over the queries, for the copies and the scaling around attention with sinks
_CPU_EFFICIENCY = 0.7  # of a step, against trials that reuse their tensors


class Visit(NamedTuple):
    """Seconds for one micro-batch. `backward` includes no recompute."""

    forward: float
    recompute: float
    backward: float


@dataclass(frozen=True)
class Architecture:
    """What the times depend on, besides the `Workload`."""

    attention: Sequence[AttentionShape | None]  # of each layer

    @classmethod
    def of(cls, workload: Workload, config: Any, dtype: torch.dtype, *, fusable: bool) -> "Architecture":
        text, layers = config.get_text_config(), len(workload.plans) - 2
        if workload.attention:
            return cls(workload.attention)
        heads = entry_of(text, "num_attention_heads") or 0
        width = entry_of(text, "head_dim") or text.hidden_size // max(1, heads)
        shape = AttentionShape(heads, heads, width, width, dtype, None, fusable)
        kinds = getattr(text, "layer_types", None) or ["full_attention"] * layers
        return cls([shape if kind in ("full_attention", "sliding_attention") else None for kind in kinds])


class Costs:
    """The device's seconds: `visits[stage][index]` for each micro-batch. The head's whole time is its `forward`."""

    def __init__(
        self,
        workload: Workload,
        architecture: Architecture,
        batch_plan: BatchPlan,
        micro_batches: Sequence[MicroBatch],
        target: Target,
    ) -> None:
        speeds = target.speeds
        if not target.on_gpu:
            speeds = Speeds(**{name: _CPU_EFFICIENCY * rate for name, rate in vars(speeds).items()})
        self._workload, self._batch_plan, self._speeds, self._target = workload, batch_plan, speeds, target
        self._compiled, self._item_bytes = bool(workload.options.torch_compile), workload.scheduler.item_bytes
        self.update_seconds_per_element = update_bytes(workload, self._compiled) / speeds.memory_bytes_per_second
        self.slices = [self._slices(batch) for batch in micro_batches]
        kinds: dict[tuple[Products, AttentionShape | None, bool], list[Visit]] = {}
        self.visits = [[self._embedding(batch) for batch in micro_batches]]
        for plan, shape in zip(workload.plans[1:-1], architecture.attention, strict=False):
            sinks = any("sink" in tensor.name for tensor in plan.unit.tensors)
            kind = products_of(plan, workload.footprint.needless, workload.footprint.expert_share), shape, sinks
            if kind not in kinds:
                kinds[kind] = [self._layer(*kind, batch) for batch in micro_batches]
            self.visits.append(kinds[kind])
        self.visits.append([self._head(batch) for batch in micro_batches])

    def orthogonalising_seconds(self, unit: int) -> float:
        """Estimate Muon's five iterations, each with two products of a matrix's size and one of its shorter side's."""
        sides = [(each.elements, *sorted(each.shape[-2:])) for each in all_units(self._workload.plans)[unit].matrices]
        return (
            sum(10 * elements * short * (2 + short / long) for elements, short, long in sides)
            / self._speeds.matrix_flops
        )

    def widening_seconds(self, stage: int) -> tuple[float, float]:
        """Estimate the widening when the stage begins, and that in each forward, recompute and backward of a visit."""
        plan, seconds = self._workload.plans[stage], self._moving(widening_traffic(self._workload, self._compiled))
        pieced = sum(each.elements for each in plan.experts if self._batch_plan.in_pieces)
        return seconds * (self._workload.scheduler.units[stage].widened - pieced), seconds * pieced

    def _slices(self, batch: MicroBatch) -> int:
        length = batch.input_ids.shape[1]
        return ceil_div(length, self._batch_plan.layer_slice_tokens or length)

    def _moving(self, nbytes: float) -> float:
        return nbytes / self._speeds.memory_bytes_per_second

    def _multiplying(self, tokens: int, elements: float) -> float:
        return 2 * tokens * elements / self._speeds.matrix_flops

    def _embedding(self, batch: MicroBatch) -> Visit:
        once = self._moving(4 * batch.input_ids.size * self._workload.footprint.hidden_bytes)
        return Visit(once, once, 3 * once)

    def _head(self, batch: MicroBatch) -> Visit:
        footprint, scheduler, targets = self._workload.footprint, self._workload.scheduler, len(batch.targets)
        elements = footprint.vocabulary * footprint.hidden_bytes // self._item_bytes
        units = [scheduler.units[unit] for unit in scheduler.units_of(scheduler.head)]
        trained = any(unit.trained and (unit.beside is None or unit.elements >= elements) for unit in units)
        weights = (
            ceil_div(targets, self._batch_plan.loss_slice_tokens) * elements * (2 * self._item_bytes + 8 * trained)
        )
        logits = targets * footprint.vocabulary * LOGIT_BYTES[self._compiled]
        scored = self._workload.options.objective != "sft"  # it first needs the log-probabilities alone
        logits += scored * logits // 2
        return Visit(
            (2 + trained + scored) * self._multiplying(targets, elements) + self._moving(weights + logits), 0, 0
        )

    def _layer(self, products: Products, shape: AttentionShape | None, sinks: bool, batch: MicroBatch) -> Visit:
        tokens, (rows, length), size = batch.input_ids.size, batch.input_ids.shape, self._batch_plan.layer_slice_tokens
        slices = self._slices(batch)
        passes = PASSES[self._compiled and slices == 1]
        widths = passes * products.widths + max(passes, EXPERT_PASSES) * products.expert_widths
        widths += ADAPTER_PASSES[self._compiled and slices == 1] * products.adapter_widths
        widths += _SINK_PASSES * shape.heads * shape.key_width if shape and sinks else 0
        between = self._moving(tokens * widths * self._item_bytes)
        weights = self._moving(slices * products.elements * self._item_bytes)
        # With few tokens, a product waits for its weights, or for the fp32 total of their gradient.
        forward = max(self._multiplying(tokens, products.used), weights)
        totals = self._moving(slices * 8 * products.elements * products.trained / max(1.0, products.used))
        # The gradient of experts is first made on its own, and then added.
        adding = self._moving(slices * (8 + 2 * self._item_bytes) * products.trained_experts)
        backward = forward + max(self._multiplying(tokens, products.trained) + adding, totals)
        attending = again = 0.0
        if shape:
            pairs = sum(map(shape.pairs, batch.documents)) if batch.documents else rows * shape.pairs(length)
            attending = again = pairs * self._pair_seconds(shape, sinks, batch)
            if size and slices > 1:
                again *= shape.pairs(length - saved_tokens(length, size, self._batch_plan.swap_from)) / shape.pairs(
                    length
                )
        recompute = forward * (1 - products.needless / max(1.0, products.used))
        return Visit(
            forward + between + attending,
            recompute + between + again,
            backward + 2 * between + _ATTENTION_BACKWARD * attending,
        )

    def _pair_seconds(self, shape: AttentionShape, sinks: bool, batch: MicroBatch) -> float:
        """Estimate the time of attention in forward, for one query and one key."""
        length, size = batch.input_ids.shape[1], self._batch_plan.layer_slice_tokens
        block = min(length, size or length)
        plain = block < length or not (sinks or (shape.window or length) < length)
        flash, rate = self._target.on_gpu and shape.fused(on_gpu=True), self._speeds.attention_flops
        full = block == (size or self._workload.longest) and len(batch.documents or ()) <= 1
        if self._target.cudnn and not (flash and plain and full and cudnn_takes(block, shape.key_width)):
            rate *= FLASH_OVER_CUDNN
        if flash or (shape.fusable and plain):
            return 3 / (1 + _ATTENTION_BACKWARD) * shape.pair_flops / rate
        return shape.pair_flops / self._speeds.matrix_flops + self._moving(_SCORE_BYTES * shape.heads)
