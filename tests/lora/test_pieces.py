"""Widening experts a few at a time changes no bit, and is chosen where its memory is worth its compute."""

import json
import logging
from contextlib import closing

import pytest
import torch
from transformers import AutoConfig

import megatrain_tiered as mt
from megatrain_tiered.common.quantities import KIB, MIB
from megatrain_tiered.model import experts
from megatrain_tiered.model.linear import Route, Routing
from megatrain_tiered.sizing import choices
from tests.engine.test_ordering import run as run_detecting
from tests.lora.test_placement import outcome
from tests.lora.test_quantised_base import RELEASES, release
from tests.support import assert_same_bits, random_rows, slow, with_slices, with_spare_gpu_memory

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


def test_pieces_do_not_race_with_the_next_layers_weights(tmp_path, monkeypatch):
    with_pieces(monkeypatch)
    store, options = kept_store(tmp_path, "mxfp4"), {"lora_r": 2, "max_steps": 2, "no_save": True}
    detector = run_detecting(store, tmp_path, monkeypatch, spare=100 * KIB, rows=random_rows(2), **options)
    assert detector.races == set()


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
    config = AutoConfig.for_model("gpt_oss", num_hidden_layers=8, vocab_size=32000).to_dict()
    (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": "mxfp4"}}))
    plan = mt.plan(tmp_path, keep_quantized=True, lora_r=16, batch_size=16, max_length=2048, **machine)
    assert plan["fits"] and any(NOTICE in sentence for sentence in plan["advice"]) == in_pieces
