"""A run: the ceilings, then each case in a process of its own, with a line of JSON as each one ends.

What is not timed overlaps. A model is converted, and DeepSpeed's extensions are compiled, while its layer is timed on
the GPU. The next case's imports and this one's prediction are done while this one starts up.
"""

import json
import shutil
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import megatrain_tiered as mt
from benchmarks.speed import figures, prediction
from benchmarks.speed.cases import FSDP2, INFINITY, NEED_FLOORS, OURS, PLAIN, REFLOW, ZERO3, Case
from benchmarks.speed.steps import Duration, Result
from benchmarks.speed.worker import Failure, Worker
from benchmarks.speed.workloads import Workload
from megatrain_tiered.planning.measure import disk_bytes_per_second

RESULTS, LOG, TRACES = "results.jsonl", "log.txt", "traces.zip"
_DEEPSPEED = (INFINITY, ZERO3, REFLOW)
_JOBS = {
    OURS: "ours:run",
    PLAIN: "peers.pytorch:run_plain",
    FSDP2: "peers.pytorch:run_fsdp2",
    **dict.fromkeys(_DEEPSPEED, "peers.zero:run"),
}


@dataclass(kw_only=True)
class Runner:
    folder: Path
    out: Path
    duration: Duration
    case_seconds: float
    deadline: float  # of the whole run, on the clock of time.monotonic
    chunk_size: str | None
    all_floors: bool
    compiles: bool
    traces: bool
    tiny: bool
    show: Callable[[str], None]

    def __post_init__(self) -> None:
        self._run = datetime.now().isoformat(timespec="milliseconds")
        self._lines: list[Result] = []
        self._machine: Result = {}
        self._layers: dict[Workload, Result] = {}
        self._spare: Worker | None = None
        self._trial_seconds = 0.02 if self.tiny else 1.0

    def run(self, cases: Sequence[Case]) -> list[Result]:
        self.out.mkdir(parents=True, exist_ok=True)
        with ExitStack() as self._stack:
            self._scratch = Path(self._stack.enter_context(TemporaryDirectory(prefix="benchmark-", dir=self.folder)))
            self._log = self._stack.enter_context((self.out / LOG).open("a", buffering=1))
            if not find_spec("deepspeed"):
                for case in (case for case in cases if case.system in _DEEPSPEED):
                    self._record(self._heading(case) | {"error": "DeepSpeed is not installed"})
                cases = [case for case in cases if case.system not in _DEEPSPEED]
            builds = self._start_builds(cases)
            for _, found in groupby(cases, key=lambda case: case.workload.model):
                group = list(found)
                refusal = self._prepare(group, builds) if self._has_time() else None
                for case in group:
                    self._record(self._heading(case) | self._run_case(case, refusal, last=case is cases[-1]))
                shutil.rmtree(self._scratch / "store", ignore_errors=True)
        return self._lines

    def _start_builds(self, cases: Sequence[Case]) -> list[Worker]:
        names = {name for case in cases if case.system in _DEEPSPEED for name in _builders(case)}
        return [self._new_worker().start("peers.zero:build", name) for name in names]

    def _prepare(self, cases: list[Case], builds: list[Worker]) -> str | None:
        """Make the store and measure the ceilings. Returns why there is no store, if that is so."""
        ours, refusal = [case for case in cases if case.system == OURS], None
        trials = {each.workload.trial(): each for each in ours if self.all_floors or each.name in NEED_FLOORS}
        trials = {trial: case for trial, case in trials.items() if trial not in self._layers}
        worker = self._take_worker(another=True) if trials or not self._machine else None
        for trial in trials:
            worker.start("ceilings:layer_alone", trial, self.compiles, self._trial_seconds)
        if ours:
            (self._scratch / "config.json").write_text(json.dumps(ours[0].workload.model.config()))
            try:
                mt.convert(self._scratch, self._scratch / "store", random_init=True, chunk_size=self.chunk_size)
            except Exception as error:  # the peers and the other models can still run
                refusal = f"convert failed: {error}"
        for trial, case in trials.items():
            self._layers[trial] = self._record({"ceiling": f"layer of {case.workload.name}"} | self._result(worker))
        while builds:
            with closing(builds.pop()) as build:
                self._result(build)  # a failure shows again in the cases that need it
        if not self._machine:
            if any("error" in layer for layer in self._layers.values()):  # its process may be beyond use
                worker.close()
                worker = self._take_worker(another=True)
            worker.start("ceilings:machine", self._scratch, self._trial_seconds)
            self._machine = self._record({"ceiling": "machine"} | self._result(worker))
        if worker:
            worker.close()
        return refusal

    def _run_case(self, case: Case, refusal: str | None, *, last: bool) -> Result:
        if not self._has_time():
            return {"error": "the run's time was up before it began"}
        if refusal and case.system == OURS:
            return {"error": refusal}
        start, store = time.monotonic(), self._scratch / "store"
        self._log.write(f"\n== {case.name} {case.tuning}\n")
        # A drive's speed drifts, so a case that waits for it is held to what it does just then.
        disk = self._disk_now(case) if case.needs_disk else {}
        with TemporaryDirectory(dir=self._scratch) as name, closing(self._take_worker(another=not last)) as worker:
            trace = Path(name, "trace.json")
            more = (store, trace if self.traces else None) if case.system == OURS else ()
            predict = partial(prediction.predict, case, store, self._machine, disk) if case.system == OURS else dict
            plan = None if prediction.is_described(self._machine) else predict()  # its trials need a quiet machine
            worker.start(_JOBS[case.system], case, self.duration, Path(name), *more)
            plan = plan or predict()
            result = self._result(worker)
            if trace.exists():
                with zipfile.ZipFile(self.out / TRACES, "a", zipfile.ZIP_DEFLATED) as archive:
                    archive.write(trace, f"{self._run}/{f'{case.name} {case.tuning}'.strip()}.json".replace(":", "-"))
        if case.system == OURS and "error" not in result:
            result |= disk
            result |= self._figures(case, result, plan)
        return result | {"wall_seconds": time.monotonic() - start}

    def _disk_now(self, case: Case) -> Result:
        found, seconds = {}, 8 * self._trial_seconds  # a virtual disk's speed can double from second to second
        if case.settings.get("io") == "gds":  # in a process of its own, since it needs the GPU
            with closing(self._take_worker(another=True)) as worker:
                found = self._result(worker.start("ceilings:disk_through_gds", self._scratch, seconds))
            found.pop("error", None)  # the case meets it too
        return found | {"disk_bytes_per_second": disk_bytes_per_second([self._scratch], seconds=seconds)}

    def _figures(self, case: Case, result: Result, plan: Result) -> Result:
        found, layer = figures.against_budgets(case, result), self._layers.get(case.workload.trial(), {})
        if "speeds" in self._machine and "token_seconds" in layer:
            found |= figures.against_ceilings(case, result, self._machine, layer)
        return found | prediction.against_plan(result, plan)

    def _heading(self, case: Case) -> Result:
        names = {"case": case.name, "system": case.system, "workload": case.workload.name}
        changes = {"tuning": case.tuning, "chunk_size": self.chunk_size, "tiny": self.tiny}
        return names | {"settings": dict(case.settings)} | changes

    def _record(self, line: Result) -> Result:
        line = line | {"run": self._run}
        self._lines.append(line)
        with (self.out / RESULTS).open("a") as file:
            file.write(json.dumps(line) + "\n")
        self.show(json.dumps(_rounded(line), separators=(",", ":")))
        return line

    def _has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def _new_worker(self) -> Worker:
        return self._stack.enter_context(closing(Worker(self._log)))

    def _take_worker(self, *, another: bool) -> Worker:
        worker, self._spare = self._spare or self._new_worker(), self._new_worker() if another else None
        return worker

    def _result(self, worker: Worker) -> Result:
        try:
            return worker.result(min(self.deadline, time.monotonic() + self.case_seconds)) or {}
        except Failure as failure:
            return {"error": str(failure)}


def _builders(case: Case) -> list[str]:
    """The C++ extensions that a DeepSpeed case would otherwise compile one after the other."""
    adam = "ReflowCPUAdamBuilder" if case.system == REFLOW else "CPUAdamBuilder"
    on_disk = case.system == INFINITY
    others = {"AsyncIOBuilder": on_disk, "PinMemoryBuilder": on_disk or case.settings["pin"] == "native"}
    return [adam, *(name for name, needed in others.items() if needed)]


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.4g}") if isinstance(value, float) else value
