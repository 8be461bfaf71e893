"""What a recipe's keys become."""

from pathlib import Path

import pytest

import megatrain_tiered as mt
from tests.recipes.support import AXOLOTL, FACTORY, TRL, has, read, refusal
from tests.support import tiny_config

LORA = {"adapter": "qlora", "lora_r": 4, "lora_alpha": 8}


def test_each_tool_has_its_own_defaults():
    has(read(TRL), learning_rate=2e-5, num_train_epochs=3, batch_size=8, max_length=1024, lora_r=None)
    has(read(TRL, beta=0.2), learning_rate=1e-6, objective="dpo", beta=0.2, long_rows="truncate")
    has(read(FACTORY), num_train_epochs=3, batch_size=8, max_length=2048, lora_r=8, lora_target_modules=["all-linear"])
    axolotl = read(AXOLOTL, warmup_steps=None)
    has(axolotl, batch_size=1, max_length=512, lr_scheduler_type="cosine", warmup_steps=0.03, long_rows="drop")


@pytest.mark.parametrize(
    ("recipe", "batch_size"),
    [
        (TRL | {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}, 24),
        (TRL | {"per_device_train_batch_size": 2, "num_processes": 8}, 16),
        (FACTORY | {"per_device_train_batch_size": "2", "gradient_accumulation_steps": 3.0}, 24),
        (AXOLOTL | {"micro_batch_size": 2, "gradient_accumulation_steps": 3}, 24),
        (AXOLOTL | {"micro_batch_size": 2, "batch_size": 10}, 40),
        (AXOLOTL | {"micro_batch_size": 2, "context_parallel_size": 2}, 4),
    ],
)
def test_the_batch_is_that_of_all_devices(recipe, batch_size):
    has(read(recipe, ranks=4), batch_size=batch_size, micro_batch_size=2)


