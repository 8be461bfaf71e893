"""Results against their targets. A ratio is only ever taken between two cases of one run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from benchmarks.speed.cases import ROWS, Target
from benchmarks.speed.steps import Result


class Verdict(NamedTuple):
    row: str
    target: Target
    result: Result
    against: str | None  # the case that it was compared with
    value: float | None
    outcome: str


def verdicts(results: Sequence[Result]) -> Iterator[Verdict]:
    """One for each target and each result of its case, where the run also had the case to compare with."""
    for row, targets in ROWS.items():
        for target in targets:
            for result in (each for each in results if each["case"] == target.case):
                others = [each for each in results if each["run"] == result["run"] and each["case"] in target.against]
                if not target.against or any(each["case"] == target.against[0] for each in others):
                    yield Verdict(row, target, result, *_judge(target, result, others))


def _judge(target: Target, result: Result, others: list[Result]) -> tuple[str | None, float | None, str]:
    against, value = None, result.get(target.figure)
    if "error" in result:
        return None, None, "failed"
    if target.against:
        others = [each for each in others if "error" not in each]
        if not any(each["case"] == target.against[0] for each in others):
            return target.against[0], None, "peer failed"
        fastest = min(others, key=lambda each: each["step_seconds"])
        against, value = fastest["case"], fastest["step_seconds"] / result["step_seconds"]
    if value is None:
        return against, None, "not measured"
    if (result.get("budget_share") or 0) > 1:
        return against, value, "missed: over a memory cap"
    if target.least is None and target.most is None:
        return against, value, ""
    return against, value, "met" if (target.least or value) <= value <= (target.most or value) else "missed"
