"""A run: the ceilings, then each case in a process of its own, with a line of JSON as each one ends.

What is not timed overlaps. A model is converted, and DeepSpeed's extensions are compiled, while its layer is timed on
the GPU. The next case's imports and this one's prediction are done while this one starts up.
"""

import json
import math
import shutil
import time
import zipfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cache, partial
from importlib.util import find_spec
from itertools import groupby, product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.speed import chats, figures, ours, prediction
from benchmarks.speed.cases import (
    EARLIER,
    FSDP2,
    INFINITY,
    NEED_FLOORS,
    OURS,
    PLAIN,
    REFLOW,
    ROUNDPIPE,
    TIMED_STARTS,
    TRAINER,
    ZERO3,
    Case,
)
from benchmarks.speed.steps import Duration, Result
from benchmarks.speed.worker import Failure, Worker
from benchmarks.speed.workloads import Workload
from megatrain_tiered.sizing.measure import disk_bytes_per_second
from megatrain_tiered.trainer.loading import TOKENS

RESULTS, LOG, TRACES = "results.jsonl", "log.txt", "traces.zip"
_DEEPSPEED = (INFINITY, ZERO3, REFLOW)
_JOBS = {
    **dict.fromkeys((OURS, EARLIER), "ours:run"),
    TRAINER: "peers.trainer:run",
    ROUNDPIPE: "peers.roundpipe:run",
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
    rounds: int
    checkpoint: Path | None
    earlier: Path | None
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
            for case in filter(self._lack, cases):
                self._record(self._heading(case, 1) | {"error": self._lack(case)})
            cases = [case for case in cases if not self._lack(case)]
            builds = self._start_builds(cases)
            for _, group in groupby(cases, key=lambda case: case.workload.model):
                self._run_group(list(group), builds, last=cases[-1])
        return self._lines

    def _lack(self, case: Case) -> str | None:
        if case.system in _DEEPSPEED and not find_spec("deepspeed"):
            return "DeepSpeed is not installed"
        return "it needs --earlier" if case.system == EARLIER and not self.earlier else None

    def _run_group(self, cases: list[Case], builds: list[Worker], last: Case) -> None:
        """The cases of one model, in turn for each round, so that a drift of the machine meets them all."""
        source = self._scratch / "source"
        try:
            chats.write_source(cases[0].workload, source, self.checkpoint, tiny=self.tiny)
            with_chats = cache(partial(chats.with_chats, source=source, tiny=self.tiny))
            cases = [
                replace(case, workload=with_chats(case.workload, steps=self._most_steps(case)))
                if case.workload.chats
                else case
                for case in cases
            ]
        except Exception as error:  # the other models can still run
            for case in cases:
                self._record(self._heading(case, 1) | {"error": f"its workload could not be made: {error}"})
        else:
            refusal = self._prepare(cases, builds) if self._has_time() else None
            for number, case in product(range(1, self.rounds + 1), cases):
                ends = number == self.rounds and case == last
                self._record(self._heading(case, number) | self._run_case(case, refusal, last=ends))
        for folder in (source, self._scratch / "store"):
            shutil.rmtree(folder, ignore_errors=True)

    def _most_steps(self, case: Case) -> int:
        return case.settings.get("warm_steps", case.warm_steps) + self._duration(case).most_steps

    def _duration(self, case: Case) -> Duration:
        return Duration(math.inf, case.timed_steps) if case.timed_steps else self.duration

    def _start_builds(self, cases: Sequence[Case]) -> list[Worker]:
        names = {name for case in cases if case.system in _DEEPSPEED for name in _builders(case)}
        return [self._new_worker().start("peers.zero:build", name) for name in names]

    def _prepare(self, cases: list[Case], builds: list[Worker]) -> str | None:
        """Make the store and measure the ceilings. Returns why there is no store, if that is so."""
        own, refusal = [case for case in cases if case.system == OURS], None
        floored = [case for case in own if not case.workload.chats and (self.all_floors or case.name in NEED_FLOORS)]
        trials = {each.workload.trial(): each for each in floored}
        trials = {trial: case for trial, case in trials.items() if trial not in self._layers}
        worker = self._take_worker(another=True) if trials or not self._machine else None
        for trial in trials:
            worker.start("ceilings:layer_alone", trial, self.compiles, self._trial_seconds)
        if own:
            try:
                ours.convert(*self._conversion(own[0], self._scratch / "store"))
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
            shutil.rmtree(store / TOKENS, ignore_errors=True)  # each case tokenises, and is timed with it
            if case.system == EARLIER:
                store = Path(name, "store")
                if failure := self._convert_apart(case, store) or self._choose_checkout(case, worker):
                    return failure
            more = (store, trace if self.traces else None) if case.is_ours else ()
            predict = partial(prediction.predict, case, store, self._machine, disk) if case.system == OURS else dict
            # Its trials need a quiet machine, and so does a case whose start is timed.
            plan = None if prediction.is_described(self._machine) and case.name not in TIMED_STARTS else predict()
            worker.start(_JOBS[case.system], case, self._duration(case), Path(name), *more)
            plan = plan or predict()
            result = self._result(worker)
            if trace.exists():
                with zipfile.ZipFile(self.out / TRACES, "a", zipfile.ZIP_DEFLATED) as archive:
                    archive.write(trace, f"{self._run}/{f'{case.name} {case.tuning}'.strip()}.json".replace(":", "-"))
        if case.system == OURS and "error" not in result:
            result |= disk
            result |= self._figures(case, result, plan)
        return result | {"wall_seconds": time.monotonic() - start}

    def _conversion(self, case: Case, store: Path) -> tuple[Path, Path, Workload, str | None]:
        return self._scratch / "source", store, case.workload, self.chunk_size

    def _convert_apart(self, case: Case, store: Path) -> Result:
        with closing(self._new_worker()) as worker:
            failure = self._choose_checkout(case, worker)
            return failure or self._result(worker.start("ours:convert", *self._conversion(case, store)))

    def _choose_checkout(self, case: Case, worker: Worker) -> Result:
        return self._result(worker.start("worker:prefer", self.earlier)) if case.system == EARLIER else {}

    def _disk_now(self, case: Case) -> Result:
        found, seconds = {}, 8 * self._trial_seconds  # a virtual disk's speed can double from second to second
        if case.settings.get("io") == "gds":  # in a process of its own, since it needs the GPU
            with closing(self._take_worker(another=True)) as worker:
                found = self._result(worker.start("ceilings:disk_through_gds", self._scratch, seconds))
            found.pop("error", None)  # the case meets it too
        return found | {"disk_bytes_per_second": disk_bytes_per_second([self._scratch], seconds=seconds)}

    def _figures(self, case: Case, result: Result, plan: Result) -> Result:
        found, layer = figures.against_budgets(case, result), self._layers.get(case.workload.trial(), {})
        if "speeds" in self._machine and "token_seconds" in layer and not case.workload.chats:
            found |= figures.against_ceilings(case, result, self._machine, layer)
        return found | prediction.against_plan(result, plan)

    def _heading(self, case: Case, round_number: int) -> Result:
        names = {"case": case.name, "system": case.system, "workload": case.workload.name}
        changes = {"round": round_number, "tuning": case.tuning, "chunk_size": self.chunk_size, "tiny": self.tiny}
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
