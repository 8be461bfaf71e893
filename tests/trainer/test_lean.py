"""The lighter kinds of state, the update inside backward, and Muon, in whole runs."""

import json
import logging
import re
import time
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import zarr

import megatrain_tiered as mt
from megatrain_tiered.common.quantities import KIB, MIB
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.engine.engine import Engine
from tests.fake_kvikio import fake_kvikio
from tests.support import (
    assert_same_bits,
    flat,
    make_store,
    masters,
    metrics_of,
    padded_batch,
    random_rows,
    slow,
    tensors_in,
    tiny_config,
    tiny_model,
    with_slices,
    with_spare_gpu_memory,
)

ROWS = random_rows(6)
COMMON = {"device": "cpu", "learning_rate": 1e-3, "lr_scheduler_type": "constant", "weight_decay": 0.1, "max_steps": 5}
MODES = {
    "lean": {"lean": True},
    "8-bit": {"optim": "adamw_8bit", "freeze": ["up_proj"]},  # whole chunks of a tile that trains
    "24-bit": {"master_bits": 24, "compute_dtype": "fp32", "freeze": ["mlp"]},
    "muon": {"optim": "muon", "master_bits": 24, "freeze": ["gate_proj"]},
    "lean-muon": {"optim": "muon", "lean": True, "freeze": ["k_proj", "layers.1"]},
}


def trained(store, folder, stops=(), **options):
    options = COMMON | {"compute_dtype": "bf16", "micro_batch_size": 2} | options
    for stop in (*stops, None):
        mt.train(store, ROWS, output_dir=folder, stop_after=stop, **options)
    return masters(folder)


def distance(found, expected, start):
    return float((flat(found) - flat(expected)).norm() / (flat(expected) - flat(start)).norm())


def adamw(parameters):
    groups = [
        {"params": [each for each in parameters if (each.ndim > 1) == decays], "weight_decay": 0.1 * decays}
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, lr=1e-3)


def by_pytorch(model, optimizers, clip):
    for _ in range(COMMON["max_steps"]):
        model(**padded_batch(ROWS)).loss.backward()
        clip()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return dict(model.named_parameters())


@pytest.mark.parametrize("tied", [False, True])
def test_in_backward_is_pytorch_with_each_unit_clipped_to_its_share(tmp_path, device, tied):
    model = tiny_model(tiny_config(tie_word_embeddings=tied))
    store, named = make_store(tmp_path, model), dict(model.named_parameters())
    units = [[named[tensor.name] for tensor in unit.tensors] for unit in mt.Store.open(store).layout.units]
    norms = []

    def clip():
        norms.append(torch.stack([torch.nn.utils.clip_grad_norm_(unit, 1.8 / len(units) ** 0.5) for unit in units]))

    expected = by_pytorch(model, [adamw(list(named.values()))], clip)
    options = {"update": "in-backward", "compute_dtype": "fp32", "max_grad_norm": 1.8, "device": device}
    found = trained(store, tmp_path / "run", **options)
    assert (torch.stack(norms) > 1.8 / len(units) ** 0.5).any() and (torch.stack(norms) < 1.8 / len(units) ** 0.5).any()
    assert distance(found, expected, masters(store)) < 2e-4
    assert [line["grad_norm"] for line in metrics_of(tmp_path / "run")] == pytest.approx(
        [float(each.norm()) for each in norms], rel=1e-5
    )


@pytest.mark.parametrize("options", [{}, {"optim": "adamw_8bit", "master_bits": 24}, {"optim": "muon"}], ids=str)
def test_without_clipping_in_backward_changes_no_bit(tmp_path, device, options):
    store = make_store(tmp_path, tiny_model(tiny_config(tie_word_embeddings=True)))
    runs = (
        trained(store, tmp_path / each, update=each, max_grad_norm=0, device=device, **options)
        for each in ("after-step", "in-backward")
    )
    assert_same_bits(*runs)


