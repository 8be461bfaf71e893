"""The streams' events order everything that needs it, although the CPU would hide it if they did not."""

from contextlib import nullcontext
from functools import partial

import pytest

import megatrain_tiered as mt
from megatrain_tiered.common import counters
from megatrain_tiered.common.quantities import KIB, MIB
from megatrain_tiered.distributed.ranks import Ranks
from megatrain_tiered.engine.buffers import BufferSizes
from megatrain_tiered.sizing import passes, placement
from megatrain_tiered.trainer import assembly
from tests.engine.races import detecting
from tests.fake_kvikio import fake_kvikio
from tests.support import (
    make_store,
    random_rows,
    status_of,
    tiny_config,
    tiny_model,
    with_passes,
    with_slices,
    with_spare_gpu_memory,
    with_window,
)

ROWS = random_rows(4, 30, 40)


class OneOfTwo(Ranks):
    """The collectives touch their tensors, and exchange nothing."""

    size = 2

    def touch(self, tensor, rank=None):
        tensor.mul_(1)

    all_gather = reduce_scatter = broadcast = reduce = all_reduce = touch


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    sizes = {"num_hidden_layers": 4, "vocab_size": 1024}  # the embedding and the head overlap in their buffer
    configs = {tied: tiny_config(**sizes, tie_word_embeddings=tied) for tied in (False, True)}
    return {tied: make_store(tmp_path_factory.mktemp("order"), tiny_model(each)) for tied, each in configs.items()}


def run(
    store, tmp_path, monkeypatch, *, spare=0, slices=None, ranks=None, deaf=None, window=False, rows=ROWS, **options
):
    sizes_of = BufferSizes.of
    monkeypatch.setattr(BufferSizes, "of", lambda *args, **given: sizes_of(*args, **given | {"overlapped": True}))
    with_spare_gpu_memory(monkeypatch, spare)
    if window:
        with_window(monkeypatch)
    if slices:
        with_slices(monkeypatch, slices)
    if ranks:
        for name in ("measure_workload", "_compute"):
            original = getattr(assembly, name)
            changed = {"ranks": ranks.size if name == "measure_workload" else ranks}
            monkeypatch.setattr(assembly, name, partial(lambda f, new, *a, **k: f(*a, **k | new), original, changed))
    options = {"micro_batch_size": 1, "batch_size": 2, "compute_dtype": "bf16", "cache_size": "512KiB"} | options
    with fake_kvikio() if options.get("io") == "gds" else nullcontext(), detecting(monkeypatch, deaf) as detector:
        mt.train(store, rows, device="cpu", output_dir=tmp_path / "run", **options)
    return detector


@pytest.mark.parametrize(
    ("tied", "options"),
    [
        (False, {"cache_size": "128KiB"}),
        (True, {"compute_dtype": "fp32", "cache_size": None, "eval_data": ROWS[:1], "eval_steps": 1}),
        (False, {"spare": 900 * KIB, "save_steps": 1, "freeze": ["embed", "layers.0"]}),
        (False, {"spare": 2400 * KIB, "save_steps": 2}),
        (True, {"spare": 64 * MIB, "gpu_tier": "activations"}),
        (False, {"slices": 24, "spare": 100 * KIB}),
        (False, {"spare": 900 * KIB, "cache_size": None, "batch_size": 4, "max_steps": 3}),
        (True, {"lean": True, "spare": 200 * KIB, "cache_size": "2MiB", "max_steps": 3}),
        (False, {"optim": "muon", "max_steps": 3}),
        (False, {"optim": "muon", "update": "in-backward", "compute_dtype": "fp32"}),
        (False, {"window": True, "batch_size": 4, "max_steps": 2, "spare": 100 * KIB, "eval_data": ROWS}),
        (True, {"window": True, "batch_size": 3, "slices": 24, "lean": True, "cache_size": "2MiB"}),
        (False, {"io": "gds", "spare": 300 * KIB}),
        (True, {"ranks": OneOfTwo(), "no_save": True, "batch_size": 1, "max_steps": 2}),
        (True, {"lora_r": 2, "cache_size": "640KiB", "batch_size": 4, "max_steps": 2, "save_steps": 1}),
    ],
    ids=[
        "small-cache",
        "fp32-evaluation",
        "tier-frozen",
        "tier-in-place",
        "held",
        "slices",
        "joined",
        "lean",
        "muon",
        "muon-in-backward",
        "window",
        "window-slices",
        "gds",
        "ranks",
        "lora",
    ],
)
def test_nothing_races_and_the_host_never_waits_inside_a_step(stores, tmp_path, monkeypatch, tied, options):
    detector = run(stores[tied], tmp_path, monkeypatch, **options)
    assert (detector.races, detector.host_waits) == (set(), set())


@pytest.mark.parametrize(
    "options", [{}, {"window": True, "lean": True}, {"ranks": OneOfTwo()}], ids=["plain", "window", "ranks"]
)
def test_passes_do_not_race(stores, tmp_path, monkeypatch, options):
    with_passes(monkeypatch)
    monkeypatch.setattr(placement, "_writes_nothing", lambda placed, plan: bool(placed.scheduler.pass_bytes))
    monkeypatch.setattr(passes, "pass_sizes", lambda *_: [0])  # the smallest
    shared = {"lora_r": 2, "lora_modules_to_save": "norm", "cache_size": "2MiB", "batch_size": 6, "max_steps": 2}
    detector = run(
        stores[True], tmp_path, monkeypatch, rows=random_rows(3, 100, 120), no_save=True, **shared, **options
    )
    assert 0 < status_of(tmp_path / "run")["scheduler"]["pass_bytes"] < 2 * 100 * 64 * 2
    assert (detector.races, detector.host_waits) == (set(), set())


@pytest.mark.parametrize("options", [{}, {"window": True}, {"slices": 64}], ids=["plain", "window", "slices"])
def test_lodgers_do_not_race(stores, tmp_path, monkeypatch, options):
    shared = {"lora_r": 2, "lora_target_modules": "q_proj", "cache_size": "128KiB", "max_steps": 2, "no_save": True}
    rows = random_rows(2, 128, 128)
    detector = run(stores[False], tmp_path, monkeypatch, rows=rows, spare=600 * KIB, **shared, **options)
    assert status_of(tmp_path / "run")["scheduler"]["lodgers"]
    assert (detector.races, detector.host_waits) == (set(), set())


@pytest.mark.parametrize(
    "stream",
    [counters.UPLOAD]
    + [
        pytest.param(stream, marks=pytest.mark.slow)
        for stream in (counters.COMPUTE, counters.UPDATE, counters.DOWNLOAD, counters.SAVE, counters.RESTORE)
    ],
)
def test_a_stream_that_ignores_its_events_is_found_out(stores, tmp_path, monkeypatch, stream):
    races = run(stores[False], tmp_path, monkeypatch, deaf=stream, no_save=True).races
    assert any(f"on {stream} does not wait" in race for race in races)
