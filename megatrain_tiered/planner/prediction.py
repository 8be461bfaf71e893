"""A steady step of a run that is fitted to its machine: its time, its traffic, and the batch that hides the disk."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from megatrain_tiered.cache.simulation import Sample
from megatrain_tiered.common.counters import Traffic
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.planner.costs import Architecture, Costs
from megatrain_tiered.planner.fitting import Fitting, fit_into, fits_gpu, with_batch
from megatrain_tiered.planner.simulator import DISK_EFFICIENCY, StepSimulator, Timing, record
from megatrain_tiered.planner.survey import Survey
from megatrain_tiered.planner.target import Target
from megatrain_tiered.sizing.workload import Workload

HIDDEN_SHARE = 0.05  # of a step, that may go to waiting for a disk that counts as hidden
_MOST_HIDING_TOKENS = 1 << 25  # of one rank
_TRIES, _MOST_TRIED_CHUNKS = 2, 25_000  # of activations; a step with more takes seconds to simulate
_NEAR = 1.25  # within which a batch that was tried is named, and not an estimate
_NEGLIGIBLE_SHARE = 0.01  # of memory
_DEEP = 3  # from this weight of a sample, the GPU holds little of the state and fitting a run takes seconds


class Step(NamedTuple):
    """A predicted step of one rank."""

    micro_batches: list[MicroBatch]
    passes: int
    weight: float  # of the sample
    traffic: Traffic
    timing: Timing
    disk_wait_seconds: float  # what a disk that took no time would save

    @property
    def hides_disk(self) -> bool:
        return self.disk_wait_seconds <= HIDDEN_SHARE * self.timing.seconds

    @property
    def tokens(self) -> int:
        return sum(int(batch.lengths.sum()) for batch in self.micro_batches)


@dataclass(frozen=True)
class Prediction:
    workload: Workload
    architecture: Architecture
    survey: Survey
    target: Target
    fitting: Fitting

    @property
    def rows(self) -> int:
        return min(self.workload.rows, math.ceil(len(self.workload.lengths[0]) / self.workload.scheduler.ranks))

    @cached_property
    def step(self) -> Step:
        return self._step(self._typical(self.rows, self.workload, self.fitting), self.fitting)

    def hiding_rows(self) -> int | None:
        """Return the rows for each rank that hide the disk: 0 if a step needs none, None if no number does.

        More rows bring more compute to hide it behind. Failing that, fewer leave more memory to the state.
        """
        if not self.step.traffic.disk_bytes:
            return 0
        more = self._fewest_hiding_rows()
        if self.step.hides_disk or (more and more > self.rows and self.fits(more)):
            return more
        return self._most_hiding_rows_below() or more

    def fits(self, rows: int) -> bool:
        """Whether the GPU has room for a step of so many rows for each rank."""
        return fits_gpu(self._with_rows(rows), self.fitting.resources, {})

    def _most_hiding_rows_below(self) -> int | None:
        placement, chunk_bytes = self.fitting.placement, self.workload.scheduler.chunk_bytes
        if placement.useful_slots * chunk_bytes - self.rows * self._row_bytes > 2 * self._memory_bytes:
            return None  # the state alone keeps the disk busy
        rows = too_many = self.rows
        while rows == self.rows or not self.step_of(rows).hides_disk:
            if rows == 1 or rows * self._row_bytes < _NEGLIGIBLE_SHARE * self._memory_bytes:
                return None
            rows, too_many = rows // 2, rows
        for _ in range(_TRIES):
            between = (rows + too_many) // 2
            hides = self.step_of(between).hides_disk
            rows, too_many = (between, too_many) if hides else (rows, between)
        return rows

    def _fewest_hiding_rows(self) -> int | None:
        rows, step, too_few, enough = self.rows, self.step, 0, math.inf
        for tries_left in range(_TRIES, -1, -1):
            too_few, enough = (too_few, rows) if step.hides_disk else (rows, enough)
            estimate = min(self._extrapolated(rows, step), enough)
            if estimate <= too_few and enough < math.inf:
                estimate = math.ceil((too_few + enough) / 2)
            dear = estimate * self._row_bytes > _MOST_TRIED_CHUNKS * self.workload.scheduler.chunk_bytes
            if dear or not tries_left or abs(estimate - rows) <= 0.03 * rows:
                break
            rows = int(estimate)
            step = self.step_of(rows)
        if estimate == math.inf:
            return None
        return int(enough if enough <= _NEAR * estimate else estimate)

    @cached_property
    def _memory_bytes(self) -> int:
        """The memory that the state and the activations share."""
        batch_plan, placement = self.fitting.batch_plan, self.fitting.placement
        on_gpu_bytes = max(0, placement.gpu_bytes - batch_plan.device_bytes)
        return placement.slots * self.workload.scheduler.chunk_bytes + placement.host_tier.nbytes + on_gpu_bytes

    @cached_property
    def _row_bytes(self) -> float:
        """The bytes of one row's activations that wait for backward."""
        plan, saved = self.fitting.batch_plan, max(1, len(self.workload.scheduler.backward_layers) - 1)
        tokens = sum(batch.input_ids.size for batch in self.step.micro_batches) / self.rows
        return saved * tokens * (plan.sizes.step_bytes + plan.sizes.attention_bytes) / plan.step_tokens

    def _extrapolated(self, rows: int, step: Step) -> float:
        """Estimate the fewest rows that hide the disk, from a step of `rows`.

        Each stage's turn must hide its own misses.

        Compute grows with the rows. So do activations, which first push more layers' state out of memory, and then go
        to the disk themselves.
        """
        timing, memory_bytes = step.timing, self._memory_bytes
        useful_bytes = self.fitting.placement.useful_slots * self.workload.scheduler.chunk_bytes
        tried = np.unique(np.geomspace(1, max(rows, _MOST_HIDING_TOKENS * rows / step.tokens), 1000).round())
        held_bytes, now_held_bytes = (np.minimum(each * self._row_bytes, memory_bytes) for each in (tried, rows))
        spilled_bytes = (tried - rows) * self._row_bytes - (held_bytes - now_held_bytes)
        displaced = np.clip((held_bytes - now_held_bytes) / max(memory_bytes, useful_bytes), 0, 1)
        rates = DISK_EFFICIENCY * np.array(
            [self.target.write_bytes_per_second, self.target.speeds.disk_bytes_per_second]
        )
        turns = len(timing.disk)
        spilling = 2 / turns / rates[2 * np.arange(turns) // turns]  # forward writes them, and backward reads them
        computing = np.outer(tried / rows, timing.computing)
        slack = computing - np.outer(spilled_bytes, spilling)
        disks = timing.disk, timing.state_bytes * (1 / rates).mean()
        as_now, uncached = (np.maximum(0, disk - slack).sum(1) for disk in disks)
        uneven = max(0, step.disk_wait_seconds - np.maximum(0, timing.disk - timing.computing).sum())  # within turns
        waiting = uneven + np.minimum(as_now + displaced * uncached, np.maximum(as_now, uncached))
        hidden = tried[waiting <= HIDDEN_SHARE * (waiting + computing.sum(1))]
        return hidden[0] if len(hidden) else math.inf

    def costs(self, micro_batches: list[MicroBatch], fitting: Fitting) -> Costs:
        return Costs(self.workload, self.architecture, fitting.batch_plan, micro_batches, self.target)

    def step_of(self, rows: int) -> Step:
        """Predict a step with another number of rows for each rank."""
        if self.step.weight >= _DEEP:
            return self._step(self.fitting.batch_plan.grouping.split(self.survey.typical(rows)), self.fitting)
        fitting = fit_into(workload := self._with_rows(rows), self.fitting.resources, {})
        return self._step(self._typical(rows, workload, fitting), fitting)

    def _typical(self, count: int, workload: Workload, fitting: Fitting) -> list[MicroBatch]:
        """Make up an average step. In a run of very few, that can exceed the fullest, and then loses rows."""
        grouping = fitting.batch_plan.grouping
        micro_tokens, step_tokens = grouping.most_tokens(workload.fullest[0], count)
        while True:
            micro_batches = grouping.split(self.survey.typical(count))
            sizes = [batch.input_ids.size for batch in micro_batches]
            if (excess := max(max(sizes) / micro_tokens, sum(sizes) / step_tokens)) <= 1 or count == 1:
                return micro_batches
            count = max(1, int(count / excess))

    def _with_rows(self, rows: int) -> Workload:
        return with_batch(self.workload, rows * self.workload.scheduler.ranks)

    def _step(self, micro_batches: list[MicroBatch], fitting: Fitting) -> Step:
        workload, target, (resources, batch_plan, placement, *_) = self.workload, self.target, fitting
        scheduler = placement.scheduler
        sizes = [batch.input_ids.size * workload.footprint.hidden_bytes for batch in micro_batches]
        attention_bytes = batch_plan.scheduler.attention_bytes * sum(sizes) // batch_plan.sizes.step_bytes
        costs = self.costs(micro_batches, fitting)
        sample = Sample(scheduler, sizes, attention_bytes=attention_bytes, slices=costs.slices)
        moves, traffic = record(sample, placement.slots, workload.options.cache_policy)
        simulator = StepSimulator(
            scheduler=scheduler,
            costs=costs,
            speeds=target.speeds,
            link_bytes_per_second=target.link_bytes_per_second,
            write_bytes_per_second=target.write_bytes_per_second,
            weight=sample.weight,
            on_gpu=target.on_gpu,
            gpu_tier=placement.gpu_tier.offsets,
            cache_on_gpu=resources.io == "gds",
        )
        timing = simulator.time(moves)
        no_disk = replace(target.speeds, disk_bytes_per_second=math.inf)
        instant = replace(simulator, speeds=no_disk, write_bytes_per_second=math.inf).time(moves)
        passes = len(scheduler.pass_lengths(sizes))
        return Step(micro_batches, passes, sample.weight, traffic, timing, max(0.0, timing.seconds - instant.seconds))
