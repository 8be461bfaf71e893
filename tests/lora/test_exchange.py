"""Adapters that come from PEFT or go to it mean the same there, or the user is told."""

import shutil

import peft
import pytest
from transformers import AutoModelForCausalLM

import megatrain_tiered as mt
from megatrain_tiered.store import files
from tests.architectures import architecture
from tests.lora.support import PLAIN, adapter_of, exported_adapter, with_adapter
from tests.support import (
    invoke,
    make_store,
    metrics_of,
    padded_batch,
    random_rows,
    tiny_config,
    tiny_model,
    write_jsonl,
)

ROWS = random_rows(8)
RUN = PLAIN | {"device": "cpu", "batch_size": 4, "learning_rate": 1e-2}


def test_the_model_without_its_first_adapter_is_not_passed_off_as_the_best_step(tmp_path):
    store, start = make_store(tmp_path), tmp_path / "start"
    with_adapter(tiny_model(), start)
    options = RUN | {"eval_data": ROWS, "eval_on_start": True, "keep_best": True, "learning_rate": 0}
    mt.train(store, ROWS, init_adapter=start, **options)
    assert mt.stats(store)["best_step"] == 0
    for use in (lambda: mt.export(store, tmp_path / "out", step="best"), lambda: mt.evaluate(store, ROWS, step="best")):
        with pytest.raises(mt.MegatrainError, match=f"Use {start} itself, or pass --step 2"):
            use()


def test_only_an_untrained_base_is_named_as_the_hubs(tmp_path, caplog):
    store = make_store(tmp_path)
    description = {key: each for key, each in files.read_sealed(store / "store.json").items() if key != "checksum"}
    description["model"]["hub_name"] = "some/model"
    files.write_sealed(store / "store.json", description)
    full = mt.train(store, ROWS, output_dir=tmp_path / "full", **RUN).store
    caplog.set_level("INFO", "megatrain_tiered")
    named = []
    for step in (0, 2):
        run = mt.train(full, ROWS, lora_r=2, init_step=step, output_dir=tmp_path / f"run{step}", **RUN).store
        mt.export(run, out := tmp_path / f"adapter{step}", adapter=True)
        named.append((peft.PeftConfig.from_pretrained(out).base_model_name_or_path, "names no base" in caplog.text))
    assert named == [("some/model", False), (None, True)]


def test_an_adapter_of_the_text_part_trains_on_and_its_export_names_the_class(tmp_path, caplog):
    (model := architecture("qwen3_5")).save_pretrained(tmp_path / "whole")
    text = with_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), tmp_path / "start")
    store = make_store(tmp_path, model)

    mt.train(store, ROWS[:4], init_adapter=tmp_path / "start", **RUN)
    mt.export(store, tmp_path / "out", adapter=True)

    assert metrics_of(store)[0]["loss"] == pytest.approx(text(**padded_batch(ROWS[:4])).loss.item(), rel=1e-5)
    assert "Load the base as Qwen3_5ForConditionalGeneration" in caplog.text


def test_it_is_refused_if_a_pattern_would_no_longer_find_its_module(tmp_path):
    (model := architecture("qwen3_5")).save_pretrained(tmp_path / "whole")
    pattern = {"model.layers.1.self_attn.v_proj": 256}
    with_adapter(AutoModelForCausalLM.from_pretrained(tmp_path / "whole"), tmp_path / "start", alpha_pattern=pattern)
    with pytest.raises(mt.MegatrainError, match="is not one of this model"):
        mt.train(make_store(tmp_path, model), ROWS, init_adapter=tmp_path / "start", **RUN)


@pytest.mark.parametrize(("saved", "from_peft"), [("mlp", False), ("mlp", True), ("multi_modal_projector", True)])
def test_saved_modules_that_text_does_not_reach_are_left_out(tmp_path, caplog, saved, from_peft):
    store, model = make_store(tmp_path, architecture("gemma3")), architecture("gemma3")
    with_adapter(model, tmp_path / "start", target_modules=["q_proj"], modules_to_save=[saved])
    new = {"lora_r": 2, "lora_target_modules": "q_proj", "lora_modules_to_save": saved}

    mt.train(store, ROWS, eval_data=ROWS, **({"init_adapter": tmp_path / "start"} if from_peft else new), **RUN)

    ours = exported_adapter(store, tmp_path / "out")
    loaded = peft.PeftModel.from_pretrained(model, tmp_path / "out")
    assert adapter_of(loaded).keys() == ours.keys() and all("language_model" in name for name in ours)
    assert loaded(**padded_batch(ROWS)).loss.item() == pytest.approx(metrics_of(store)[-1]["eval_loss"], rel=1e-5)
    assert ("are left out" in caplog.text) is from_peft and "Load the base as" not in caplog.text


