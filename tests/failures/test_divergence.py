"""A run whose loss or weights stop being finite keeps its last good state, and says how to go on."""

import signal

import numpy as np
import pytest
import torch

import megatrain_tiered as mt
from megatrain_tiered.optim.adamw import AdamW
from megatrain_tiered.optim.optimizer import Segment, Update
from megatrain_tiered.planes import EXP_AVG, EXP_AVG_SQ, GRADIENT, REMAINDER, WEIGHT
from megatrain_tiered.store import encodings
from megatrain_tiered.store.finite import all_finite
from megatrain_tiered.store.writer import Writer
from tests.support import flat, make_store, masters, metrics_of, random_rows, tensors_in, tiny_model

ROWS = random_rows(48, vocabulary=200)
PLAIN = {"batch_size": 4, "device": "cpu", "compute_dtype": "fp32", "no_shuffle": True, "lr_scheduler_type": "constant"}
EXPLODING = PLAIN | {"learning_rate": 10, "weight_decay": 1}  # each step multiplies the weights by -9
RUINOUS = PLAIN | {"lean": True, "learning_rate": 1e8, "save_steps": 1}  # only the head stays finite after step 1
BAD_BATCH = [{"input_ids": [5, 2, 7]}] * 4


def with_embedding_row(tmp_path, token, value):
    model = tiny_model()
    model.get_input_embeddings().weight.data[token] = value
    return make_store(tmp_path, model)


def test_every_bf16_pattern_is_judged_as_torch_does():
    patterns = np.arange(1 << 16, dtype=np.uint16)
    expected = torch.from_numpy(patterns.view(np.int16)).view(torch.bfloat16).isfinite().tolist()
    assert [all_finite(np.array([0x3F80, each, 0xBF80], np.uint16).view(np.uint8)) for each in patterns] == expected


def test_the_nan_that_cuda_makes_stays_a_nan_as_a_weight(device):
    planes = {plane: torch.zeros(4096, dtype=torch.int16, device=device) for plane in (WEIGHT, REMAINDER)}
    planes |= {plane: torch.zeros(4096, device=device) for plane in (EXP_AVG, EXP_AVG_SQ, GRADIENT)}
    nans = torch.full((4096,), 0x7FFFFFFF, dtype=torch.int32, device=device).view(torch.float32)
    encodings.split(nans.view(torch.int32), planes[WEIGHT], planes[REMAINDER])
    update = Update(count=1, learning_rate=1, beta1=0.9, beta2=0.9, epsilon=1, weight_decay=0, clip_factor=1)
    AdamW(4096, torch.device(device)).apply(update, [Segment(0, 4096, decays=False)], planes)
    assert planes[WEIGHT].view(torch.bfloat16).isnan().all()


@pytest.mark.parametrize("ending", [{"max_steps": 19}, {"max_steps": 99}, {"max_steps": 99, "stop_after": 19}])
def test_a_diverged_run_fails_and_keeps_the_checkpoint_from_before(tmp_path, ending):
    store = make_store(tmp_path)
    with pytest.raises(mt.MegatrainError, match=r"diverged\. .*step 10 is kept\..*--output-dir and --init-step 10"):
        mt.train(store, ROWS, save_steps=10, **EXPLODING | ending)
    assert metrics_of(store)[-1]["skipped"]
    assert mt.Store.open(store).steps() == [0, 10]


def test_a_checkpoint_after_which_no_step_is_finite_is_not_the_advice(tmp_path):
    store = make_store(tmp_path)
    with pytest.raises(mt.MegatrainError) as failure:
        mt.train(store, ROWS, max_steps=99, save_steps=1, save_total_limit=2, **EXPLODING)
    _, earlier, newest = mt.Store.open(store).steps()
    assert failure.match(f"step {newest} is kept, but it may have diverged already.*--init-step {earlier}")


@pytest.mark.parametrize("ending", [{"max_steps": 8}, {"max_steps": 99}, {"max_steps": 99, "stop_after": 8}], ids=str)
def test_a_run_that_diverges_while_backward_still_updates_the_head_fails_too(tmp_path, ending):
    store = make_store(tmp_path)
    with pytest.raises(mt.MegatrainError, match=r"step 1 is kept, but it may have diverged already.*--init-step 0"):
        mt.train(store, ROWS, **RUINOUS | ending)
    assert not metrics_of(store)[-1]["skipped"]
    assert mt.Store.open(store).steps() == [0, 1]