def test_the_schedule_and_the_optimizer():
    has(read(TRL, warmup_ratio=0.1, warmup_steps=0), warmup_steps=0.1)
    has(read(FACTORY, warmup_ratio=0.1, warmup_steps=7), warmup_steps=7)
    has(read(AXOLOTL, warmup_ratio=0.1), warmup_steps=0)
    options = read(AXOLOTL, warmup_steps=1, cosine_min_lr_ratio=0.2, optimizer="adamw_bnb_8bit", num_epochs=2)
    has(options, warmup_steps=2, lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr_rate": 0.2})
    has(options, optim="adamw_bnb_8bit", num_train_epochs=2)


def test_adapters():
    options = read(TRL, use_peft=True)
    has(options, lora_r=16, lora_alpha=32, lora_dropout=0.05, lora_target_modules=["q_proj", "v_proj"])
    only = {"lora_target_modules": [], "lora_target_parameters": ["mlp.up_proj.weight"]}
    has(read(TRL, use_peft=True, **only), lora_target_modules=["none"])
    options = read(FACTORY, lora_rank=4, lora_target="q_proj, o_proj", additional_target="lm_head")
    has(options, lora_r=4, lora_alpha=None, lora_target_modules=["q_proj", "o_proj"], lora_modules_to_save=["lm_head"])
    has(read(FACTORY, adapter_name_or_path="old", lora_rank=4), init_adapter="old", lora_r=None)
    options = read(AXOLOTL | LORA, lora_target_linear=True, lora_target_modules=["q_proj"], peft_use_rslora=True)
    has(options, lora_r=4, lora_alpha=8, lora_target_modules=["all-linear"], use_rslora=True)
    options = read(AXOLOTL | LORA, lora_target_linear=True, lora_target_modules=["lm_head"])
    assert set(options["lora_target_modules"]) == {"lm_head", *(f"{n}_proj" for n in [*"qkvo", "gate", "up", "down"])}


@pytest.mark.parametrize("recipe", [TRL, AXOLOTL, FACTORY | {"finetuning_type": "full"}])
def test_an_adapters_settings_count_only_where_it_is_turned_on(recipe):
    has(read(recipe, lora_alpha=8, lora_dropout=0.1), lora_r=None, lora_alpha=None, lora_dropout=None)


@pytest.mark.parametrize(
    "recipe",
    [
        TRL | {"beta": 0.3, "use_peft": True},
        FACTORY | {"stage": "dpo", "pref_beta": 0.3},
        AXOLOTL | LORA | {"rl": "dpo", "rl_beta": 0.3},
    ],
)
def test_dpo_has_no_dropout(recipe):
    has(read(recipe, lora_dropout=0.1), objective="dpo", beta=0.3, lora_dropout=0)


def test_packing():
    has(read(TRL, packing=True), packing="isolated", long_rows="truncate")
    has(read(TRL, packing=True, packing_strategy="wrapped"), packing="concat", long_rows="split")
    has(read(FACTORY, stage="pt"), packing="concat", long_rows="split")
    has(read(FACTORY, neat_packing=True), packing="isolated")
    has(read(AXOLOTL, sample_packing=True, excess_length_strategy="truncate"), packing="isolated", long_rows="truncate")


def test_evaluating_and_saving():
    options = read(AXOLOTL, val_set_size=0.1, num_epochs=2, evals_per_epoch=4, saves_per_epoch=1)
    has(options, eval_split=0.1, eval_steps=0.125, save_steps=0.5, eval_on_start=True)
    has(read(AXOLOTL, val_set_size=0, evals_per_epoch=4), eval_split=None, eval_steps=None, eval_on_start=None)
    options = read(FACTORY, val_size=20, eval_strategy="steps", logging_steps=5, early_stopping_steps=2)
    has(options, eval_split=20, eval_steps=5, early_stopping_patience=2, keep_best=None)
    options = read(TRL, dataset_name="me/set", eval_strategy="epoch", num_train_epochs=4, load_best_model_at_end=True)
    has(options, data=["me/set:train"], eval_data=["me/set:test"], eval_steps=0.25, keep_best=True)
    has(read(TRL, eval_steps=5, save_strategy="no", save_steps=5), eval_data=None, eval_steps=None, no_save=None)


def test_only_the_named_layers_train():
    def trained(options):
        names = mt.Store.open("store").layout.units
        return {tensor.name for unit in names for tensor in unit.tensors} - set(options["freeze"])

    mt.convert("chat", "store")
    freezing = FACTORY | {"finetuning_type": "freeze", "freeze_trainable_modules": "input_layernorm"}
    assert trained(read(freezing)) == {f"model.layers.{n}.input_layernorm.weight" for n in (1, 2)}
    first = read(freezing, freeze_trainable_layers=-1, freeze_extra_modules="lm_head")
    assert trained(first) == {"model.layers.0.input_layernorm.weight", "lm_head.weight"}
    chosen = read(AXOLOTL, unfrozen_parameters=["^lm_head.weight$", "model.layers.[01].mlp.up_proj"])
    assert trained(chosen) == {"lm_head.weight", *(f"model.layers.{n}.mlp.up_proj.weight" for n in (0, 1))}


def test_our_own_options_mix_in_and_win():
    options = read(TRL, host_memory="8GiB", packing="concat", long_rows="drop", data="mine.csv", batch_size=5)
    has(options, host_memory="8GiB", packing="concat", long_rows="drop", data=["mine.csv"], batch_size=5)


def test_a_named_template_is_the_models_own_unless_it_has_none():
    has(read(FACTORY, template="llama3"), chat_template=None)
    has(read(FACTORY, template="chatml"), chat_template="chatml")
    has(read(FACTORY, template="qwen3", model_name_or_path="base"), chat_template="chatml")
    assert "model has no chat template" in refusal(FACTORY, template="glm4", model_name_or_path="base")


def test_a_special_token_must_change_nothing():
    has(read(AXOLOTL, special_tokens={"eos_token": "</s>", "pad_token": "<pad>"}), learning_rate=1e-4)
    has(read(TRL, eos_token="<|im_end|>"), chat_template=None)
    text = {"datasets": [{"path": "rows.jsonl", "type": "completion"}], "special_tokens": {"eos_token": "<|im_end|>"}}
    assert "special_tokens.eos_token is '<|im_end|>', but the tokenizer's is '</s>'" in refusal(AXOLOTL | text)


def test_idle_keys_are_listed_in_one_notice(caplog):
    read(
        AXOLOTL | LORA, deepspeed="z3.json", wandb_name=None, flash_attention=True, hub_token="hush", load_in_4bit=True
    )
    idle, quantised = caplog.messages
    assert idle.endswith("no effect here: deepspeed, flash_attention, hub_token, wandb_name.")
    assert "load_in_4bit" in quantised and "unquantised" in quantised


def test_all_that_is_wrong_makes_one_message(caplog):
    wrong = {"use_dora": True, "neftune_noise_alpha": 5, "lerning_rate": 1, "zebra": 1, "cutoff_len": "long"}
    lines = refusal(FACTORY | wrong, pref_loss="orpo", use_galore=False, galore_rank=8).split("\n- ")
    assert sorted(line.split()[0] for line in lines[1:]) == sorted([*wrong, "pref_loss"])
    assert "lerning_rate is not a known key. Did you mean learning_rate?" in lines
    assert "zebra is not a known key." in lines
    assert not caplog.messages


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (TRL | {"loss_type": "ipo"}, "loss_type is 'ipo', but only"),
        (TRL | {"max_length": None}, "max_length is empty"),
        (TRL | {"batch_size": 4, "gradient_accumulation_steps": 2}, "batch_size cannot be set together"),
        (TRL | {"resume_from_checkpoint": "out/checkpoint-5"}, "resume_from_checkpoint is"),
        (FACTORY | {"stage": "ppo"}, "stage is 'ppo', but must be one of pt, sft, dpo"),
        (FACTORY | {"eval_strategy": "steps"}, "no data is held out"),
        (FACTORY | {"dataset": "notes"}, "dataset_info.json cannot be read"),
        (AXOLOTL | {"optimizer": "lion_8bit"}, "optimizer is 'lion_8bit'"),
        (AXOLOTL | {"learning_rate": None}, "learning_rate is missing"),
        (AXOLOTL | {"adapter": "lora"}, "lora_r is missing"),
        (AXOLOTL | {"plugins": ["my.Plugin"]}, "plugins has 'my.Plugin'"),
        (AXOLOTL | {"datasets": [{"path": "a.json", "type": {"format": "{a.b}"}}]}, "datasets[0].type.format is"),
    ],
)
def test_refusals_name_the_recipes_own_key(recipe, message):
    assert message in refusal(recipe)


