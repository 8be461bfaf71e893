"""Resuming, stopping, freezing, and steps that go wrong."""

import logging
import re
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

import megatrain_tiered as mt
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.engine.engine import Engine
from megatrain_tiered.engine.transfers import Transfers
from megatrain_tiered.trainer import stopping
from tests.support import (
    COMMAND,
    first_gradients,
    flat,
    make_store,
    masters,
    metrics_of,
    random_rows,
    run_cli,
    snapshot,
    tiny_config,
    tiny_model,
    train_reference,
    weight_error,
    with_spare_gpu_memory,
    write_jsonl,
)

ROWS = random_rows(16)
SMALL_CACHE = {"cache_size": "256KiB", "gpu_tier": "off"}
OPTIONS = {"batch_size": 4, "learning_rate": 1e-3, "device": "cpu", "compute_dtype": "fp32"} | SMALL_CACHE
PLAIN = OPTIONS | {"no_shuffle": True, "lr_scheduler_type": "constant"}


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        (ROWS, {"learning_rate": 0.5}, r"--learning-rate was 0\.001 and is now 0\.5"),
        (ROWS, {"batch_size": 2}, "--batch-size was 4 and is now 2"),
        (ROWS, {"max_length": 16}, "other data: --max-length was not set and is now 16"),
        (ROWS[:-1], {}, "other data: its tokens differ"),
    ],
)
def test_resuming_another_run_is_refused(tmp_path, rows, changes, message):
    store = make_store(tmp_path)
    mt.train(store, ROWS, stop_after=2, **OPTIONS)
    with pytest.raises(mt.MegatrainError, match=f"at step 2 with .*{message}.*--output-dir"):
        mt.train(store, rows, **OPTIONS | changes)
    assert len(metrics_of(store)) == 2


def test_resuming_reuses_what_affects_rounding_or_says_that_it_does_not(tmp_path, caplog):
    store = make_store(tmp_path)
    mt.train(store, ROWS, stop_after=1, micro_batch_size=1, **OPTIONS | {"compute_dtype": "bf16"})
    with caplog.at_level(logging.WARNING):
        mt.train(store, ROWS, stop_after=2, **OPTIONS | {"compute_dtype": None})
        assert (mt.stats(store)["compute_dtype"], metrics_of(store)[-1]["micro_batches"]) == ("bf16", 4)
        assert caplog.text == ""
        mt.train(store, ROWS, max_steps=5, **OPTIONS)
    assert "compute_dtype was bf16, is fp32" in caplog.text
    assert "had 4 steps, and now has 5. That bends its linear learning-rate curve" in caplog.text


def test_a_finished_run_is_left_as_it_is(tmp_path):
    store = make_store(tmp_path)
    first, again = (mt.train(store, ROWS, **OPTIONS) for _ in range(2))
    assert first == again == mt.TrainResult(store, step=4, total_steps=4, out_of_time=False)
    assert len(metrics_of(store)) == 4


