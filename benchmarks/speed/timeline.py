"""The decoder layers' part of a step, read from its timeline."""

from collections.abc import Sequence

from megatrain_tiered.counters import COMPUTE, DISK_WAIT, DOWNLOAD, RESTORE, SAVE, UPDATE, UPLOAD, Interval

_STEP_TRACKS = (COMPUTE, UPDATE, UPLOAD, DOWNLOAD, SAVE, RESTORE, DISK_WAIT)  # the others are the disk's threads
_LAYER, _HEAD = "layer-", "head"


def layer_seconds(intervals: Sequence[Interval]) -> float:
    """From the first wait, copy or update for a layer to the last, less the head's compute and the waits before it."""
    layers = [each for each in intervals if each.track in _STEP_TRACKS and each.label.startswith(_LAYER)]
    start, stop = min(each.start for each in layers), max(each.stop for each in layers)
    seconds, reached = stop - start, start
    for each in sorted((each for each in intervals if each.track == COMPUTE), key=lambda each: each.stop):
        if each.label.startswith(_HEAD):
            seconds -= each.stop - reached
        reached = max(reached, each.stop)
    return seconds


def layer_request_share(intervals: Sequence[Interval]) -> float | None:
    """The share of the disk's requests that were for layers. The cache may have left other units there instead."""
    requests = [_LAYER in each.label for each in intervals if each.track not in _STEP_TRACKS]
    return sum(requests) / len(requests) if requests else None
