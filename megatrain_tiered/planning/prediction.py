"""A steady step of a run that is fitted to its machine: its time, its traffic, and the batch that hides the disk."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from megatrain_tiered.cache.simulation import Sample
from megatrain_tiered.counters import Traffic
from megatrain_tiered.data.batches import MicroBatch
from megatrain_tiered.planning.costs import Architecture, Costs
from megatrain_tiered.planning.fitting import Fitting, fit_into, with_batch
from megatrain_tiered.planning.survey import Survey
from megatrain_tiered.planning.target import Target
from megatrain_tiered.planning.walk import Timing, Walk, record
from megatrain_tiered.planning.work import Work

_MOST_HIDING_TOKENS = 1 << 23  # of one rank
_TRIES = 3
_DEEP = 3  # from this weight of a sample, the GPU holds little of the state and fitting a run takes seconds


class Step(NamedTuple):
    """Of one rank."""

    micro_batches: list[MicroBatch]
    weight: float  # of the sample
    traffic: Traffic
    timing: Timing
    disk_wait_seconds: float  # what a disk that took no time would save

    @property
    def tokens(self) -> int:
        return sum(int(batch.lengths.sum()) for batch in self.micro_batches)


@dataclass(frozen=True)
class Prediction:
    work: Work
    architecture: Architecture
    survey: Survey
    target: Target
    fitting: Fitting

    @property
    def rows(self) -> int:
        return min(self.work.rows, math.ceil(len(self.survey.lengths) / self.work.scheduler.ranks))

    @cached_property
    def step(self) -> Step:
        return self._step(self.rows, self.fitting)

    def hiding_rows(self) -> int | None:
        """The rows for each rank with which forward and backward each compute for as long as the disk works in them.

        It is 0 if a step needs no disk, and None if activations fill the disk as fast as more rows could hide it. Both
        times grow about linearly with the rows, so a few tries find it.
        """
        if not self.step.traffic.disk_bytes:
            return 0
        most = max(self.rows, _MOST_HIDING_TOKENS * self.rows // self.step.tokens)
        rows, timing = self.rows, self.step.timing
        estimate = max(rows * disk / computing for disk, computing in zip(timing.disk, timing.computing, strict=True))
        enough = rows if estimate <= rows else math.inf  # the fewest that were tried, and hid it
        for _ in range(_TRIES):
            trial = math.ceil(max(1, min(estimate, enough, most)))
            if abs(trial - rows) <= 0.02 * rows:
                break
            tried = self._step(trial, self._fitting_for(trial)).timing
            enough = trial if max(_excess(tried)) <= 0 else enough
            crossings = map(_crossing, [(rows, trial)] * 2, zip(_excess(timing), _excess(tried), strict=True))
            estimate, rows, timing = max(crossings), trial, tried
        found = max(1, min(estimate, enough))
        return math.ceil(found) if found <= most else None

    def _fitting_for(self, rows: int) -> Fitting:
        if self.step.weight >= _DEEP:
            return self.fitting
        return fit_into(with_batch(self.work, rows * self.work.scheduler.ranks), self.fitting.room, {})

    def _step(self, rows: int, fitting: Fitting) -> Step:
        work, target, (room, shaping, placement, _) = self.work, self.target, fitting
        micro_batches, scheduler = shaping.grouping.split(self.survey.typical(rows)), placement.scheduler
        sizes = [batch.input_ids.size * work.footprint.hidden_bytes for batch in micro_batches]
        memo_bytes = scheduler.memo_bytes * sum(sizes) // shaping.sizes.hidden_bytes
        sample = Sample(scheduler, sizes, memo_bytes=memo_bytes)
        moves, traffic = record(sample, placement.slots, work.options.cache_policy)
        walk = Walk(
            scheduler=scheduler,
            costs=Costs(work, self.architecture, shaping, micro_batches, target.speeds, on_gpu=target.on_gpu),
            speeds=target.speeds,
            link_bytes_per_second=target.link_bytes_per_second,
            weight=sample.weight,
            on_gpu=target.on_gpu,
            gpu_tier=placement.gpu_tier.offsets,
            cache_on_gpu=room.io == "gds",
        )
        timing = walk.time(moves)
        instant = replace(walk, speeds=replace(target.speeds, disk_bytes_per_second=math.inf)).time(moves)
        return Step(micro_batches, sample.weight, traffic, timing, max(0.0, timing.seconds - instant.seconds))


def _excess(timing: Timing) -> list[float]:
    return [disk - computing for disk, computing in zip(timing.disk, timing.computing, strict=True)]


def _crossing(rows: tuple[int, int], excess: tuple[float, float]) -> float:
    """The rows at which the line through two excesses falls to zero."""
    slope = (excess[1] - excess[0]) / (rows[1] - rows[0])
    if slope >= 0:
        return math.inf if max(excess) > 0 else 0.0
    return rows[1] - excess[1] / slope