@pytest.mark.parametrize("recipe", [TRL, FACTORY, AXOLOTL])
@pytest.mark.parametrize("value", [[[1]], {"a": {"b": 1}}, [{"path": [2]}], -1.5, "x", True])
def test_a_value_of_any_type_is_read_or_refused(recipe, value):
    keys = """
        datasets test_datasets dataset dataset_mixer dataset_mixture loss_type packing report_to eval_strategy seed
        lora_target lora_dropout num_epochs max_steps warmup_ratio special_tokens trl rl template val_size plugins
        save_strategy evals_per_epoch bf16 model_init_kwargs micro_batch_size dataset_dir max_samples
    """.split()  # noqa: SIM905
    assert "cannot run as it is" in refusal(recipe | dict.fromkeys(keys, value))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_as_people_save_it_gives_the_same_options(encoding):
    clean = read(TRL, learning_rate=1e-5, warmup_ratio=0.01, packing=False, bf16=True, eval_strategy="no")
    lines = ["model_name_or_path: chat", "dataset-name: rows.jsonl", "assistant_only_loss: yes", "learning_rate: 1"]
    lines += ["learning_rate: 1e-5", "warmup_ratio: 1e-2", 'packing: "no"', "bf16: 'True'", "eval_strategy: no"]
    lines += ["seed: null", "deepspeed: None", "fsdp: []", "hub_model_id: ''"]
    Path("saved.yml").write_bytes("\r\n".join(lines).encode(encoding))
    assert mt.read_config("saved.yml") == clean


@pytest.mark.parametrize("key", ["cutoff_len", "max_seq_length", "sequence_len", "sample_packing", "dataset_dir"])
def test_a_stray_key_does_not_make_our_own_config_a_recipe(key):
    assert f"There is no option '{key}'" in refusal({"data": "rows.jsonl", "learning_rate": 1e-5, key: 1})


@pytest.mark.parametrize(
    ("in_config", "weight", "notices"), [(False, None, 1), (False, 0, 0), (True, None, 0), (True, 0, 1)]
)
def test_a_router_loss_other_than_trls_gets_a_notice(caplog, in_config, weight, notices):
    tiny_config("mixtral", output_router_logits=in_config).save_pretrained("experts")
    read(TRL, model_name_or_path="experts", router_aux_loss_coef=weight)
    assert caplog.text.count("load-balancing loss") == notices


def test_trl_trains_whatever_do_train_says():
    assert read(TRL, do_train=False) == read(TRL)
