"""The cases that can be run, and the targets that they are held to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from benchmarks.speed.workloads import WORKLOADS, Workload
from megatrain_tiered.common.quantities import GIB, MIB, parse_size
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.optim.optimizer import planes_of
from megatrain_tiered.planes import smallest_cache_slots
from megatrain_tiered.store.layout import SMALLEST_CHUNK_BYTES

OURS = "megatrain-tiered"
INFINITY, ZERO3, REFLOW, FSDP2, PLAIN = "ZeRO-Infinity", "ZeRO-3 CPU", "ReFlow", "FSDP2", "plain PyTorch"
TRAINER, ROUNDPIPE, EARLIER = "Trainer", "RoundPipe", "an earlier checkout"

_PEER = {"micro_batch_size": 64, "sort": True, "warm_steps": 2, "cudnn": True}
_DEEPSPEED = _PEER | {"packing": False, "sub_group_size": 10**8, "pin": "torch", "recompute": True}
_AIO = {"aio_threads": 8, "aio_depth": 32, "aio_block_bytes": 1 << 20, "parameter_buffers": 16}
_PYTORCH = _PEER | {"torch_compile": True, "recompute": True}
SETTINGS: dict[str, dict[str, Any]] = {
    OURS: {"torch_compile": True, "io": "direct", "compute_dtype": "bf16"},
    INFINITY: _DEEPSPEED | _AIO | {"warm_steps": 1},
    ZERO3: _DEEPSPEED,
    REFLOW: _DEEPSPEED,
    FSDP2: _PYTORCH,
    PLAIN: _PYTORCH,
    TRAINER: _PEER | {"packing": False, "mask": False, "torch_compile": False, "recompute": False},
    ROUNDPIPE: _PEER,
}


@dataclass(frozen=True)
class Case:
    name: str
    system: str
    workload: Workload
    settings: Mapping[str, Any] = field(default_factory=dict)  # for our own cases, options of train
    tuning: str = ""  # what the command line changed in them
    # Of our own. The first has no update to apply, and the second makes the files that later steps overwrite.
    warm_steps: int = 2
    timed_steps: int | None = None  # whatever the command line says
    tunable: bool = True

    @property
    def is_ours(self) -> bool:
        return self.system in (OURS, EARLIER)

    def tuned(self, changes: Mapping[str, Any]) -> "Case":
        tuning = " ".join(f"{key}={value}" for key, value in changes.items())
        return replace(self, settings={**self.settings, **changes}, tuning=tuning)

    @property
    def needs_disk(self) -> bool:
        """Whether this is one of ours whose host memory is too small for the state and the gradients."""
        sizes = (self.settings.get(name) for name in ("host_memory", "cache_size"))
        model = self.workload.model
        needed_bytes = model.weight_bytes if self.workload.lora else 14 * model.parameters
        return any(parse_size(str(size)) < needed_bytes for size in sizes if size)

    def eager(self) -> "Case":
        compiles = self.is_ours or "torch_compile" in self.settings
        return replace(self, settings={**self.settings, "torch_compile": False}) if compiles else self

    def tiny(self) -> "Case":
        """The same share of the state is in the cache. The runtime does not shrink, so the caps go."""
        workload, settings = self.workload.tiny(), dict(self.settings)
        if self.is_ours:
            if room_bytes := settings.pop("host_memory", None) or settings.get("cache_size"):
                share_bytes = room_bytes * workload.model.parameters // self.workload.model.parameters
                settings["cache_size"] = max(
                    share_bytes,
                    smallest_cache_slots(planes_of(TrainOptions(**settings)), SMALLEST_CHUNK_BYTES)
                    * SMALLEST_CHUNK_BYTES,
                )
            settings.pop("gpu_memory", None)
        else:
            settings["micro_batch_size"] = 4
        return replace(self, workload=workload, settings=settings)


@dataclass(frozen=True)
class Target:
    """A figure of a case's result. With `against`, it compares the case with the fastest of those.

    The first of them runs with the case. The others count if they are in the same run.
    """

    case: str
    figure: str = "speed"
    least: float | None = None
    most: float | None = None
    against: tuple[str, ...] = ()


def _case(name: str, system: str, workload: str, **settings: Any) -> Case:
    return Case(name, system, WORKLOADS[workload], SETTINGS[system] | settings)


def _ours(name: str, workload: str, host_gib: float, gpu_gib: float | None = None, **options: Any) -> Case:
    caps = {"host_memory": int(host_gib * GIB)} | ({"gpu_memory": int(gpu_gib * GIB)} if gpu_gib else {})
    # Where the disk sets the pace, the memory that the compiler may take does more as cache.
    return _case(name, OURS, workload, **caps | {"torch_compile": host_gib >= 32} | options)


def _wide(name: str, workload: str, cached: float) -> Case:
    """`cached` is the share of the state and gradients that the cache has room for."""
    cache_bytes = int(cached * 14 * WORKLOADS[workload].model.parameters)
    return _case(name, OURS, workload, cache_size=cache_bytes, gpu_tier="activations")


def _small(name: str, system: str, **settings: Any) -> Case:
    """Thirty steps in all, over which the losses are compared."""
    return Case(name, system, WORKLOADS["small-chats"], settings, timed_steps=28)


_AS_USUAL = {"micro_batch_size": 8, "sort": False, "mask": True}
_HOST_GIB = {3.5: 2, 8: 3, 16: 3, 32: 2}  # and the steps until the cache has settled on what it keeps
_LEAST_CACHE = {"cache_size": 128 * MIB, "gpu_tier": "activations", "torch_compile": False}
_CASES = [
    *(
        replace(_ours(f"{gib}GiB-32k", "32k", gib, gpu_tier="activations"), warm_steps=steps)
        for gib, steps in _HOST_GIB.items()
    ),
    *(_ours(f"{gib}GiB-256k", "256k", gib, gpu_tier="activations") for gib in (3.5, 32)),
    *(_ours(f"{gib}GiB-gpu-32k", "32k", gib, 24) for gib in (3.5, 32)),
    _ours("32GiB-14b", "14b", 32, gpu_tier="activations"),
    *(_ours(f"32GiB-recompute-{each}", each, 32, gpu_tier="off") for each in ("32k", "14b")),
    _ours("3.5GiB-gds-32k", "32k", 3.5, gpu_tier="activations", io="gds"),
    _case("128MiB-32k", OURS, "32k", **_LEAST_CACHE),
    _case("128MiB-gds-32k", OURS, "32k", **_LEAST_CACHE, io="gds"),
    *(_case(f"infinity-{each}", INFINITY, each) for each in ("32k", "256k")),
    *(_case(f"reflow-{each}", REFLOW, each) for each in ("32k", "256k")),
    *(_case(f"zero3-{each}", ZERO3, each) for each in ("32k", "256k", "14b")),
    *(_case(f"fsdp2-{each}", FSDP2, each) for each in ("32k", "256k")),
    _case("reflow-no-recompute-32k", REFLOW, "32k", recompute=False),
    _case("plain-32k", PLAIN, "32k"),
    _case("plain-no-recompute-32k", PLAIN, "32k", recompute=False),
    _wide("123b-width", "123b", 0.75),
    _wide("72b-width", "72b", 0.75),
    _wide("moe-width", "gpt-oss", 0.75),
    _wide("moe-width-in-ram", "gpt-oss", 1.05),
    _ours("whole-7b", "7b", 64, 24),
    *(_ours(f"long-{each}", each, 64, torch_compile=False) for each in ("512k", "1m")),  # slices are not compiled
    _ours("long-swapped", "deep-256k", 64, torch_compile=False, gpu_tier="off"),
    _ours("long-on-disk", "deep-512k", 4, torch_compile=False, gpu_tier="off"),
    _ours("small-gpu", "14b-full-vocabulary", 64, 8.5),
    _ours("small-gpu-large-batch", "14b-large-batch", 64, 8.5),
    _ours("lean-3.5GiB-32k", "32k", 3.5, gpu_tier="activations", lean=True),
    _ours("lean-recompute-32k", "32k", 32, gpu_tier="off", lean=True),
    _ours("lean-32b", "32b", 32, lean=True),
    Case("chats", OURS, WORKLOADS["chats"], {"gpu_memory": 24 * GIB}),
    Case("dpo", OURS, WORKLOADS["pairs"], {"gpu_memory": 24 * GIB, "objective": "dpo", "torch_compile": True}),
    Case("chat-blocks", OURS, WORKLOADS["chat-blocks"], {"gpu_memory": 24 * GIB, "torch_compile": True}),
    _case("reflow-chats", REFLOW, "chats", micro_batch_size=16),
    _case("roundpipe-chats", ROUNDPIPE, "chats", micro_batch_size=16),
    Case("lora-chats", OURS, WORKLOADS["lora-chats"], {"gpu_tier": "activations"}),
    _case("peft-chats", TRAINER, "lora-chats", micro_batch_size=16, recompute=True),
    _case("roundpipe-lora-chats", ROUNDPIPE, "lora-chats", micro_batch_size=16),
    *(
        Case(f"lora-{name}-{n}", OURS, WORKLOADS[f"lora-chats-{n}"], {"gpu_tier": "activations", "host_memory": size})
        for n in ("256k", "680")
        for name, size in (("3.5GiB", 7 * GIB // 2), ("32GiB", 32 * GIB))
    ),
    # A first step leaves their caches as every later one does.
    replace(_ours("lora-gpt-oss", "lora-gpt-oss", 16, 24, torch_compile=True), warm_steps=1),
    replace(_ours("lora-123b", "lora-123b", 64), warm_steps=1),
    _small("small-chats", OURS),
    _small("small-chats-no-tier", OURS, gpu_tier="off"),
    Case("small-chats-eager", OURS, WORKLOADS["small-chats"], {"torch_compile": False}),
    _small("trainer-small-chats", TRAINER, **SETTINGS[TRAINER] | {"micro_batch_size": 16}),
    replace(_small("trainer-8x8", TRAINER, **SETTINGS[TRAINER] | _AS_USUAL), tunable=False),
]
_CASES += [
    replace(case, name=f"earlier-{case.name}", system=EARLIER)
    for case in _CASES
    if case.name in ("32GiB-32k", "small-chats-eager")
]
CASES = {case.name: case for case in _CASES}

_IN_RAM = {each: (f"reflow-{each}", f"zero3-{each}", f"fsdp2-{each}") for each in ("32k", "256k")}
_RESERVED = "reserved_over_allocated"
ROWS = {
    "vs-infinity-gpu": [Target("3.5GiB-gpu-32k", least=2.5, against=("infinity-32k",))],
    "vs-infinity-32k": [Target("3.5GiB-32k", least=1.45, against=("infinity-32k",))],
    "vs-infinity-256k": [Target("3.5GiB-256k", least=1.8, against=("infinity-256k",))],
    "vs-ram-gpu": [Target("32GiB-gpu-32k", least=1.35, against=_IN_RAM["32k"])],
    "vs-ram-32k": [Target("32GiB-32k", least=1.15, against=_IN_RAM["32k"])],
    "vs-ram-256k": [Target("32GiB-256k", least=1.15, against=_IN_RAM["256k"])],
    "floor": [Target(f"{gib}GiB-32k", "floor_share", least=0.9) for gib in _HOST_GIB],
    "vs-zero3-14b": [Target("32GiB-14b", least=1.5, against=("zero3-14b",))],
    "vs-others": [Target("32GiB-32k", against=(f"{peer}-32k",)) for peer in ("zero3", "fsdp2", "plain")],
    "vs-alike": [
        Target("32GiB-recompute-32k", against=("reflow-32k",)),
        Target("32GiB-32k", against=("reflow-no-recompute-32k",)),
        Target("32GiB-recompute-14b", against=("zero3-14b",)),
    ],
    "gds": [Target("3.5GiB-gds-32k", against=("3.5GiB-32k",))],
    "gds-least-cache": [Target("128MiB-gds-32k", against=("128MiB-32k",))],
    "123b-width": [Target("123b-width", "layer_tflops", least=430)],
    "72b-width": [Target("72b-width", "layer_tflops", least=430)],
    "moe-width": [Target("moe-width", "layer_share", least=0.9)],
    "moe-width-in-ram": [Target("moe-width-in-ram", "layer_share", least=0.9)],
    "whole-7b": [Target("whole-7b", "budget_share", most=1)],
    "long-512k": [Target("long-512k", "floor_share", least=0.9), Target("long-512k", _RESERVED, most=1.1)],
    "long-1m": [Target("long-1m", "budget_share", most=1), Target("long-1m", _RESERVED, most=1.1)],
    "long-swapped": [Target("long-swapped", "floor_share"), Target("long-swapped", _RESERVED, most=1.1)],
    "long-on-disk": [Target("long-on-disk", "floor_share", least=0.85), Target("long-on-disk", _RESERVED, most=1.1)],
    "small-gpu": [Target("small-gpu", "budget_share", most=1)],
    "small-gpu-large-batch": [Target("small-gpu-large-batch", "budget_share", most=1)],
    "lean-on-disk": [
        Target("lean-3.5GiB-32k", least=2.2, against=("3.5GiB-32k",)),
        Target("lean-3.5GiB-32k", least=3.3, against=("infinity-32k",)),
    ],
    "lean-in-ram": [Target("lean-recompute-32k", least=1.5, against=("reflow-32k",))],
    "lean-32b": [Target("lean-32b", "floor_share", least=0.85)],
    "chats-vs-blocks": [Target("chats", least=0.9, against=("chat-blocks",))],
    "chats-vs-ram": [Target("chats", least=1.3, against=(f"{peer}-chats",)) for peer in ("reflow", "roundpipe")],
    "dpo-vs-chats": [Target("dpo", least=0.85, against=("chats",))],
    "lora-in-ram": [
        Target("lora-chats", least=1, against=("peft-chats",)),
        Target("lora-chats", least=1.3, against=("roundpipe-lora-chats",)),
    ],
    "lora-on-disk": [Target("lora-3.5GiB-256k", least=0.9, against=("lora-32GiB-256k",))],
    "lora-on-disk-680": [Target("lora-3.5GiB-680", least=0.9, against=("lora-32GiB-680",))],
    "lora-gpt-oss": [Target("lora-gpt-oss", "floor_share", least=0.85)],
    "lora-123b": [Target("lora-123b", "floor_share", least=0.85)],
    "vs-trainer": [
        Target("small-chats", least=2, against=("trainer-8x8",)),
        Target("small-chats", "loss_gap", most=5e-3, against=("trainer-8x8",)),
        Target("small-chats-no-tier", least=1, against=("trainer-8x8",)),
        Target("small-chats", against=("trainer-small-chats",)),
    ],
    "vs-earlier": [
        Target("32GiB-32k", least=1, against=("earlier-32GiB-32k",)),
        Target("small-chats-eager", "start", most=0.5, against=("earlier-small-chats-eager",)),
    ],
}
NEED_FLOORS = {each.case for row in ROWS.values() for each in row if each.figure in ("floor_share", "layer_share")}
TIMED_STARTS = {each.case for row in ROWS.values() for each in row if each.figure == "start"}


def cases_of(name: str) -> list[str]:
    """Those of a row, or the case of that name."""
    return [each for target in ROWS[name] for each in (*target.against[:1], target.case)] if name in ROWS else [name]


def chosen(names: Iterable[str]) -> list[Case]:
    """Each case once, with those of a model together, since only one store is kept at a time."""
    cases = [CASES[each] for each in dict.fromkeys(each for name in names for each in cases_of(name))]
    models = [case.workload.model for case in cases]
    return sorted(cases, key=lambda case: models.index(case.workload.model))
