"""What `plan` says of one of our cases, and how far that is from what was measured."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.speed.cases import CASES, OURS, Case
from benchmarks.speed.ours import train_options
from benchmarks.speed.steps import Result
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.planner.plan import predict as predict_run
from megatrain_tiered.planner.subject import Subject
from megatrain_tiered.planner.target import Description
from megatrain_tiered.sizing.gpus import find_gpu
from megatrain_tiered.sizing.speeds import Speeds

PREDICTED = {"step_seconds": "step_seconds", "host_bytes": "peak_host_bytes", "gpu_bytes": "peak_gpu_bytes"}
"""The planner's figures, and the measured ones that they predict."""


def is_described(machine: Result) -> bool:
    """Whether `plan` knows the GPU by name. It then needs no trials, so it can run beside a case, or elsewhere."""
    return "speeds" in machine and find_gpu(machine["device"]) is not None


def predict(case: Case, source: Path, machine: Result, trials: Result) -> Result:
    """`trials` has the disk's speeds that were measured for this case, if any were."""
    try:
        options = TrainOptions.from_mapping({"host_memory": machine["host_bytes"]} | train_options(case))
        gpu, rates = find_gpu(machine["device"]), machine["speeds"] | trials
        disk = rates.get("gds_bytes_per_second", rates["disk_bytes_per_second"])
        described, given = Description(gpu, round(disk), gpus=1), case.workload.given
        _, found = predict_run(
            Subject.open(source, options, keep_quantized=case.workload.model.mxfp4),
            options,
            described,
            given and given.file,
        )
        if gpu:  # as `plan` would have measured it there: the same GPU has a slower PCIe link in some machines
            speeds = Speeds(**machine["speeds"] | {"disk_bytes_per_second": disk})
            found = replace(found, target=replace(found.target, speeds=speeds))
        placed, seconds = found.fitting.placement, found.step.timing.seconds
    except Exception as error:  # the measurement is worth having without it
        return {"error": f"{type(error).__name__}: {error}"}
    return {"step_seconds": seconds, "host_bytes": placed.host_bytes, "gpu_bytes": placed.gpu_bytes}


def against_plan(result: Result, plan: Result) -> Result:
    """An error is positive where the planner says more than was measured."""
    if "error" in plan:
        return {"warnings": [*result["warnings"], f"There is no prediction. {plan['error']}"]}
    errors = {key: plan[key] / result[measured] - 1 for key, measured in PREDICTED.items() if result[measured]}
    return {"plan": plan, "plan_error": errors}


def plan_holds(errors: dict[str, float]) -> bool:
    """Time within 15%, and memory within 10% and never under."""
    return all(abs(error) <= 0.15 if key == "step_seconds" else 0 <= error <= 0.1 for key, error in errors.items())


def replanned(lines: Sequence[Result]) -> list[Result]:
    """With the predictions of today's planner, for the results from a GPU that it knows."""
    machines = {line["run"]: line for line in lines if is_described(line)}

    def again(result: Result) -> Result:
        case = replace(CASES[result["case"]], settings=result["settings"])
        with TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(case.workload.model.config()))
            plan = predict(case, Path(folder), machines[result["run"]], result)
        return {key: each for key, each in result.items() if not key.startswith("plan")} | against_plan(result, plan)

    def applies(line: Result) -> bool:
        if line.get("system") != OURS or "error" in line or CASES[line["case"]].workload.chats:  # those need their data
            return False
        return line["run"] in machines and not (line["tiny"] or line["chunk_size"])

    return [again(line) if applies(line) else line for line in lines]
