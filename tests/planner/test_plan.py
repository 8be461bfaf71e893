"""plan against what train then does, against runs that were measured on a GPU, and against simple bounds."""

import json
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import megatrain_tiered as mt
from benchmarks import depth
from benchmarks.speed.cases import CASES
from benchmarks.speed.ours import train_options
from benchmarks.speed.report import read_lines
from megatrain_tiered.cli.main import main
from megatrain_tiered.common.quantities import GIB, MIB, parse_size
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.model.attention import STREAMED
from megatrain_tiered.model.skeleton import build_skeleton
from megatrain_tiered.model.stages import StagedModel
from megatrain_tiered.planner.subject import Subject
from megatrain_tiered.sizing.gpus import find_gpu
from megatrain_tiered.sizing.workload import measure_workload
from tests.fake_kvikio import fake_kvikio
from tests.support import (
    make_store,
    metrics_of,
    random_rows,
    run_cli,
    tiny_config,
    tiny_model,
    with_window,
    write_jsonl,
)

REFERENCE = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "num_hidden_layers": 8,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
WIDE = {"hidden_size": 8192, "intermediate_size": 29568, "num_attention_heads": 64, "num_key_value_heads": 8}
H200 = {"gpu_model": "H200", "disk_bandwidth": "2.86GB/s", "host_memory": "40GiB", "batch_size": 16, "no_save": True}


def config_in(folder, **changes):
    (folder / "config.json").write_text(json.dumps(REFERENCE | changes))
    return folder


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return config_in(tmp_path_factory.mktemp("reference"))


@pytest.mark.parametrize(
    ("results", "name"),
    [
        *(("h200", each) for each in ("3.5GiB-gpu-32k", "16GiB-32k", "32GiB-gpu-32k", "32GiB-256k", "32GiB-14b")),
        *(("h200-scale", each) for each in ("whole-7b", "moe-width-in-ram", "long-512k")),
        *(("h100", each) for each in ("long-swapped", "128MiB-gds-32k")),
        *(("h100-chats", each) for each in ("3.5GiB-32k", "lean-3.5GiB-32k", "small-gpu-large-batch")),
        *(("h200-lora", each) for each in ("lean-32b", "lora-gpt-oss")),
    ],
)
def test_the_memory_and_traffic_of_runs_on_a_gpu_are_predicted(tmp_path, results, name):
    lines = read_lines([Path(depth.__file__).with_name(f"{results}.jsonl")])
    runs = [each for each in lines if each.get("case") == name]
    assert runs
    for run in runs:
        assert_predicted(tmp_path, run, gpu_model=results.partition("-")[0])


def test_a_plan_has_room_for_the_compiler(reference):
    options = {"gpu_model": "h200", "disk_bandwidth": "3GB/s", "host_memory": "126GiB", "batch_size": 16}
    eager, compiled = (mt.plan(reference, torch_compile=each, gpu_tier="off", **options) for each in (False, True))
    assert compiled["host_bytes"] - eager["host_bytes"] >= 0.4 * GIB  # the most that was measured


# These two runs evicted by the next use alone, which in so small a cache moves other bytes than `lookahead` does.
MORE_CHUNKS = {
    "3.5GiB-gpu-32k": 2 * 10,  # half the disk's queue pushes out state, which is written and read
    "128MiB-gds-32k": -40,  # each of its slots keeps the same weights all step, which saves one more transfer
}


def assert_predicted(tmp_path, run, gpu_model):
    case, disk = replace(CASES[run["case"]], settings=run["settings"]), run.get("disk_bytes_per_second")
    (tmp_path / "config.json").write_text(json.dumps(case.workload.model.config()))
    options = {"host_memory": "126GiB", "keep_quantized": case.workload.model.mxfp4} | train_options(case)
    plan = mt.plan(tmp_path, gpu_model=gpu_model, disk_bandwidth=disk or "3GB/s", **options)
    for memory in ("host_bytes", "gpu_bytes"):
        assert 1 <= plan[memory] / run[f"peak_{memory}"] <= 1.1
    moved = [each["disk_read_bytes"] + each["disk_write_bytes"] for each in (plan, run)]
    automatic = disk and "cache_size" not in options
    smaller = run["cache_bytes"] - plan["cache_bytes"] if automatic else 0  # the plan leaves more to the runtime
    smaller += run["gpu_tier_bytes"] - plan["gpu_tier_bytes"] if disk else 0  # and those runs had one staging fewer
    more = MORE_CHUNKS.get(run["case"], 0) * 16 * MIB
    assert moved[0] == pytest.approx(moved[1] + 2 * smaller + more, rel=0.01)
    assert plan["bottleneck"] == ("disk" if run["disk_wait_seconds"] > run["compute_seconds"] else "compute")


