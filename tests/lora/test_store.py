"""What a LoRA run keeps in its store, and what it refuses."""

import json
import shutil
from contextlib import nullcontext

import peft
import pytest
import torch
import zarr
from safetensors.torch import load_file, save_file

import megatrain_tiered as mt
from tests.architectures import architecture
from tests.lora.support import adapter_of, exported_adapter, with_adapter
from tests.support import assert_same_bits, flip, invoke, make_store, random_rows, tiny_config, tiny_model, write_jsonl

ROWS = random_rows(8)
RUN = {"device": "cpu", "batch_size": 4, "learning_rate": 1e-2}
Q_PROJ = "model.layers.1.self_attn.q_proj"


@pytest.fixture
def store(tmp_path):
    return make_store(tmp_path)


def files_in(folder):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns, path.read_bytes())
        for path in folder.rglob("*")
        if path.is_file()
    }


def test_the_base_never_changes_and_a_checkpoint_has_only_what_trains(store, tmp_path):
    base = store / "checkpoints/step-00000000"
    before, description = files_in(base), (store / "store.json").read_bytes()

    mt.train(store, ROWS, lora_r=2, lora_target_modules="q_proj", max_steps=4, save_steps=1, lean=True, **RUN)
    mt.train(store, ROWS, lora_r=4, output_dir=tmp_path / "sweep", init_step=0, **RUN)

    assert (files_in(base), (store / "store.json").read_bytes()) == (before, description)
    units = dict(zarr.open_group(store / "checkpoints/step-00000004", mode="r").groups())
    assert {name: len(unit.attrs["tensors"]) for name, unit in units.items()} == {
        f"layer-00{n}-adapter": 2 for n in range(3)
    }
    shared = [
        {path.stat().st_ino for path in each.glob("checkpoints/step-00000000/*/*/c/*")}
        for each in (store, tmp_path / "sweep")
    ]
    assert shared[0] == shared[1] != set()
    assert mt.verify(store) == mt.Verification([0, 4], [])
    assert (mt.stats(store)["parameters"], mt.stats(store)["trainable_parameters"]) == (
        tiny_model().num_parameters(),
        3 * 2 * 128,
    )


def test_a_tensor_is_read_with_its_adapter_merged(store, tmp_path):
    mt.train(store, ROWS, lora_r=2, **RUN)
    adapter, opened = exported_adapter(store, tmp_path / "adapter"), mt.Store.open(store)
    a, b = (adapter[f"base_model.model.{Q_PROJ}.lora_{each}.weight"] for each in "AB")
    assert b.any()
    torch.testing.assert_close(opened.tensor(f"{Q_PROJ}.weight"), opened.tensor(f"{Q_PROJ}.weight", 0) + 2 * b @ a)


def test_damage_to_the_base_spares_the_adapter(store, tmp_path):
    mt.train(store, ROWS, lora_r=2, **RUN)
    flip(store / "checkpoints/step-00000000/layer-001/weight/c/0")

    assert mt.verify(store).intact == []
    with pytest.raises(mt.MegatrainError, match=r"base model in step 0 is damaged.*--adapter"):
        mt.export(store, tmp_path / "merged")
    with pytest.raises(mt.MegatrainError, match="Nothing was dropped"):
        mt.rollback(store, 2)
    assert len(exported_adapter(store, tmp_path / "adapter")) == 42


def test_damage_to_the_moments_is_answered_with_a_way_on_that_works(store, tmp_path):
    mt.train(store, ROWS, lora_r=2, **RUN)
    flip(store / "checkpoints/step-00000002/layer-001-adapter/exp_avg/c/0")

    with pytest.raises(
        mt.MegatrainError, match=r"--adapter --step 2`, and train on .* `--output-dir NEW --init-adapter"
    ):
        mt.train(store, ROWS, lora_r=2, max_steps=4, **RUN)

    kept = exported_adapter(store, tmp_path / "kept")
    mt.train(store, ROWS, init_adapter=tmp_path / "kept", output_dir=tmp_path / "new", **RUN | {"learning_rate": 0})
    assert_same_bits(exported_adapter(tmp_path / "new", tmp_path / "again"), kept)