def signal_at(step):
    return lambda metrics: metrics["step"] == step and signal.raise_signal(signal.SIGTERM)


def test_a_signal_in_the_last_step_does_not_make_such_a_run_a_success(tmp_path):
    store = make_store(tmp_path)
    with pytest.raises(mt.MegatrainError, match="has diverged"):
        mt.train(store, ROWS, max_steps=8, on_step=signal_at(8), **RUINOUS)
    assert mt.Store.open(store).steps() == [0, 1]


def test_checkpoints_that_signals_saved_meanwhile_are_not_the_advice(tmp_path):
    store = make_store(tmp_path)
    for step in (4, 7):
        with pytest.raises(SystemExit):
            mt.train(store, ROWS, max_steps=99, on_step=signal_at(step), **RUINOUS)
    with pytest.raises(mt.MegatrainError, match=r"step 7 is kept, but it may have diverged already.*--init-step 0"):
        mt.train(store, ROWS, max_steps=99, **RUINOUS)


def test_bad_rows_at_the_end_cost_only_their_own_steps(tmp_path):
    store = with_embedding_row(tmp_path, 2, float("nan"))
    mt.train(store, ROWS[:12], output_dir=tmp_path / "calm", **PLAIN)
    with pytest.raises(mt.MegatrainError, match=r"not finite in step 4\. .*step 3 is kept\. Export it"):
        mt.train(store, ROWS[:12] + BAD_BATCH, save_steps=2, **PLAIN)
    assert mt.Store.open(store).steps() == [0, 2, 3]
    assert flat(masters(store)).nan_to_num().equal(flat(masters(tmp_path / "calm")).nan_to_num())


def test_a_run_may_pause_at_a_skipped_step(tmp_path):
    store, rows = with_embedding_row(tmp_path, 2, float("nan")), ROWS[:4] + BAD_BATCH * 2 + ROWS[4:8]
    mt.train(store, rows, output_dir=tmp_path / "calm", **PLAIN)
    assert [mt.train(store, rows, stop_after=step, **PLAIN).step for step in (2, 3, 4)] == [2, 3, 4]
    assert flat(masters(store)).nan_to_num().equal(flat(masters(tmp_path / "calm")).nan_to_num())


def test_a_run_with_no_finite_step_fails(tmp_path):
    store = with_embedding_row(tmp_path, 2, float("nan"))
    with pytest.raises(mt.MegatrainError, match="No step has been finite"):
        mt.train(store, BAD_BATCH, **PLAIN)
    assert mt.Store.open(store).steps() == [0]


@pytest.mark.parametrize("cache_size", ["128KiB", "64MiB"])
def test_weights_that_overflow_while_the_loss_is_finite_are_not_saved(tmp_path, cache_size):
    store = with_embedding_row(tmp_path, 250, 1e36)  # no row has that token
    with pytest.raises(mt.MegatrainError, match=r"After step 4, model\.embed_tokens\.weight .*step 2 is kept"):
        mt.train(store, ROWS, max_steps=4, save_steps=2, cache_size=cache_size, **EXPLODING)
    assert not any(line["skipped"] for line in metrics_of(store))
    assert mt.Store.open(store).steps() == [0, 2]
    assert mt.verify(store).problems == []


def test_such_weights_in_a_store_are_not_exported(tmp_path, monkeypatch):
    store = with_embedding_row(tmp_path, 250, 1e36)
    monkeypatch.setattr(Writer, "_first_ruined_tensor", lambda _: None)  # as the first release saved them
    mt.train(store, ROWS, max_steps=4, save_steps=2, save_total_limit=2, **EXPLODING)
    with pytest.raises(mt.MegatrainError, match=r"At step 4, model\.embed_tokens\.weight .* has 0, 2\."):
        mt.export(store, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert mt.export(store, tmp_path / "out", step=2) == 2


def test_values_that_the_model_came_with_are_exported_with_a_warning(tmp_path, caplog):
    store = with_embedding_row(tmp_path, 250, float("inf"))
    mt.train(store, ROWS, max_steps=2, **PLAIN)
    mt.export(store, tmp_path / "out")
    assert "embed_tokens.weight has values that are not finite, as it had before training" in caplog.text
    assert tensors_in(tmp_path / "out")["model.embed_tokens.weight"][250].isinf().all()
