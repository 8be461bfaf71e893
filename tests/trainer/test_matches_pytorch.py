import pytest
import torch
from transformers import AutoModelForCausalLM

import megatrain_tiered as mt
from tests.support import (
    flat,
    make_store,
    masters,
    metrics_of,
    padded_batch,
    random_rows,
    snapshot,
    tiny_config,
    tiny_model,
    train_reference,
    weight_error,
)

PLAIN = {"no_shuffle": True, "lr_scheduler_type": "constant", "gpu_tier": "off"}


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_fp32_matches_transformers_with_adamw_and_clipping(tmp_path, device, tied):
    model = tiny_model(tiny_config("qwen2", tie_word_embeddings=tied))
    store, start, rows = make_store(tmp_path, model), snapshot(model), random_rows(80)
    shared = {"batch_size": 8, "learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}

    mt.train(
        store, rows, device=device, compute_dtype="fp32", micro_batch_size=3, cache_size="256KiB", **shared, **PLAIN
    )
    expected = train_reference(model.to(device), rows, steps=10, **shared)

    found = metrics_of(store)
    assert [line["micro_batches"] for line in found] == [3] * 10
    assert min(norm for _, norm in expected) > shared["max_grad_norm"]
    assert [line["loss"] for line in found] == pytest.approx([loss for loss, _ in expected], rel=1e-5)
    assert [line["grad_norm"] for line in found] == pytest.approx([norm for _, norm in expected], rel=1e-5)
    assert weight_error(store, model, start) <= 2e-4


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
def test_bf16_tracks_a_bf16_reference_with_fp32_masters(tmp_path, device, tied):
    model = tiny_model(tiny_config(tie_word_embeddings=tied))
    store, start, rows = make_store(tmp_path, model), snapshot(model), random_rows(16)
    shared = {"batch_size": 8, "learning_rate": 1e-3, "weight_decay": 0.1, "max_grad_norm": 0.1}
    compute = AutoModelForCausalLM.from_pretrained(tmp_path / "source", dtype=torch.bfloat16).to(device)

    mt.train(store, rows, device=device, compute_dtype="bf16", micro_batch_size=3, max_steps=10, **shared, **PLAIN)
    expected = train_reference(model.to(device), rows, steps=10, compute=compute, **shared)

    assert expected[-1][0] < expected[0][0] - 0.5
    assert [line["loss"] for line in metrics_of(store)] == pytest.approx([loss for loss, _ in expected], rel=1e-3)
    assert weight_error(store, model, start) < 0.05


def test_updates_far_below_one_bf16_step_add_up(tmp_path, device):
    store, steps, rate = make_store(tmp_path, tiny_model(dtype=torch.bfloat16)), 20, 1e-6
    name = "model.norm.weight"  # near 1, where bf16 steps by 4e-3 or more

    mt.train(store, random_rows(4), device=device, compute_dtype="bf16", max_steps=steps, learning_rate=rate, **PLAIN)

    before, after = masters(store, 0)[name], masters(store)[name]
    assert after.bfloat16().equal(before.bfloat16())
    # With a gradient that hardly changes, Adam moves each weight by the learning rate in every step.
    assert (after - before).abs().median().item() == pytest.approx(steps * rate, rel=0.1)


def test_short_last_batch_and_second_epoch_match(tmp_path):
    model = tiny_model()
    store, start, rows = make_store(tmp_path, model), snapshot(model), random_rows(11)
    for row in rows[::2]:
        row["labels"] = [-100] * 3 + row["input_ids"][3:]

    mt.train(
        store, rows, device="cpu", compute_dtype="fp32", batch_size=4, num_train_epochs=2, learning_rate=1e-3, **PLAIN
    )
    expected = train_reference(model, rows, batch_size=4, steps=6, learning_rate=1e-3)

    assert [line["loss"] for line in metrics_of(store)] == pytest.approx([loss for loss, _ in expected], rel=1e-5)
    assert weight_error(store, model, start) <= 2e-4


def test_evaluation_weighs_each_token_alike_and_changes_no_weight(tmp_path, device):
    store, rows, held_out = make_store(tmp_path), random_rows(16), random_rows(7, seed=1)
    options = {"device": device, "compute_dtype": "fp32", "batch_size": 4, "learning_rate": 1e-3}

    mt.train(store, rows, output_dir=tmp_path / "plain", **options)
    mt.train(store, rows, eval_data=held_out, eval_steps=3, **options)

    mt.export(store, tmp_path / "out")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(**padded_batch(held_out)).loss.item()
    assert [line["step"] for line in metrics_of(store) if "eval_loss" in line] == [3, 4]
    assert metrics_of(store)[-1]["eval_loss"] == pytest.approx(expected, rel=1e-5)
    assert flat(masters(store)).equal(flat(masters(tmp_path / "plain")))