def test_compiling_and_a_faster_gpu_shorten_the_compute(reference):
    changes = [{"gpu_model": "A100", "torch_compile": False}, {"torch_compile": False}, {"torch_compile": True}]
    slow, eager, compiled = (
        mt.plan(reference, **H200 | {"gpu_tier": "off"} | each)["compute_seconds"] for each in changes
    )
    assert slow > eager > compiled


@pytest.mark.parametrize("host_memory", ["8GiB", "20GiB"])
def test_the_hiding_tokens_hide_the_disk_and_half_of_them_do_not(reference, host_memory):
    options = H200 | {"disk_bandwidth": "28GB/s", "host_memory": host_memory, "gpu_tier": "off", "batch_size": 4}
    plan = mt.plan(reference, **options)
    rows = plan["hiding_tokens"] // 2048
    assert f"--batch-size {rows} would hide the disk." in plan["advice"]
    enough, half = (mt.plan(reference, **options | {"batch_size": size}) for size in (rows, rows // 2))
    assert (
        enough["disk_wait_seconds"] / enough["step_seconds"] < 0.08 < half["disk_wait_seconds"] / half["step_seconds"]
    )


@pytest.mark.parametrize(("width", "host_memory"), [({}, "32GiB"), (WIDE, "100GiB")])
def test_a_smaller_batch_is_named_if_activations_push_the_state_to_the_disk(tmp_path, width, host_memory):
    options = H200 | {"disk_bandwidth": "3GB/s", "host_memory": host_memory, "gpu_tier": "off", "batch_size": 256}
    plan = mt.plan(config_in(tmp_path, **width), **options)
    rows = plan["hiding_batch_size"]
    assert plan["hiding_tokens"] == rows * 2048 and plan["advice"][0].startswith(f"--batch-size {rows} would hide")
    enough, twice = (mt.plan(tmp_path, **options | {"batch_size": size}) for size in (rows, 2 * rows))
    assert (
        enough["disk_wait_seconds"] / enough["step_seconds"]
        <= 0.05
        < twice["disk_wait_seconds"] / twice["step_seconds"]
    )


def test_gpu_memory_may_exceed_the_named_gpus(reference):
    own, more = (
        mt.plan(reference, **H200 | {"gpu_model": "RTX 4090"} | each) for each in ({}, {"gpu_memory": "48GiB"})
    )
    assert own["gpu_bytes"] < parse_size("24GiB") < more["gpu_bytes"] <= parse_size("48GiB")


def test_ranks_share_the_state_and_the_batch_but_not_the_disk(reference):
    options = H200 | {"gpu_tier": "off", "batch_size": 256, "host_memory": "256GiB"}
    one, eight = (mt.plan(reference, **options, gpus=gpus) for gpus in (1, 8))
    assert eight["tokens"] == one["tokens"] == 256 * 2048
    assert 7 < one["compute_seconds"] / eight["compute_seconds"] < 9.5  # a rank has room to recompute less
    assert eight["step_seconds"] > eight["compute_seconds"]
    starved = mt.plan(reference, **H200 | {"gpu_tier": "off", "cache_size": "1GiB"}, gpus=8)
    assert starved["step_seconds"] > 30 * starved["parameters"] / 2.86e9 > 0.8 * starved["step_seconds"]


def test_experts_count_only_where_a_token_visits_them(tmp_path):
    def seconds(experts_per_token):
        experts = {"num_experts": 16, "num_experts_per_tok": experts_per_token, "moe_intermediate_size": 512}
        config_in(tmp_path, model_type="qwen3_moe", num_hidden_layers=2, hidden_size=1792, **experts)
        return mt.plan(tmp_path, **H200)["compute_seconds"]

    more_flops = 6 * (2 * 6 * 3 * 1792 * 512) * 16 * 2048  # for 6 more experts in each of 2 layers
    assert 0.2 * 989e12 < more_flops / (seconds(8) - seconds(2)) < 0.68 * 989e12


@pytest.mark.parametrize("flag", ["gpu_memory", "host_memory"])
def test_what_does_not_fit_comes_with_a_size_that_does(reference, flag):
    plan = mt.plan(reference, **H200 | {flag: "1GiB"})
    assert not plan["fits"] and plan["step_seconds"] > 0
    (problem,) = plan["problems"]
    size = parse_size(problem.split(" to ")[1].split()[0].rstrip(",."))
    assert mt.plan(reference, **H200 | {flag: size})["fits"]
    assert not mt.plan(reference, **H200 | {flag: int(0.9 * size)})["fits"]


def test_a_batch_too_large_for_the_gpu_comes_with_the_largest_that_fits(reference):
    """Its hidden states are paged, but every token's id and positions stay."""
    options = H200 | {
        "gpu_model": "rtx 3080",
        "host_memory": "1TB",
        "freeze": ["layers", "embed"],
        "micro_batch_size": 8,
    }
    (problem,) = mt.plan(reference, **options | {"batch_size": 8192})["problems"]
    largest = int(problem.split("lower --batch-size to ")[1].split(",")[0])
    assert [mt.plan(reference, **options | {"batch_size": size})["fits"] for size in (largest, largest + 1)] == [1, 0]


def test_a_store_and_its_config_give_the_plan_that_train_follows(tmp_path):
    store, rows = make_store(tmp_path, tiny_model(tiny_config(tie_word_embeddings=True))), random_rows(12, 24, 24)
    options = {"device": "cpu", "batch_size": 4, "micro_batch_size": 2, "cache_size": "1MiB", "freeze": "layers.1."}
    before = set(store.rglob("*"))
    plan, from_config = (
        mt.plan(source, rows, disk_bandwidth="1GB", **options) for source in (store, tmp_path / "source")
    )
    assert set(store.rglob("*")) == before
    mt.train(store, rows, **options)
    line, stats = metrics_of(store)[-1], mt.stats(store)
    for key in ("tokens", "micro_batches", "disk_read_bytes", "disk_write_bytes", "total_steps"):
        assert plan[key] == from_config[key] == line[key], key
    for key in ("parameters", "compute_dtype", "cache_bytes", "full_cache_bytes"):
        assert plan[key] == from_config[key] == stats[key], key
    assert plan["total_write_bytes"] == pytest.approx(stats["run_write_bytes"], rel=0.25)
    assert plan["total_seconds"] >= 3 * plan["step_seconds"]


@pytest.mark.parametrize("model_type", ["gemma2", "mixtral"])
def test_leaving_out_the_products_changes_no_size_that_train_would_find(tmp_path, model_type):
    config, options, lengths = tiny_config(model_type), TrainOptions(), [np.array([64])]
    config.save_pretrained(tmp_path)
    layout, planned = Subject.open(tmp_path, options).measure_workload(
        torch.float32, options, lengths, ranks=1, device="cpu"
    )
    staged = StagedModel(build_skeleton(config, torch.float32, attention=STREAMED), torch.device("cpu"))
    assert (
        planned.footprint == measure_workload(layout, staged, torch.float32, options, lengths, sliceable=bool).footprint
    )


def test_a_typical_step_has_the_tokens_of_an_average_one(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    rows = random_rows(400, 5, 200)
    plan = mt.plan(tmp_path, rows, **H200, num_train_epochs=2)
    assert plan["total_steps"] == 50
    assert plan["tokens"] == pytest.approx(sum(len(row["input_ids"]) for row in rows) / 25, rel=0.02)


def test_with_gds_the_disk_is_measured_through_kvikio(tmp_path):
    store, opened = make_store(tmp_path), []
    with fake_kvikio() as kvikio:
        real, kvikio.CuFile = kvikio.CuFile, lambda *arguments: opened.append(arguments) or real(*arguments)
        mt.plan(store, device="cpu", batch_size=2)
        assert not opened
        assert mt.plan(store, device="cpu", batch_size=2, io="gds")["disk_bytes_per_second"] > 0 and opened


def test_only_this_machine_is_held_to_its_free_space(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    (problem,) = mt.plan(store, device="cpu", batch_size=2)["problems"]
    assert f"at {store}, but 1 MiB is free" in problem
    assert mt.plan(store, **H200)["fits"]


def test_the_command_exits_0_whether_or_not_it_fits_and_its_keys_are_documented(reference, tmp_path):
    (tmp_path / "run.yaml").write_text("host_memory: 1GiB\nmax_steps: 10\n")
    arguments = ["plan", str(reference), "--gpu-model", "H200", "--disk-bandwidth", "7GB/s", "--config"]
    text, machine = (CliRunner().invoke(main, [*arguments, str(tmp_path / "run.yaml"), *m]) for m in ([], ["--json"]))
    plan, page = json.loads(machine.stdout), (Path(__file__).parents[2] / "docs/planning.md").read_text()
    assert (text.exit_code, machine.exit_code, plan["fits"]) == (0, 0, False)
    assert "It does not fit" in text.stdout and plan["problems"][0] in text.stdout and "for 10 steps" in text.stdout
    assert [key for key in plan if f"`{key}`" not in page] == []


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"gpu_model": "H2000"}, "must be one of B200, H200"),
        ({"disk_bandwidth": "7"}, "written like 7GB/s"),
        ({"disk_bandwidth": "fast"}, "written like 7GB/s"),
        ({"gpus": 0}, "--gpus is 0"),
        ({"device": "cpu"}, "Leave one of them out"),
        ({"batch": 1}, "Did you mean batch_size"),
        ({"batch_size": 10**9}, "over the limit of 67,108,864 tokens a step"),
        ({"max_length": 10**18}, "over the limit of 67,108,864 tokens a step"),
    ],
)
def test_a_description_that_makes_no_sense_is_refused(reference, changes, message):
    with pytest.raises(mt.MegatrainError, match=message):
        mt.plan(reference, **H200 | changes)


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("H100", ["NVIDIA H100 80GB HBM3", "h100", "H100 SXM"]),
        ("H100-PCIe", ["NVIDIA H100 PCIe", "h100_pcie"]),
        ("A100", ["NVIDIA A100-SXM4-80GB", "NVIDIA A100 80GB PCIe"]),
        ("A100-40GB", ["NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB", "a100 40 GB", "A100-40G"]),
        ("L40S", ["NVIDIA L40S"]),
        ("RTX4090", ["NVIDIA GeForce RTX 4090", "rtx4090", "4090"]),
        ("RTX5090", ["NVIDIA GeForce RTX 5090"]),
        ("RTX-PRO-6000", ["NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtxpro6000"]),
        (None, ["NVIDIA GH200 480GB", "NVIDIA RTX 6000 Ada Generation", "NVIDIA RTX A1000", "NVIDIA L40"]),
    ],
)
def test_gpus_are_known_as_cuda_names_them_and_as_people_type_them(expected, names):
    assert {model and model.name for model in map(find_gpu, names)} == {expected}