def test_muon_is_pytorchs_on_the_layers_matrices_and_adamw_on_the_rest(tmp_path, device):
    def reference(noise):
        model = tiny_model()
        matrices = [each for name, each in model.named_parameters() if ".layers." in name and each.ndim == 2]
        muon = torch.optim.Muon(matrices, lr=1e-3, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
        rest = adamw([each for each in model.parameters() if all(each is not matrix for matrix in matrices)])

        def clip():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            for matrix in matrices:
                matrix.grad *= 1 + noise * torch.randn_like(matrix)

        return by_pytorch(model, [muon, rest], clip)

    store = make_store(tmp_path, tiny_model())
    found, start, expected = (
        trained(store, tmp_path / "run", optim="muon", compute_dtype="fp32", device=device),
        masters(store),
        reference(0),
    )
    # Its bf16 iteration makes this much of a change in the gradient's last bits.
    allowed = distance(reference(1e-6), expected, start)
    assert distance(found, expected, start) < 2 * allowed < 0.1


def test_muon_treats_each_expert_on_its_own(tmp_path):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 32}
    store = make_store(tmp_path, tiny_model(tiny_config("mixtral", **experts)))
    found = trained(store, tmp_path / "run", optim="muon", compute_dtype="fp32", max_steps=1, weight_decay=0)
    name = "model.layers.0.mlp.experts.down_proj"
    step = (masters(store)[name] - found[name]) / (1e-3 * 0.2 * max(found[name].shape[1:]) ** 0.5)
    assert ((torch.linalg.svdvals(step)[:, :8] - 1).abs() < 0.35).all()


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """In fp32, so that its remainders are not zero. A layer has several tiles even with 8-bit moments."""
    config = tiny_config(hidden_size=128, intermediate_size=640, tie_word_embeddings=True, attention_dropout=0.1)
    model = tiny_model(config)
    return make_store(tmp_path_factory.mktemp("lean"), model, chunk_size="64KiB")


@pytest.fixture(scope="module", params=MODES)
def baseline(request, store, tmp_path_factory):
    folder = tmp_path_factory.mktemp("baseline") / "run"
    return MODES[request.param], trained(store, folder, **MODES[request.param]), folder


