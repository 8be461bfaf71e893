"""Where a LoRA run's chunks lie, and in how many passes it runs, changes no bit. Its steps need not write."""

import math
import re
from contextlib import nullcontext

import pytest
import torch

import megatrain_tiered as mt
from megatrain_tiered.common.quantities import KIB, MIB
from megatrain_tiered.engine.buffers import Buffers
from megatrain_tiered.sizing.tier_sharing import TierSharing
from tests.architectures import architecture
from tests.distributed.support import values
from tests.fake_kvikio import fake_kvikio
from tests.lora.support import exported_adapter
from tests.support import (
    assert_same_bits,
    flat,
    make_store,
    metrics_of,
    random_rows,
    relative_error,
    slow,
    status_of,
    tiny_config,
    tiny_model,
    with_passes,
    with_slices,
    with_spare_gpu_memory,
    with_window,
)

ROWS = random_rows(70, 60, 160)  # the last step is short
RUN = {"lora_r": 4, "batch_size": 32, "micro_batch_size": 2, "max_steps": 3, "learning_rate": 1e-2}
RUN |= {"lora_target_modules": "q_proj"}
RUN |= {"compute_dtype": "bf16", "lora_dropout": 0.1, "lora_modules_to_save": "norm", "gpu_tier": "off"}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    model = tiny_model(tiny_config(num_hidden_layers=4, tie_word_embeddings=True))
    return make_store(tmp_path_factory.mktemp("lora"), model, chunk_size="16KiB")


def outcome(run):
    losses = torch.tensor([(line["loss"], line.get("eval_loss", 0)) for line in metrics_of(run)], dtype=torch.float64)
    return exported_adapter(run, run.with_name(f"{run.name}-adapter")) | {"losses": losses}


def resumed_run(store, rows, folder, monkeypatch, window=False, **options):
    if window:
        with_window(monkeypatch)
    if options.get("io") == "gds" and options["device"] == "cuda":
        pytest.importorskip("kvikio")
    with fake_kvikio() if options.get("io") == "gds" and options["device"] == "cpu" else nullcontext():
        for stop in (1, None):
            run = mt.train(store, rows, output_dir=folder, stop_after=stop, **options).store
    return run


def written(run):
    return [line["disk_write_bytes"] for line in metrics_of(run)]


def pass_bytes(run):
    return status_of(run)["scheduler"]["pass_bytes"]


@pytest.mark.parametrize(
    ("options", "placement"),
    [
        ({}, {}),
        ({"compute_dtype": "fp32", "lean": True}, {"cache_size": "3MiB"}),
        ({"optim": "muon"}, {"spare": 600 * KIB, "cache_size": "1MiB", "gpu_tier": "all"}),
        ({}, {"window": True, "cache_size": "2400KiB"}),
        slow({"slices": 64, "micro_batch_size": 1}, {}),
        slow({}, {"io": "gds", "cache_policy": "lru", "cache_size": "1536KiB"}),
    ],
    ids=["plain", "lean-fp32", "muon-tier", "window", "slices", "gds"],
)
def test_passes_and_a_resume_change_no_bit_and_write_nothing(store, tmp_path, monkeypatch, device, options, placement):
    options, placement = RUN | {"device": device} | options, {"cache_size": "2MiB"} | placement
    if slices := options.pop("slices", None):
        with_slices(monkeypatch, slices)
    whole = mt.train(store, ROWS, output_dir=tmp_path / "whole", **options).store

    with_passes(monkeypatch)
    with_spare_gpu_memory(monkeypatch, placement.pop("spare", 0))
    run = resumed_run(store, ROWS, tmp_path / "run", monkeypatch, **options | placement)

    assert (pass_bytes(whole), bool(pass_bytes(run))) == (0, True)
    assert written(run) == [0] * 3
    assert_same_bits(outcome(run), outcome(whole))


@pytest.mark.parametrize(
    ("options", "placement"),
    [
        ({}, {}),
        ({}, {"window": True}),
        slow({"batch_size": 16}, {"passes": True, "spare": 1100 * KIB}),
        slow({"compute_dtype": "fp32"}, {"spare": 900 * KIB}),
        slow({"slices": 64, "micro_batch_size": 1}, {"spare": MIB}),
        slow({}, {"io": "gds"}),
    ],
    ids=["plain", "window", "passes", "fp32", "slices", "gds"],
)
def test_lodgers_change_no_bit(store, tmp_path, monkeypatch, device, options, placement):
    rows = random_rows(19, 100, 128)  # a short step leaves some lodgers in place, and an evaluation may oust them
    options = RUN | {"device": device, "batch_size": 8, "eval_data": rows[:2], "eval_steps": 1} | options
    placement = {"cache_size": "128KiB", "gpu_tier": "all"} | placement
    if slices := options.pop("slices", None):
        with_slices(monkeypatch, slices)
    whole = mt.train(store, rows, output_dir=tmp_path / "whole", **options).store

    with_passes(monkeypatch, math.inf if (passes := placement.pop("passes", False)) else 0)
    with_spare_gpu_memory(monkeypatch, placement.pop("spare", 700 * KIB))
    run = resumed_run(store, rows, tmp_path / "run", monkeypatch, **options | placement)

    assert status_of(run)["scheduler"]["lodgers"] and bool(pass_bytes(run)) == passes
    assert_same_bits(outcome(run), outcome(whole))