def test_the_real_cache_moves_the_predicted_bytes_over_a_simulated_disk():
    found = depth.measure(REFERENCE | {"num_hidden_layers": 3}, "4GiB", "7GB/s", steps=1, gpu_memory="8GiB")
    assert found["disk_bytes"] == pytest.approx(found["predicted_disk_bytes"], rel=0.01) and found["disk_bytes"] > 1e9


@pytest.mark.slow
def test_a_run_takes_no_more_memory_than_planned(tmp_path, device):
    config = tiny_config(hidden_size=512, intermediate_size=1536, num_hidden_layers=4, vocab_size=4096)
    store, data = (
        make_store(tmp_path, tiny_model(config)),
        write_jsonl(tmp_path / "rows.jsonl", random_rows(8, 256, 256)),
    )
    options = (store, "--data", data, "--batch-size", 4, "--device", device, "--cache-size", "64MiB")
    plan = json.loads(run_cli("plan", *options, "--json").stdout)
    assert run_cli("train", *options).returncode == 0
    stats = mt.stats(store)
    assert stats["peak_host_bytes"] <= plan["host_bytes"] and stats["peak_gpu_bytes"] <= plan["gpu_bytes"]


@pytest.mark.parametrize("window", [False, True])
@pytest.mark.parametrize(
    ("lengths", "options"),
    [(range(100, 250, 4), {"batch_size": 64, "eval_split": 0.5}), ([100] * 4 + [250] * 2, {"batch_size": 4})],
    ids=["held-out", "no step is typical"],
)
def test_the_planned_step_is_no_larger_than_the_fullest(tmp_path, monkeypatch, lengths, options, window):
    store, rows = make_store(tmp_path), [row for length in lengths for row in random_rows(1, length, length)]
    options = options | {"no_shuffle": True, "device": "cpu"}
    if window:
        with_window(monkeypatch)
    plan = mt.plan(store, rows, **options)
    mt.train(store, rows, **options)
    fullest = max(line["tokens"] for line in metrics_of(store))
    assert 0.85 * fullest < plan["tokens"] <= fullest and plan["disk_write_bytes"] == 0


def test_two_sources_of_evaluation_are_refused_as_train_does(tmp_path):
    with pytest.raises(mt.MegatrainError, match="--eval-split and --eval-data both"):
        mt.plan(make_store(tmp_path), random_rows(8), eval_data=random_rows(2), eval_split=0.5)
