"""Widening experts a few at a time changes no bit, and is chosen where its memory is worth its compute."""

import json
import logging
import sys
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest
import torch
from transformers import AutoConfig

import megatrain_tiered as mt
from megatrain_tiered.common.quantities import GIB, KIB, MIB
from megatrain_tiered.model import experts
from megatrain_tiered.model.linear import Route, Routing
from megatrain_tiered.planner import fitting
from megatrain_tiered.sizing import choices, widening_choice
from tests.engine.test_ordering import run as run_detecting
from tests.lora.test_placement import outcome
from tests.lora.test_quantised_base import RELEASES, release
from tests.support import assert_same_bits, metrics_of, random_rows, slow, with_slices, with_spare_gpu_memory

NOTICE = "widens the experts anew"
ON_EXPERTS = {"lora_target_parameters": "experts.gate_up_proj,experts.down_proj"}


def with_pieces(monkeypatch):
    """As if no widened layer fitted. A piece has three experts of gate_up_proj, so the last one has fewer."""
    monkeypatch.setattr(experts, "_PIECE_ELEMENTS", 3 * 64 * 64)
    monkeypatch.setattr(choices, "_fits", lambda workload, resources, plan: plan.in_pieces)


def kept_store(folder, name):
    source = release(folder / "source", *RELEASES[name])
    return mt.convert(source, folder / "store", keep_quantized=True, chunk_size="16KiB").path


@pytest.mark.parametrize(
    ("name", "options", "placement"),
    [
        ("mxfp4", ON_EXPERTS, {}),
        ("fp8 experts", {"compute_dtype": "fp32"}, {"spare": 64 * MIB}),  # which holds every layer
        slow(
            "fp8 by tensor",
            {"lora_modules_to_save": "layers.0.mlp.experts", "lora_target_modules": "q_proj"},
            {"slices": 16},
        ),
        slow("mxfp4", {"torch_compile": True}, {}),
        slow("fp8 experts", {"torch_compile": True}, {"spare": 64 * MIB}),
    ],
    ids=["adapted", "held", "saved-slices", "compiled", "compiled-held"],
)
def test_pieces_change_no_bit(tmp_path, monkeypatch, caplog, device, name, options, placement):
    caplog.set_level(logging.INFO, "megatrain_tiered")
    store, rows, results = kept_store(tmp_path, name), random_rows(6), []
    options = {"lora_r": 4, "max_steps": 2, "learning_rate": 1e-2, "compute_dtype": "bf16", "device": device} | options
    with_spare_gpu_memory(monkeypatch, placement.get("spare", 1))
    if "slices" in placement:
        with_slices(monkeypatch, placement["slices"])
    else:
        options["micro_batch_size"] = 3
    for folder in ("whole", "pieces"):
        results.append(outcome(mt.train(store, rows, output_dir=tmp_path / folder, eval_data=rows, **options).store))
        assert (NOTICE in caplog.text) == (folder == "pieces")
        with_pieces(monkeypatch)
    assert_same_bits(*results)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_product_in_pieces_is_the_whole_one_however_uneven_the_experts_rows(monkeypatch, device, transposed):
    width = 1440 if device == "cuda" else 32  # Hopper's kernel has other tiles from 128 rows an expert and 128 columns
    counts = torch.tensor([900, 700, 0, 0, 1, 0, 40, 90, 333], device=device)
    ends, weight = counts.cumsum(0).int(), torch.randn(len(counts), width, 2 * width, device=device).bfloat16()
    weight, made = weight if transposed else weight.mT.contiguous(), []
    inputs, gradient = (torch.randn(int(ends[-1]), size, device=device).bfloat16() for size in (width, 2 * width))
    monkeypatch.setattr(experts, "_PIECE_ELEMENTS", 2 * weight[0].numel())

    def products(route):
        with closing(Routing()) as routing:
            routing.set({weight.data_ptr(): route})
            forward = experts._product(inputs, weight, ends, transposed)
            return {
                "forward": forward,
                "backward": experts._product_backward(gradient, inputs, weight, ends, transposed),
            }

    found = products(Route(None, pieces=lambda first, stop: made.append(first) or weight[first:stop].clone()))
    assert_same_bits(found, products(Route(None)))
    assert made == 2 * [0, 4, 6, 8]  # a piece without rows is not widened


def test_pieces_do_not_race_with_the_next_layers_weights(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "megatrain_tiered")
    with_pieces(monkeypatch)
    store, options = kept_store(tmp_path, "mxfp4"), {"lora_r": 2, "max_steps": 2, "no_save": True}
    detector = run_detecting(store, tmp_path, monkeypatch, spare=100 * KIB, rows=random_rows(2), **options)
    assert NOTICE in caplog.text and detector.races == set()