@pytest.mark.parametrize(
    ("spare", "placement"),
    [
        (0, {"cache_size": "1344KiB", "stops": (2,)}),
        (3 * MIB, {"cache_size": "2MiB", "io": "mmap", "save_steps": 2, "eval_data": ROWS, "eval_steps": 3}),
        (MIB, {"cache_size": "2MiB", "io": "gds", "cache_policy": "lru"}),
    ],
    ids=["small-resumed", "tier", "gds"],
)
def test_placement_and_resuming_change_no_bit(store, baseline, tmp_path, monkeypatch, spare, placement):
    options, expected, _ = baseline
    with_spare_gpu_memory(monkeypatch, spare)
    with fake_kvikio() if placement.get("io") == "gds" else nullcontext():
        assert_same_bits(trained(store, tmp_path, **options, **placement), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("mode", MODES)
def test_on_a_gpu_neither_do_the_tier_and_a_small_cache(store, tmp_path, mode):
    options = MODES[mode] | {"device": "cuda"}
    paged = trained(store, tmp_path / "paged", (2,), gpu_tier="off", cache_size="1344KiB", **options)
    assert_same_bits(trained(store, tmp_path / "kept", **options), paged)


def test_the_result_is_near_the_exact_one_and_verifies_exports_and_forks(store, baseline, tmp_path):
    options, found, folder = baseline
    exact = {key: value for key, value in options.items() if key in ("compute_dtype", "freeze")}
    exact |= {"optim": "muon"} if options.get("optim") == "muon" else {}
    exact |= {"update": "in-backward"} if options.get("lean") else {}
    assert distance(found, trained(store, tmp_path / "exact", **exact), masters(store)) < 0.06
    assert not mt.verify(folder).problems
    mt.export(folder, tmp_path / "out", dtype="fp32")
    assert_same_bits(tensors_in(tmp_path / "out"), found)
    mt.train(folder, ROWS, output_dir=tmp_path / "fork", device="cpu", max_steps=1)
    assert_same_bits(masters(tmp_path / "fork", 0), found)


def test_stock_zarr_reads_a_lean_checkpoint(store, tmp_path):
    found = trained(store, tmp_path, lean=True)
    path = mt.Store.open(tmp_path).checkpoint_path(5)
    unit = zarr.open_group(path, mode="r")[mt.Store.open(tmp_path).layout.units[1].name]
    values = ((unit["weight"][:].astype(np.int32) << 16) + (unit["remainder_8"][:].astype(np.int32) << 8)).view(
        np.float32
    )
    for name, place in unit.attrs["tensors"].items():
        assert np.array_equal(values[place["offset"] :][: found[name].numel()], found[name].flatten())
    largest = np.abs(unit["exp_avg_8"][:].reshape(-1, 256)).max(1), unit["exp_avg_sq_8"][:].reshape(-1, 256).max(1)
    used = unit["moment_scales"][:].reshape(-1, 2).T > 0
    assert used.mean() > 0.9 and np.array_equal(largest, used * np.array([[127], [255]]))
    assert json.loads((path / "manifest.json").read_text())["format"] == 2


def test_long_rows_train_lean_as_short_ones_do(store, tmp_path, monkeypatch):
    options = {"lean": True, "compute_dtype": "fp32", "max_steps": 2}
    plain = make_store(tmp_path)
    whole = trained(plain, tmp_path / "whole", **options)
    with_slices(monkeypatch, 16)
    assert distance(trained(plain, tmp_path / "sliced", **options), whole, masters(plain)) < 0.02


@pytest.mark.parametrize("other", [{"optim": "muon"}, {"master_bits": 32}, {"update": "after-step"}], ids=str)
def test_resuming_with_other_state_is_refused_and_the_same_under_other_names_is_not(tmp_path, other):
    store = make_store(tmp_path)
    mt.train(store, ROWS, lean=True, stop_after=1, **COMMON)
    with pytest.raises(mt.MegatrainError, match=f"--{next(iter(other)).replace('_', '-')}.*--output-dir"):
        mt.train(store, ROWS, lean=True, **other, **COMMON)
    assert mt.train(store, ROWS, optim="paged_adamw_8bit", master_bits="24", update="in-backward", **COMMON).step == 5


def test_options_that_name_no_state_are_refused():
    for options, message in (({"optim": "sgd"}, "one of adamw, adamw_8bit, muon"), ({"master_bits": 16}, "32 or 24")):
        with pytest.raises(mt.MegatrainError, match=message):
            TrainOptions(**options)


def poison(monkeypatch, method, stage, step, spoil):
    original = getattr(Compute, method)

    def poisoned(self, at, *arguments):
        original(self, at, *arguments)
        if at == stage and step in (None, self._seed[1]):
            spoil(self.buffers)

    monkeypatch.setattr(Compute, method, poisoned)


def test_a_unit_whose_gradient_is_not_finite_stays_as_it_was(tmp_path, monkeypatch, caplog):
    store = make_store(tmp_path)
    poison(monkeypatch, "backward", 2, 2, lambda buffers: buffers.accumulators[0][:1].fill_(torch.inf))
    trained(store, tmp_path / "run", lean=True, max_steps=2, save_steps=1, save_total_limit=2)
    before, after = (masters(tmp_path / "run", step) for step in (1, 2))
    assert {name for name in before if before[name].equal(after[name])} == {
        name for name in before if ".layers.1." in name
    }
    assert "stay as they were" in caplog.text and not metrics_of(tmp_path / "run")[1]["skipped"]


def test_a_loss_that_is_not_finite_skips_the_whole_step(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    expected = trained(store, tmp_path / "two", lean=True, max_steps=2, no_shuffle=True)
    poison(monkeypatch, "head", 4, 2, lambda buffers: buffers.loss.fill_(torch.nan))
    assert_same_bits(trained(store, tmp_path / "three", lean=True, max_steps=3, no_shuffle=True), expected)
    assert [line["skipped"] for line in metrics_of(tmp_path / "three")] == [False, True, False]


@pytest.mark.parametrize("options", [{"lean": True}, slow({"optim": "muon"})], ids=str)
def test_a_stop_at_any_moment_saves_a_whole_step(store, tmp_path, monkeypatch, options):
    options = options | {"max_steps": 3, "cache_size": "1344KiB"}
    expected, asked, may_stop = trained(store, tmp_path / "whole", **options), [0], Engine._may_stop_at
    for moment in (1, 12, 30, 45, 70, 500):

        def stop_in_step_2(engine, operation, moment=moment):
            asked[0] = asked[0] + 1 if engine.compute._seed[1] >= 2 else 0
            if asked[0] == moment or engine.compute._seed[1] == 3:
                engine.should_stop = lambda: True
            return may_stop(engine, operation)

        with monkeypatch.context() as patch:
            patch.setattr(Engine, "_may_stop_at", stop_in_step_2)
            trained(store, tmp_path / str(moment), **options)
        assert mt.Store.open(tmp_path / str(moment)).steps()[-1] in (1, 2)
        assert_same_bits(trained(store, tmp_path / str(moment), **options), expected)


def test_with_nothing_cached_a_step_moves_12_bytes_a_parameter_by_the_kernels_count(tmp_path):
    config = tiny_config(hidden_size=512, intermediate_size=1536, num_hidden_layers=4)
    store, counts = make_store(tmp_path, tiny_model(config), chunk_size=128 * KIB), []

    def count(metrics):
        found = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
        counts.append([int(found["rchar"]), int(found["wchar"])])

    options = {"compute_dtype": "bf16", "cache_size": 10 * 128 * KIB, "io": "direct", "no_save": True, "on_step": count}
    mt.train(store, random_rows(1, 4, 4), lean=True, **COMMON, **options)
    counted = np.array(counts[4]) - counts[1]
    read, written = counted / 3 / mt.stats(store)["parameters"]
    assert read + written <= 12.5 and 4.8 < written <= 5.2
    # The kernel saw all of it. At either end, transfers of up to the cache's size are under way.
    reported = [sum(line[key] for line in metrics_of(store)[2:]) for key in ("disk_read_bytes", "disk_write_bytes")]
    assert counted == pytest.approx(reported, abs=2 * options["cache_size"])


def test_a_run_that_uses_the_disk_names_lean_with_the_bytes_that_it_saves(store, tmp_path, caplog):
    def moved(name, **options):
        trained(store, tmp_path / name, cache_size="2MiB", no_save=True, **options)
        return sum(metrics_of(tmp_path / name)[-1][key] for key in ("disk_read_bytes", "disk_write_bytes"))

    with caplog.at_level(logging.INFO, logger="megatrain_tiered"):
        saving = moved("exact") / moved("lean", lean=True)
    (said,) = re.findall(r"With --lean.* ([\d.]+) times fewer", caplog.text)
    assert float(said) == pytest.approx(saving, rel=0.05)


def test_it_names_all_that_the_gain_needs(store, tmp_path, caplog):
    with caplog.at_level(logging.INFO, logger="megatrain_tiered"):
        trained(store, tmp_path / "run", optim="adamw_torch", update="in-backward", cache_size="1MiB", max_steps=1)
    (least,) = re.findall(r"With --lean --optim adamw_8bit, .* It needs a cache of (\S+B)", caplog.text)
    trained(store, tmp_path / "lean", lean=True, cache_size=least, max_steps=1)


def test_a_gradient_that_is_never_finite_ends_the_run_although_the_head_is_updated(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    poison(monkeypatch, "backward", 3, None, lambda buffers: buffers.accumulators[0][:1].fill_(torch.nan))
    with pytest.raises(mt.MegatrainError, match=r"in 10 steps in a row, up to step 10\. No step has been finite"):
        trained(store, tmp_path / "run", lean=True, max_steps=30, save_steps=2)
    assert mt.Store.open(tmp_path / "run").steps() == [0]


def test_such_steps_are_counted_across_a_pause(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    poison(monkeypatch, "backward", 3, None, lambda buffers: buffers.accumulators[0][:1].fill_(torch.nan))
    assert mt.train(store, ROWS, **COMMON | {"lean": True, "max_steps": 30, "stop_after": 6}).step == 6
    with pytest.raises(mt.MegatrainError, match="in 10 steps in a row, up to step 10"):
        mt.train(store, ROWS, **COMMON | {"lean": True, "max_steps": 30})


def test_max_time_begins_no_backward_that_would_end_after_it(tmp_path, monkeypatch):
    store, real, late = make_store(tmp_path), time.monotonic, [0]
    monkeypatch.setattr("megatrain_tiered.trainer.stopping.time", SimpleNamespace(monotonic=lambda: real() + late[0]))
    poison(monkeypatch, "backward", 0, None, lambda buffers: late.append(late.pop() + 1000))
    result = mt.train(store, ROWS, lean=True, max_time=2500, **COMMON)
    assert (result.out_of_time, result.step, late) == (True, 2, [2000])


def test_gds_has_slots_for_a_tile_of_the_smallest_chunks(tmp_path):
    store = make_store(tmp_path, tiny_model(tiny_config(intermediate_size=1024)), chunk_size="16KiB")
    options = {"optim": "adamw_8bit", "max_steps": 2, "cache_size": "2MiB"}
    with fake_kvikio():
        found = trained(store, tmp_path / "gds", io="gds", **options)
    assert_same_bits(found, trained(store, tmp_path / "direct", **options))