def test_a_refused_run_leaves_no_output_dir(tmp_path):
    with pytest.raises(mt.MegatrainError, match="row 1"):
        mt.train(make_store(tmp_path), [{"input_ids": [1, 999]}], output_dir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_each_epoch_has_every_row_once_in_an_order_of_its_own(tmp_path):
    store, rows = make_store(tmp_path), [{"input_ids": [5] * length} for length in range(2, 10)]
    mt.train(store, rows, **OPTIONS | {"batch_size": 1}, num_train_epochs=2, no_save=True)
    lengths = [line["tokens"] for line in metrics_of(store)]
    assert sorted(lengths[:8]) == sorted(lengths[8:]) == list(range(2, 10)) != lengths[:8] != lengths[8:]
    assert mt.Store.open(store).steps() == [0]


def test_rows_of_like_length_share_a_micro_batch(tmp_path):
    store = make_store(tmp_path)
    mt.train(store, random_rows(64, 2, 200), device="cpu", no_save=True)
    (line,) = metrics_of(store)
    assert line["padded_tokens"] < 1.2 * line["tokens"]
    assert line["micro_batches"] <= 10


def test_dropout_is_the_same_in_forward_and_recompute(tmp_path):
    """Only then is the gradient the slope of the loss, whose masks are a function of the seed and the step."""
    model = tiny_model(tiny_config("gpt2", attn_pdrop=0.3, embd_pdrop=0.3, resid_pdrop=0.3))
    loss, gradients = first_gradients(make_store(tmp_path, model), ROWS, micro_batch_size=6)
    norm, distance, losses = flat(gradients).norm().item(), 0.01, []
    for name, factor in (("ahead", 1), ("behind", -2)):
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                parameter.add_(gradients[key], alpha=factor * distance / norm)
        losses.append(first_gradients(make_store(tmp_path / name, model), ROWS, micro_batch_size=6)[0])
    assert (losses[0] - losses[1]) / (2 * distance) == pytest.approx(norm, rel=1e-3)
    other_masks, _ = first_gradients(tmp_path / "store", ROWS, output_dir=tmp_path / "other", init_step=0, seed=1)
    assert other_masks != pytest.approx(loss, rel=1e-5)


@pytest.mark.parametrize(
    ("patterns", "tied"),
    [
        (["embed_tokens", "layers.0."], False),
        (["lm_head", "mlp.up_proj", "layers.1."], True),
        (["layers.*.self_attn", "model.norm"], True),
        (["embed_tokens", "layers"], False),
    ],
)
def test_frozen_tensors_get_no_gradient_or_update(tmp_path, device, patterns, tied):
    model = tiny_model(tiny_config(tie_word_embeddings=tied))
    store, start = make_store(tmp_path, model), snapshot(model)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if any(re.search(pattern.replace(".", r"\.").replace("*", ".*"), name) for pattern in patterns):
            parameter.requires_grad_(False)

    mt.train(store, ROWS, freeze=patterns, weight_decay=0.1, **PLAIN | {"device": device})
    expected = train_reference(model, ROWS, batch_size=4, steps=4, learning_rate=1e-3, weight_decay=0.1)

    assert [line["grad_norm"] for line in metrics_of(store)] == pytest.approx([norm for _, norm in expected], rel=1e-5)
    assert weight_error(store, model, start) <= 2e-4
    found = masters(store)
    assert all(found[name].equal(each) for name, each in model.named_parameters() if not each.requires_grad)


def test_wholly_frozen_chunks_have_no_moments_and_are_not_written(tmp_path):
    store = make_store(tmp_path)
    mt.train(store, ROWS, freeze="layers.1.", **OPTIONS)
    old, new = (store / f"checkpoints/step-0000000{step}/layer-001" for step in (0, 4))
    chunks = [path.relative_to(new) for path in new.glob("*/c/*")]
    assert {chunk.parts[0] for chunk in chunks} == {"weight", "remainder"}
    assert all((new / chunk).samefile(old / chunk) for chunk in chunks)


@pytest.mark.parametrize(("pattern", "message"), [("decoder", "matches no tensor"), ("*", "leaves nothing to train")])
def test_a_useless_freeze_is_refused(tmp_path, pattern, message):
    with pytest.raises(mt.MegatrainError, match=message):
        mt.train(make_store(tmp_path), ROWS, freeze=pattern)


def poisoned(tmp_path):
    """A model whose loss is NaN on any row with token 2, which no random row has."""
    model = tiny_model()
    model.get_input_embeddings().weight.data[2] = float("nan")
    return model, make_store(tmp_path, model)


def test_a_non_finite_gradient_skips_its_update(tmp_path, device, caplog):
    model, store = poisoned(tmp_path)
    mt.train(store, [*ROWS[:4], *[{"input_ids": [5, 2, 7]}] * 4, *ROWS[4:]], **PLAIN | {"device": device})
    expected = train_reference(model, ROWS, batch_size=4, steps=4, learning_rate=1e-3)

    first, skipped, *rest = metrics_of(store)
    assert (skipped["skipped"], skipped["loss"], skipped["grad_norm"]) == (True, None, None)
    assert [line["loss"] for line in (first, *rest)] == pytest.approx([loss for loss, _ in expected], rel=1e-5)
    assert "Step 2 has loss nan" in caplog.text


def test_a_run_of_non_finite_gradients_stops_with_the_last_good_checkpoint(tmp_path):
    _, store = poisoned(tmp_path)
    with pytest.raises(mt.MegatrainError, match=r"not finite in 10 steps in a row, up to step 11.* step 1 is kept"):
        mt.train(store, [*ROWS[:4], *[{"input_ids": [5, 2, 7]}] * 60], save_steps=1, **PLAIN)
    assert mt.Store.open(store).steps() == [0, 1]


@pytest.mark.parametrize(
    ("owner", "method", "call", "saved"),
    [(Transfers, "update", 30, 2), (Compute, "head", 3, 2), (Compute, "backward", 7, 1)],
)
def test_a_signal_in_any_phase_saves_the_last_whole_step(tmp_path, monkeypatch, device, owner, method, call, saved):
    store, original, calls = make_store(tmp_path), getattr(owner, method), []
    options = OPTIONS | {"device": device, "micro_batch_size": 4}
    mt.train(store, ROWS, output_dir=tmp_path / "calm", **options)
    before = signal.getsignal(signal.SIGINT)  # which a job in the background ignores

    def interrupted(*arguments):
        if signal.getsignal(signal.SIGINT) is not before:  # not while the GPU warms up
            calls.append(method)
            if len(calls) == call:
                signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(owner, method, interrupted)
        mt.train(store, ROWS, **options)
    assert mt.Store.open(store).steps() == [0, saved]
    mt.train(store, ROWS, **options)
    assert flat(masters(store)).equal(flat(masters(tmp_path / "calm")))


def test_sigterm_and_max_time_commit_and_have_their_exit_status(tmp_path):
    store = make_store(tmp_path)
    train = ["train", store, "--data", write_jsonl(tmp_path / "rows.jsonl", ROWS), "--max-steps", 10**6]
    with subprocess.Popen([*COMMAND, *map(str, train)], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("Step 2/"))
        process.terminate()
        process.communicate()
    assert process.returncode == 128 + signal.SIGTERM
    assert mt.Store.open(store).steps() == [0, len(metrics_of(store))]

    result = run_cli(*train, "--max-time", "1s")
    assert (result.returncode, "Run the same command again" in result.stdout) == (75, True)


def test_max_time_stops_early_and_saves(tmp_path, monkeypatch):
    store, ahead = make_store(tmp_path), []
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 1200 * len(ahead)))
    result = mt.train(store, ROWS, max_time="1h", max_steps=100, save_steps=100, on_step=ahead.append, **OPTIONS)
    assert (result.step, result.out_of_time, mt.Store.open(store).steps()) == (3, True, [0, 3])