def test_lodgers_are_read_once_in_a_step_as_planned(store, tmp_path, monkeypatch):
    options = RUN | {"device": "cpu", "batch_size": 8, "max_steps": 4, "cache_size": "128KiB", "gpu_tier": "all"}
    rows = random_rows(24, 128, 128)
    with_spare_gpu_memory(monkeypatch, 700 * KIB)
    planned = mt.plan(store, rows, **options)
    run = mt.train(store, rows, output_dir=tmp_path / "run", **options).store
    monkeypatch.setattr(TierSharing, "with_lodgers", lambda sharing, tiered: tiered)
    plain = mt.train(store, rows, output_dir=tmp_path / "plain", **options).store

    read, plain_read = (metrics_of(each)[2]["disk_read_bytes"] for each in (run, plain))
    lodged_bytes = 16 * KIB * len(status_of(run)["scheduler"]["lodgers"])
    assert read == planned["disk_read_bytes"]
    assert lodged_bytes / 2 < plain_read - read <= lodged_bytes


def test_an_evaluation_that_ousts_lodgers_finds_them_in_a_cache_that_has_room(tmp_path, monkeypatch):
    store = make_store(tmp_path, tiny_model(tiny_config(num_hidden_layers=8)), chunk_size="16KiB")
    rows = random_rows(32, 128, 128)
    options = RUN | {"lora_r": 1, "lora_modules_to_save": None, "batch_size": 8, "max_steps": 1, "device": "cpu"}
    options |= {"cache_size": "2000KiB", "gpu_tier": "all", "eval_data": rows}
    with_spare_gpu_memory(monkeypatch, 1400 * KIB)
    with_passes(monkeypatch, 0)
    with_window(monkeypatch)
    lodged = status_of(mt.train(store, rows, output_dir=tmp_path / "lodged", **options).store)
    monkeypatch.setattr(TierSharing, "with_lodgers", lambda sharing, tiered: tiered)
    plain = status_of(mt.train(store, rows, output_dir=tmp_path / "plain", **options).store)

    assert lodged["scheduler"]["lodgers"]
    assert lodged["evaluation"]["read_bytes"] <= plain["evaluation"]["read_bytes"]


def test_spilling_changes_no_bit_and_plan_tells_it_from_passes(store, tmp_path, monkeypatch, caplog):
    options, runs, plans = RUN | {"device": "cpu", "eval_data": ROWS[:5], "eval_steps": 2}, {}, {}
    rows = random_rows(64, 130, 130)  # so that the plan's step is like every other
    caplog.set_level("INFO", "megatrain_tiered")
    for name, gain, cache in [("passes", 1e9, "2MiB"), ("spilling", 0, "2MiB"), ("smallest", 1e9, "128KiB")]:
        with_passes(monkeypatch, gain)
        plans[name] = mt.plan(store, rows, cache_size=cache, **options)
        runs[name] = mt.train(store, rows, output_dir=tmp_path / name, cache_size=cache, **options).store

    assert plans["passes"]["passes"] > 1 and plans["passes"]["disk_write_bytes"] == 0
    assert plans["spilling"]["passes"] == 1 and plans["spilling"]["spilling_gain"] > 0
    assert plans["spilling"]["disk_write_bytes"] == written(runs["spilling"])[1]
    assert "in passes of up to" in caplog.text and "spills its saved inputs" in caplog.text
    assert {plane for plane, each in metrics_of(runs["spilling"])[1]["planes"].items() if each["write_bytes"]} == {
        "activation"
    }
    expected = outcome(runs.pop("passes"))
    for run in runs.values():
        assert written(run)[1] > 0
        assert_same_bits(outcome(run), expected)