def test_a_run_resumes_without_the_adapter_that_it_began_with(store, tmp_path):
    with_adapter(tiny_model(), tmp_path / "start")
    mt.train(store, ROWS, init_adapter=tmp_path / "start", stop_after=1, **RUN)
    shutil.rmtree(tmp_path / "start")
    assert (
        mt.plan(store, ROWS, init_adapter=tmp_path / "start", **RUN)["trainable_parameters"]
        == mt.stats(store)["trainable_parameters"]
    )
    assert mt.train(store, ROWS, init_adapter=f"{tmp_path}/start/", **RUN).step == 2


def test_resuming_needs_the_same_adapter_and_a_new_run_a_clear_start(store, tmp_path):
    mt.train(store, ROWS, lora_r=2, stop_after=1, **RUN)
    for options, message in [({"lora_r": 4}, "--lora-r was 2 and is now 4"), ({}, "--lora-r was 2 and is now not set")]:
        with pytest.raises(mt.MegatrainError, match=message):
            mt.train(store, ROWS, **options, **RUN)
    with pytest.raises(mt.MegatrainError, match=r"Step 1 of .* is an adapter.*--init-step 0.*--init-adapter"):
        mt.train(store, ROWS, lora_r=2, output_dir=tmp_path / "new", **RUN)
    assert not (tmp_path / "new").exists()
    assert mt.train(store, ROWS, lora_r=2, lora_alpha=4, lora_target_modules="all-linear", **RUN).step == 2


def test_an_adapter_can_follow_a_full_run(store, tmp_path):
    mt.train(store, ROWS, master_bits=24, **RUN)
    with pytest.raises(mt.MegatrainError, match="--adapter needs a run with --lora-r, but step 2"):
        mt.export(store, tmp_path / "out", adapter=True)
    run = mt.train(store, ROWS, lora_r=2, output_dir=tmp_path / "lora", **RUN).store
    assert mt.Store.open(run).tensor("lm_head.weight").equal(mt.Store.open(store).tensor("lm_head.weight"))


CHOICES = "can name embed_tokens, q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj, lm_head"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_target_modules": "query"}, f"query matches nothing.*{CHOICES}"),
        ({"lora_target_modules": ["q_proj", "vproj"]}, f"'vproj' matches nothing.*{CHOICES}"),
        ({"lora_target_modules": ".*query.*"}, f"matches nothing.*{CHOICES}"),
        ({"lora_target_modules": "(q_proj"}, "PEFT refuses"),
        ({"lora_target_modules": "mlp"}, f"PEFT refuses.*it cannot adapt a LlamaMLP.*{CHOICES}"),
        ({"lora_target_modules": "lm_head,q_proj", "lora_modules_to_save": "lm_head"}, "'lm_head' is in .* and in"),
        ({"lora_target_modules": "none", "lora_modules_to_save": "lm_head"}, "needs --lora-target-parameters"),
        ({"lora_target_modules": "all-linear,lm_head"}, "stand alone"),
        ({"lora_target_modules": "none"}, CHOICES),
        ({"lora_target_parameters": "experts.down_proj"}, "'experts.down_proj' matches nothing"),
        ({"lora_modules_to_save": "head"}, "--lora-modules-to-save 'head' matches nothing.*input_layernorm"),
        ({"freeze": "embed_tokens"}, "matches no tensor"),
        ({"lora_r": None, "lora_alpha": 8}, "--lora-alpha is an option of LoRA, which --lora-r turns on"),
        ({"lora_r": 0}, "from 1 to 4096"),
        ({"init_adapter": "nowhere"}, "has no adapter_config.json"),
    ],
)
def test_a_target_that_matches_nothing_is_refused(store, options, message):
    with pytest.raises(mt.MegatrainError, match=message):
        mt.train(store, ROWS, **{"lora_r": 2} | options, **RUN)
    assert mt.Store.open(store).steps() == [0]