def test_by_default_a_run_saves_by_time(tmp_path, monkeypatch):
    store, ahead = make_store(tmp_path), []
    monkeypatch.setattr(stopping, "time", SimpleNamespace(monotonic=lambda: 200.0 * len(ahead)))
    mt.train(store, ROWS, max_steps=5, save_total_limit=9, on_step=ahead.append, **OPTIONS)
    assert mt.Store.open(store).steps() == [0, 2, 4, 5]


def test_a_run_that_cannot_fit_the_disk_is_refused_before_it_starts(tmp_path, monkeypatch):
    store = make_store(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1 << 20))
    with pytest.raises(mt.MegatrainError, match=r"This run needs 2\.\d+ MiB at .* 1 MiB is free.*--work-dir"):
        mt.train(store, ROWS, **OPTIONS)
    assert mt.train(store, ROWS, no_save=True).step == 1


@pytest.mark.parametrize("cut_step", [2, 4])
@pytest.mark.parametrize("spare_bytes", [0, 1 << 30])
def test_an_evaluation_that_a_signal_cut_short_runs_on_resuming(tmp_path, monkeypatch, cut_step, spare_bytes):
    with_spare_gpu_memory(monkeypatch, spare_bytes)
    store, evaluate, calls = make_store(tmp_path), Engine.evaluate, []
    options = OPTIONS | {"eval_data": ROWS[:8], "eval_steps": 0.5, "gpu_tier": "all"}
    mt.train(store, ROWS, output_dir=tmp_path / "calm", **options)

    def interrupted(*arguments):
        calls.append(arguments)
        if len(calls) == cut_step:  # each evaluation has two batches
            signal.raise_signal(signal.SIGTERM)
        return evaluate(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Engine, "evaluate", interrupted)
        mt.train(store, ROWS, **options)
    assert (metrics_of(store)[-1]["step"], "eval_loss" in metrics_of(store)[-1]) == (cut_step, False)
    assert mt.train(store, ROWS, **options) == mt.TrainResult(store, 4, 4, out_of_time=False)
    found, expected = ([line.get("eval_loss") for line in metrics_of(run)] for run in (store, tmp_path / "calm"))
    assert found == expected and [each is not None for each in found] == [False, True, False, True]
    assert flat(masters(store)).equal(flat(masters(tmp_path / "calm")))


def test_save_steps_may_be_a_share_of_the_run(tmp_path):
    store = make_store(tmp_path)
    mt.train(store, ROWS, max_steps=7, save_steps=0.25, save_total_limit=9, **OPTIONS)
    assert mt.Store.open(store).steps() == [0, 2, 4, 6, 7]


def test_the_count_of_trained_parameters_leaves_out_the_frozen(tmp_path, caplog):
    model = tiny_model()
    frozen = model.model.layers.state_dict().values()
    frozen_count = sum(each.numel() for each in frozen)
    caplog.set_level(logging.INFO, "megatrain_tiered")
    mt.train(make_store(tmp_path, model), ROWS, freeze="layers.", max_steps=1, **OPTIONS)
    assert f"Training {model.num_parameters() - frozen_count:,} parameters ({frozen_count:,} more" in caplog.text