def test_plan_names_the_micro_batch_with_which_passes_would_fit(store, monkeypatch):
    with_passes(monkeypatch)
    options = RUN | {"device": "cpu", "cache_size": "1536KiB", "micro_batch_size": None}
    spilling = mt.plan(store, ROWS, **options)
    rows = re.search(r"With --micro-batch-size (\d+), a step could run in passes", " ".join(spilling["advice"]))[1]
    assert (
        spilling["disk_write_bytes"]
        > 0
        == mt.plan(store, ROWS, **options | {"micro_batch_size": rows})["disk_write_bytes"]
    )


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_staging_has_room_for_the_base_only_if_that_is_joined_from_its_halves(store, tmp_path, monkeypatch, dtype):
    seen, build = [], Buffers.__init__
    monkeypatch.setattr(Buffers, "__init__", lambda self, sizes, *rest: seen.append(sizes) or build(self, sizes, *rest))
    options = {"lora_r": 1, "lora_target_modules": "q_proj", "max_steps": 1, "compute_dtype": dtype, "device": "cpu"}
    mt.train(store, ROWS[:2], output_dir=tmp_path / "run", **options)
    base = max(unit.elements for unit in mt.Store.open(store).layout.units)
    assert seen[0].staged == (2 * 4096 if dtype == "bf16" else base)  # an adapter's A and B, each padded


def test_a_step_reads_a_bf16_base_at_most_twice(tmp_path):
    model = tiny_model(tiny_config(hidden_size=512, intermediate_size=1024), torch.bfloat16)
    store = make_store(tmp_path, model, chunk_size="64KiB")
    options = {"lora_r": 2, "max_steps": 3, "compute_dtype": "bf16", "cache_size": 2 * MIB, "device": "cpu"}
    options["lora_target_modules"] = ["q_proj", "v_proj"]

    mt.train(store, random_rows(2, 8, 8), **options)

    line, parameters = metrics_of(store)[-1], mt.stats(store)["parameters"]
    assert line["disk_write_bytes"] == 0
    assert 3 * parameters < line["disk_read_bytes"] == line["planes"]["weight"]["read_bytes"] <= 4 * parameters


@pytest.mark.parametrize("router_loss", [False, True])
def test_a_router_loss_keeps_a_step_in_one_pass(tmp_path, monkeypatch, router_loss):
    model = architecture("gpt_oss")
    model.config.output_router_logits = router_loss
    store = make_store(tmp_path, model, chunk_size="16KiB")
    with_passes(monkeypatch)
    planned = mt.plan(store, ROWS, device="cpu", cache_size="1280KiB", **RUN)
    assert (planned["passes"] == 1, planned["disk_write_bytes"] > 0) == (router_loss, router_loss)


def _train_in_passes(store, options):
    with pytest.MonkeyPatch.context() as monkeypatch:
        with_passes(monkeypatch)
        return mt.train(store, ROWS[:33], **options).store


def test_ranks_with_unequal_passes_match_one_rank(store, tmp_path):
    options = RUN | {"device": "cpu", "compute_dtype": "fp32", "lora_dropout": 0, "max_steps": 3}
    alone = mt.train(store, ROWS[:33], output_dir=tmp_path / "alone", **options).store

    whole, _ = values(2, _train_in_passes, store, options | {"output_dir": tmp_path / "whole"})
    run, _ = values(2, _train_in_passes, store, options | {"output_dir": tmp_path / "run", "cache_size": "3MiB"})

    assert pass_bytes(run) and written(run) == [0] * 3
    found, expected = outcome(run), outcome(alone)
    assert_same_bits(found, outcome(whole))
    assert found.pop("losses").numpy() == pytest.approx(expected.pop("losses").numpy(), rel=1e-5)
    moved = [flat({name: each for name, each in side.items() if "lora_B" in name}) for side in (found, expected)]
    assert relative_error(*moved) <= 2e-4


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2", "qwen3_moe"])
def test_a_compiled_run_without_padding_matches_an_eager_one(tmp_path, device, name):
    store = make_store(tmp_path, architecture(name) if "moe" in name else tiny_model(tiny_config(name)))
    options = {"lora_r": 4, "batch_size": 6, "max_steps": 4, "learning_rate": 1e-3, "compute_dtype": "fp32"}
    torch.compiler.reset()

    eager, compiled = (
        mt.train(
            store, random_rows(24), output_dir=tmp_path / str(each), torch_compile=each, device=device, **options
        ).store
        for each in (False, True)
    )

    with mt.Store.open(compiled).checkpoint() as checkpoint:
        assert (checkpoint.run["rounding"]["kernels"], checkpoint.run["rounding"]["joined_rows"]) == ("compiled", True)
    for key in ("loss", "grad_norm"):
        assert [line[key] for line in metrics_of(compiled)] == pytest.approx(
            [line[key] for line in metrics_of(eager)], rel=1e-5
        )
