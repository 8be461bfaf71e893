import pytest
import torch

import megatrain_tiered as mt
from megatrain_tiered.model.probe import RECURRENT, TESTED
from tests.architectures import NAMES, VISION, architecture
from tests.support import (
    assert_same_bits,
    first_gradients,
    flat,
    make_store,
    padded_batch,
    random_rows,
    relative_error,
    tensors_in,
)

ROWS = random_rows(5, 12, 30)


def expected_gradients(model):
    loss = model.train()(**padded_batch(ROWS), use_cache=False).loss
    loss.backward()
    return loss.item(), {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_each_close(found, expected):
    assert found.keys() == expected.keys()
    floor = 1e-7 * flat(expected).norm()  # a key's bias has no gradient but rounding
    for name, gradient in expected.items():
        assert (found[name] - gradient).norm() <= 2e-5 * gradient.norm() + floor, name


def test_every_architecture_that_skips_the_probe_is_tested_here():
    assert set(NAMES) == TESTED


@pytest.mark.parametrize("name", NAMES)
def test_loss_and_every_gradient_match_transformers(tmp_path, device, name):
    model = architecture(name)
    loss, gradients = first_gradients(make_store(tmp_path, model), ROWS, device=device, micro_batch_size=2)
    expected_loss, expected = expected_gradients(model)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_each_close(gradients, expected)


@pytest.mark.parametrize("name", NAMES)
def test_bf16_is_as_near_to_fp32_as_transformers_own_bf16(tmp_path, device, name):
    model = architecture(name)
    loss, gradients = first_gradients(make_store(tmp_path, model), ROWS, device=device, compute_dtype="bf16")
    narrow = type(model).from_pretrained(tmp_path / "source", dtype=torch.bfloat16, attn_implementation="eager")
    (exact_loss, exact), (_, rounded) = expected_gradients(model), expected_gradients(narrow)
    assert loss == pytest.approx(exact_loss, rel=1e-3)
    assert relative_error(flat(gradients), flat(exact)) < 2 * relative_error(flat(rounded), flat(exact))


@pytest.mark.parametrize("name", NAMES)
def test_convert_then_export_matches_save_pretrained(tmp_path, name):
    mt.export(make_store(tmp_path, architecture(name, torch.bfloat16)), tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), tensors_in(tmp_path / "source"))


@pytest.mark.parametrize("name", NAMES)
def test_random_init_has_the_names_and_spread_of_the_models_own(tmp_path, name):
    sample = architecture(name)
    model = type(sample)(sample.config)
    model.save_pretrained(tmp_path / "source")
    mt.export(mt.convert(tmp_path / "source", tmp_path / "store", random_init=True).path, tmp_path / "out")
    found, expected = tensors_in(tmp_path / "out"), tensors_in(tmp_path / "source")
    assert {key: value.shape for key, value in found.items()} == {key: value.shape for key, value in expected.items()}
    for key, value in expected.items():
        if value.min() == value.max():
            assert found[key].equal(value), key
        elif value.numel() >= 2048:
            assert found[key].std().item() == pytest.approx(value.std().item(), rel=0.15), key


@pytest.mark.parametrize("name", [name for name in NAMES if name not in RECURRENT])
def test_isolated_packing_gives_the_loss_and_gradients_of_separate_rows(tmp_path, name):
    model = architecture(name)
    store = make_store(tmp_path, model)
    loss, gradients = first_gradients(store, ROWS, packing="isolated", max_length=64, micro_batch_size=2)
    expected_loss, expected = expected_gradients(model)
    assert loss == pytest.approx(expected_loss, rel=1e-6)
    assert_each_close(gradients, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "mistral", "gpt_oss"])
def test_isolated_packing_in_bf16_on_the_gpu(tmp_path, name):
    store, options = make_store(tmp_path, architecture(name)), {"device": "cuda", "compute_dtype": "bf16"}
    _, packed = first_gradients(store, ROWS, packing="isolated", max_length=64, output_dir=tmp_path / "run", **options)
    _, apart = first_gradients(store, ROWS, **options)
    assert relative_error(flat(packed), flat(apart)) < 0.03


@pytest.mark.parametrize("name", sorted(RECURRENT))
def test_isolated_packing_is_refused_where_documents_would_leak(tmp_path, name):
    with pytest.raises(mt.MegatrainError, match="cannot use --packing isolated: its tokens would see earlier"):
        mt.train(make_store(tmp_path, architecture(name)), ROWS, packing="isolated")


@pytest.mark.parametrize("name", VISION)
def test_a_vision_tower_is_carried_through_training_unchanged(tmp_path, name):
    model = architecture(name)
    store = make_store(tmp_path, model)
    mt.train(store, ROWS, learning_rate=1e-3, weight_decay=0.1)
    mt.export(store, tmp_path / "out")
    loaded, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    for key, value in model.named_parameters():
        assert loaded.get_parameter(key).equal(value) == ("language_model" not in key and "lm_head" not in key), key