@pytest.mark.parametrize(
    ("given", "differs"),
    [("v_proj,q_proj", False), (".*[qv]_proj", False), ("q_proj", True), ("all-linear", True), ("none", True)],
)
def test_other_targets_than_the_adapters_get_a_warning(tmp_path, caplog, given, differs):
    with_adapter(tiny_model(), tmp_path / "start", target_modules=["q_proj", "v_proj"])
    mt.train(make_store(tmp_path), ROWS, init_adapter=tmp_path / "start", lora_target_modules=given, **RUN)
    assert ("has other targets than the options name" in caplog.text) is differs


def test_an_empty_list_of_modules_leaves_the_parameters_alone(tmp_path):
    model, parameters = architecture("gpt_oss"), ["experts.down_proj"]
    theirs = with_adapter(model, tmp_path / "theirs", target_modules=[], target_parameters=parameters)
    store = make_store(tmp_path, model)
    (config := tmp_path / "run.yaml").write_text(f"lora_target_modules: []\nlora_target_parameters: {parameters}")
    invoke("train", store, "--data", write_jsonl(tmp_path / "rows.jsonl", ROWS), "--lora-r", 4, "--config", config)
    assert exported_adapter(store, tmp_path / "ours").keys() == adapter_of(theirs).keys()


@pytest.mark.parametrize("settings", [{"init_lora_weights": "Gaussian"}, {"ensure_weight_tying": True}], ids=str)
def test_settings_of_no_effect_are_taken(tmp_path, settings):
    model = tiny_model(tiny_config(tie_word_embeddings=True))
    with_adapter(model, tmp_path / "start", **settings)
    assert mt.train(make_store(tmp_path, model), ROWS, init_adapter=tmp_path / "start", **RUN).step == 2


def test_an_adapter_that_keeps_an_adapted_embedding_tied_is_refused(tmp_path):
    model = tiny_model(tiny_config(tie_word_embeddings=True))
    with_adapter(model, tmp_path / "start", target_modules=["embed_tokens"], ensure_weight_tying=True)
    with pytest.raises(mt.MegatrainError, match="has ensure_weight_tying, but adapting the embedding"):
        mt.train(make_store(tmp_path, model), ROWS, init_adapter=tmp_path / "start", **RUN)


def test_a_resumed_run_goes_by_what_its_options_mean(tmp_path):
    store = make_store(tmp_path)
    mt.train(store, ROWS, lora_r=2, lora_target_modules="q_proj,v_proj", stop_after=1, **RUN)
    assert mt.train(store, ROWS, lora_r=2, lora_target_modules=["v_proj", "q_proj"], **RUN).step == 2


def test_it_knows_its_first_adapter_by_its_contents(tmp_path, caplog):
    store, start, options = make_store(tmp_path), tmp_path / "start", RUN | {"max_steps": 3}
    with_adapter(tiny_model(), start)
    mt.train(store, ROWS, init_adapter=start, stop_after=1, **options)
    shutil.copytree(start, tmp_path / "copy")
    with_adapter(tiny_model(), start, r=8)

    with pytest.raises(mt.MegatrainError, match="--lora-r was not set and is now 8"):
        mt.train(store, ROWS, init_adapter=start, lora_r=8, **options)
    assert f"{start} is no longer the adapter that the run" in caplog.text
    assert mt.train(store, ROWS, init_adapter=tmp_path / "copy", lora_r=4, stop_after=2, **options).step == 2
    with pytest.raises(mt.MegatrainError, match=r"--init-adapter was .*copy and is now .*start"):
        mt.train(store, ROWS, init_adapter=start, **options)