def test_a_run_that_a_timing_moves_to_pieces_resumes_to_the_same_bits(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "megatrain_tiered")
    monkeypatch.setattr(experts, "_PIECE_ELEMENTS", 1)
    store, rows = kept_store(tmp_path, "mxfp4"), random_rows(4)
    options = {"lora_r": 2, "max_steps": 2, "compute_dtype": "bf16", "device": "cpu", "cache_size": "128KiB"}
    for folder, stop, in_pieces in (("whole", None, False), ("moved", 1, False), ("moved", None, True)):
        monkeypatch.setattr(widening_choice, "rough_seconds", partial(seconds_preferring, in_pieces))
        mt.train(store, rows, output_dir=tmp_path / folder, stop_after=stop, **options)
        assert (NOTICE in caplog.text) == in_pieces
    assert_same_bits(outcome(tmp_path / "moved"), outcome(tmp_path / "whole"))


def seconds_preferring(in_pieces, workload, speeds, plan, placed):
    return 1.0 if plan.in_pieces == in_pieces else 2.0


def test_a_widening_kernel_that_cannot_be_built_leaves_an_eager_run(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("megatrain_tiered.engine.kernels.fuses", lambda *_: True)
    monkeypatch.setitem(sys.modules, "megatrain_tiered.store.fused_widening", None)
    options = {"lora_r": 2, "max_steps": 1, "compute_dtype": "bf16", "device": "cpu", "torch_compile": True}
    result = mt.train(kept_store(tmp_path, "mxfp4"), random_rows(2), optim="muon", **options)  # it compiles no update
    assert "Compiling failed, so this run is not compiled" in caplog.text and metrics_of(result.store)[-1]["step"] == 1


def plan_of(folder, **machine):
    config = AutoConfig.for_model("gpt_oss", num_hidden_layers=8, vocab_size=32000).to_dict()
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    return mt.plan(folder, keep_quantized=True, lora_r=16, batch_size=16, max_length=2048, **machine)


@pytest.mark.parametrize(
    ("machine", "in_pieces"),
    [
        ({"gpu_model": "H200", "gpu_memory": "22GiB", "host_memory": "4GiB", "disk_bandwidth": "0.5GB/s"}, True),
        ({"gpu_model": "RTX4090", "host_memory": "4GiB", "disk_bandwidth": "28GB/s"}, False),
        slow({"gpu_model": "H200", "host_memory": "4GiB", "disk_bandwidth": "0.5GB/s"}, False),
        slow({"gpu_model": "RTX3080", "host_memory": "64GiB", "disk_bandwidth": "28GB/s"}, True),
    ],
    ids=["waits-for-the-disk", "computes", "needs-no-disk", "fits-only-so"],
)
def test_plan_takes_pieces_where_they_are_faster_or_needed(tmp_path, machine, in_pieces):
    plan = plan_of(tmp_path, **machine)
    assert plan["fits"] and any(NOTICE in sentence for sentence in plan["advice"]) == in_pieces


def test_plan_weighs_three_widenings_a_micro_batch_against_two_a_layer(tmp_path):
    machine = {"gpu_model": "H200", "gpu_memory": "22GiB", "disk_bandwidth": "0.5GB/s"}
    pieced, whole = (plan_of(tmp_path, host_memory=each, **machine) for each in ("4GiB", "64GiB"))
    once = 8 * 128 * 3 * 2880**2 * 4 / 3.44e12  # by the planner's documented rates
    further = pieced["compute_seconds"] - whole["compute_seconds"]
    assert further == pytest.approx((3 * pieced["micro_batches"] - 2) * once, rel=0.1)
    assert pieced["gpu_tier_bytes"] - whole["gpu_tier_bytes"] == pytest.approx(6.1e9, rel=0.02)


def test_more_gpu_memory_never_quarters_a_micro_batch_or_changes_that_of_a_resumed_run(tmp_path, monkeypatch):
    seen, fit_into = [], fitting.fit_into
    monkeypatch.setattr(fitting, "fit_into", lambda *arguments: seen.append(arguments) or fit_into(*arguments))
    plan_of(tmp_path, gpu_model="H200", host_memory="64GiB", disk_bandwidth="7GB/s")
    workload, resources, _ = seen[0]
    gpus = [replace(resources, gpu_bytes=each) for each in range(9 * GIB, 21 * GIB, GIB // 2)]
    plans = [choices.plan_batches(workload, each, {}) for each in gpus]
    assert {each.in_pieces for each in plans} == {False, True}
    for number, first in enumerate(plans):
        assert all(2 * each.grouping.tokens >= first.grouping.tokens for each in plans[number:])
        assert all(
            choices.plan_batches(workload, each, first.rounding).rounding == first.rounding for each in gpus[number:]
        )