@pytest.mark.parametrize(
    ("config", "settings", "options", "message"),
    [
        (
            {"hidden_size": 32},
            {},
            {},
            rf"not one of this model.*the shape \(4, 32\), and would need \(4, 64\).*{CHOICES}",
        ),
        (
            {"num_hidden_layers": 2},
            {"target_modules": ["q_proj"]},
            {},
            "not one of this model: it has no model.layers.2",
        ),
        ({"num_hidden_layers": 4}, {}, {}, "it has model.layers.3.*which this model lacks"),
        ({"model_type": "gpt_neox"}, {}, {}, f"matches nothing.*{CHOICES}"),
        ({}, {"use_dora": True}, {}, "has use_dora True"),
        ({}, {"bias": "all"}, {}, "has bias 'all'"),
        ({}, {"init_lora_weights": "olora"}, {}, "has init_lora_weights 'olora'"),
        ({}, {}, {"lora_modules_to_save": "norm"}, "'norm' matches nothing in the adapter in"),
        ({}, {}, {"lora_alpha": 3}, "--lora-alpha is 3.0, but the adapter in .* has 8"),
    ],
)
def test_an_adapter_of_another_model_or_kind_is_refused(store, tmp_path, config, settings, options, message):
    with_adapter(tiny_model(tiny_config(**config)), tmp_path / "start", **settings)
    with pytest.raises(mt.MegatrainError, match=message):
        mt.train(store, ROWS, init_adapter=tmp_path / "start", **options, **RUN)


@pytest.mark.parametrize(
    ("vocabulary", "change", "message"),
    [(256, 0, None), (256, 1, "its own lm_head.weight"), (260, 0, r"\(260, 64\), and not")],
)
def test_embeddings_that_are_saved_with_an_adapter_must_be_the_models(store, tmp_path, vocabulary, change, message):
    adapted = with_adapter(tiny_model(tiny_config(vocab_size=vocabulary)), tmp_path / "start")
    adapted.get_output_embeddings().weight.data[-1] += change
    adapted.save_pretrained(tmp_path / "start", save_embedding_layers=True)
    with pytest.raises(mt.MegatrainError, match=message) if message else nullcontext():
        assert mt.train(store, ROWS, init_adapter=tmp_path / "start", lora_target_modules="q_proj", **RUN).step == 2
        assert mt.stats(store)["trainable_parameters"] == adapted.get_nb_trainable_parameters()[0]


def test_an_adapter_with_a_module_for_each_expert_starts_as_peft_loads_it(tmp_path):
    """That is how they were saved under transformers 4."""
    model, folder = architecture("mixtral"), tmp_path / "start"
    store, tensors = make_store(tmp_path, model), {}
    peft.LoraConfig(r=2, lora_alpha=4, target_modules=["w1", "w2", "w3"], task_type="CAUSAL_LM").save_pretrained(folder)
    for layer in range(3):
        for expert in range(12):
            for name, (outputs, inputs) in {"w1": (32, 64), "w2": (64, 32), "w3": (32, 64)}.items():
                prefix = f"base_model.model.model.layers.{layer}.block_sparse_moe.experts.{expert}.{name}"
                tensors |= {
                    f"{prefix}.lora_A.weight": torch.randn(2, inputs),
                    f"{prefix}.lora_B.weight": torch.randn(outputs, 2),
                }
    save_file(tensors, folder / "adapter_model.safetensors")

    mt.train(store, ROWS, init_adapter=folder, **RUN | {"learning_rate": 0})

    assert_same_bits(
        exported_adapter(store, tmp_path / "out"), adapter_of(peft.PeftModel.from_pretrained(model, folder))
    )


def test_the_commands(store, tmp_path):
    data, out = write_jsonl(tmp_path / "rows.jsonl", ROWS), tmp_path / "out"
    flags = ["--lora-r", 2, "--lora-target-modules", "q_proj", "--lora-target-modules", "up_proj", "--use-rslora"]

    trained = invoke("train", store, "--data", data, "--device", "cpu", *flags)
    exported = invoke("export", store, out, "--adapter", "--dtype", "bf16")

    assert "Training 1,920 parameters of an adapter" in trained.stderr
    assert "holds the adapter at step 1" in exported.stdout
    config = json.loads((out / "adapter_config.json").read_text())
    assert (config["target_modules"], config["lora_alpha"], config["use_rslora"]) == (["q_proj", "up_proj"], 4, True)
    assert {each.dtype for each in load_file(out / "adapter_model.safetensors").values()} == {torch.bfloat16}
    assert not (out / "config.json").exists()
