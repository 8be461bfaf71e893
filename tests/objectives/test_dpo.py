import copy
import json
import math
import shutil
import signal

import datasets
import pytest
import torch
import trl
from transformers import AutoTokenizer

import megatrain_tiered as mt
from tests.architectures import architecture
from tests.distributed.support import train_on
from tests.lora.support import with_adapter
from tests.objectives.support import PLAIN, chat_store, log_probabilities, text_pairs, token_pairs, train_in_pytorch
from tests.support import (
    assert_same_bits,
    invoke,
    make_store,
    masters,
    metrics_of,
    slow,
    snapshot,
    status_of,
    tiny_model,
    weight_error,
    with_passes,
    with_slices,
    with_window,
    write_jsonl,
)

DPO = PLAIN | {"objective": "dpo", "batch_size": 4, "learning_rate": 1e-3}


def said(role, text):
    return [{"role": role, "content": text}]


def as_chat(row):
    return {key: said("user" if key == "prompt" else "assistant", text.strip()) for key, text in row.items()}


def implicit(row):
    return {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}


LAYOUTS = {
    "text": lambda row: row,
    "text with the prompt inside": implicit,
    "chats": as_chat,
    "chats with the prompt inside": lambda row: implicit(as_chat(row)),
}


def column(store, key):
    return [line[key] for line in metrics_of(store) if key in line]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dpo_matches_trl(tmp_path, device, layout):
    (model, store), rows = chat_store(tmp_path), [LAYOUTS[layout](row) for row in text_pairs(12)]
    start, shared = snapshot(model), {"beta": 0.3, "learning_rate": 1e-3, "max_steps": 5, "max_length": 40}

    mt.train(store, rows, eval_data=rows[:4], device=device, micro_batch_size=3, **DPO | shared)

    settings = trl.DPOConfig(
        *[str(tmp_path / "trl")],
        per_device_train_batch_size=4,
        lr_scheduler_type="constant",
        train_sampling_strategy="sequential",
        logging_steps=1,
        bf16=False,
        gradient_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **shared,
    )
    trainer = trl.DPOTrainer(
        *(model, copy.deepcopy(model), settings),
        train_dataset=datasets.Dataset.from_list(rows),
        eval_dataset=datasets.Dataset.from_list(rows[:4]),
        processing_class=AutoTokenizer.from_pretrained(tmp_path / "source"),
    )
    trainer.train()
    theirs, evaluated = [line for line in trainer.state.log_history if "loss" in line], trainer.evaluate()

    # A margin is a difference of sums near 100, which fp32 has to about 1e-5.
    assert column(store, "loss") == pytest.approx([line["loss"] for line in theirs], abs=2e-5)
    assert column(store, "grad_norm") == pytest.approx([line["grad_norm"] for line in theirs], rel=2e-5)
    assert column(store, "reward_margin") == pytest.approx([line["rewards/margins"] for line in theirs], abs=4e-5)
    assert column(store, "reward_accuracy")[1:] == [line["rewards/accuracies"] for line in theirs[1:]]
    assert column(store, "eval_loss") == pytest.approx([evaluated["eval_loss"]], abs=2e-5)
    assert column(store, "eval_reward_accuracy") == [evaluated["eval_rewards/accuracies"]]
    assert weight_error(store, model, start) <= 2e-4


def dpo_in_pytorch(model, rows, steps):
    reference = copy.deepcopy(model).requires_grad_(False)

    def reward(row, side):
        own, first = (log_probabilities(each, row["prompt"], row[side]).sum() for each in (model, reference))
        return 0.1 * (own - first)

    def loss(batch):
        margins = torch.stack([reward(row, "chosen") - reward(row, "rejected") for row in batch])
        return -torch.nn.functional.logsigmoid(margins).mean()

    return [each for each, _ in train_in_pytorch(model, rows, loss, batch_size=4, steps=steps, learning_rate=1e-3)]


@pytest.mark.parametrize(
    "case",
    [
        "padded",
        "slices",
        "window",
        "two ranks",
        "an adapter that goes on",
        slow("compiled"),
    ],
)
def test_dpo_matches_pytorch_however_it_runs(tmp_path, monkeypatch, case):
    model, rows = architecture("qwen3_5_text") if case == "padded" else tiny_model(), token_pairs(9)
    store, options = make_store(tmp_path, model), DPO | {"max_steps": 4, "device": "cpu"}
    if case == "slices":
        with_slices(monkeypatch, 16)
        monkeypatch.setattr("megatrain_tiered.sizing.choices._fits", lambda *given: bool(given[2].layer_slice_tokens))
    if case == "window":
        with_window(monkeypatch)
    if case == "an adapter that goes on":
        model, options["init_adapter"] = with_adapter(model, tmp_path / "start"), tmp_path / "start"

    if case == "two ranks":  # the last step of an epoch has a pair for only one of them
        train_on(2, store, rows, **options)
    else:
        for stop in (2, None):
            mt.train(store, rows, stop_after=stop, torch_compile=case == "compiled", **options)

    with mt.Store.open(store).checkpoint() as checkpoint:
        rounding = checkpoint.run["rounding"]
    assert (rounding["joined_rows"], bool(rounding["layer_slice_tokens"])) == (case != "padded", case == "slices")
    assert column(store, "loss") == pytest.approx(dpo_in_pytorch(model, rows, 4), abs=2e-5)


@pytest.mark.parametrize("kind", [{"lean": True}, {"lora_r": 2, "lora_target_modules": "q_proj"}], ids=["lean", "lora"])
def test_the_reference_is_computed_once_and_a_resume_changes_no_bit(tmp_path, monkeypatch, caplog, kind):
    store, rows = make_store(tmp_path, chunk_size="16KiB"), token_pairs(32, longest=90)
    options = (
        DPO | kind | {"device": "cpu", "batch_size": 16, "micro_batch_size": 1, "max_steps": 3, "no_shuffle": False}
    )
    whole = mt.train(store, rows, output_dir=tmp_path / "whole", **options).store
    caplog.set_level("INFO", "megatrain_tiered")
    with_passes(monkeypatch)

    for stop in (2, None):
        mt.train(store, rows, stop_after=stop, cache_size="2MiB", **options)

    assert caplog.text.count("Scoring") == caplog.text.count("Scoring 32 pairs") == 1
    assert bool(status_of(store)["scheduler"]["pass_bytes"]) == ("lora_r" in kind)
    assert column(store, "loss")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert column(store, "loss") == column(whole, "loss")
    assert_same_bits(masters(store), masters(whole))


@pytest.mark.parametrize("trouble", ["lost", "torn"])
def test_references_that_are_missing_come_from_step_0_again(tmp_path, caplog, trouble):
    model, rows = tiny_model(), token_pairs(12)
    store = make_store(tmp_path, model)
    mt.train(store, rows, max_steps=4, device="cpu", **DPO)
    (file,) = (store / "reference").iterdir()
    if trouble == "lost":
        shutil.rmtree(store / "reference")
    else:
        file.write_bytes(file.read_bytes()[:-9])
    caplog.set_level("INFO", "megatrain_tiered")

    mt.train(store, rows, max_steps=6, device="cpu", **DPO)

    assert f"Scoring {8 if trouble == 'lost' else 4} pairs" in caplog.text
    assert column(store, "loss") == pytest.approx(dpo_in_pytorch(model, rows, 6), abs=2e-5)


def test_they_come_from_the_masters_of_24_bits_that_the_run_began_with(tmp_path):
    store, rows, options = make_store(tmp_path), token_pairs(12), DPO | {"master_bits": 24, "max_steps": 3}
    whole = mt.train(store, rows, output_dir=tmp_path / "whole", device="cpu", **options).store
    mt.train(store, rows, stop_after=1, device="cpu", **options)
    shutil.rmtree(store / "reference")
    mt.train(store, rows, device="cpu", **options)
    assert_same_bits(masters(store), masters(whole))


def test_a_signal_in_the_sweep_keeps_its_scores_and_a_refusal_comes_before_it(tmp_path, caplog):
    store, rows, labels = make_store(tmp_path), token_pairs(12), []
    options = DPO | {"device": "cpu", "output_dir": tmp_path / "run"}

    def interrupt(label, done, total):
        labels.append(label)
        if label == "Scoring" and done > 0.7 * total:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(mt.MegatrainError, match="matches no tensor"):
        mt.train(store, rows, freeze="nothing", progress=interrupt, **options)
    assert "Scoring" not in labels
    with pytest.raises(KeyboardInterrupt):
        mt.train(store, rows, progress=interrupt, **options)
    caplog.set_level("INFO", "megatrain_tiered")
    assert mt.train(store, rows, **options).step == 3
    assert "Scoring 4 pairs" in caplog.text


def test_a_longer_run_from_an_adapter_needs_that_very_adapter(tmp_path):
    model, rows = tiny_model(), token_pairs(12)
    store, adapted = make_store(tmp_path, model), with_adapter(model, tmp_path / "start")
    options = DPO | {"device": "cpu", "init_adapter": tmp_path / "start"}
    mt.train(store, rows, max_steps=1, **options)
    mt.train(store, rows, max_steps=2, **options)
    assert column(store, "loss") == pytest.approx(dpo_in_pytorch(adapted, rows, 2), abs=2e-5)
    adapted.save_pretrained(tmp_path / "start")
    with pytest.raises(mt.MegatrainError, match="not the one that the run began with"):
        mt.train(store, rows, max_steps=3, **options)


def test_other_ways_to_write_a_pair_give_the_same_tokens(tmp_path):
    (_, store), row = chat_store(tmp_path), as_chat(text_pairs(1)[0])
    whole, question = implicit(row), row["prompt"][0]["content"]
    alike = [
        whole | {"prompt": question, "messages": whole["chosen"], "score_chosen": 8},
        row | {"prompt": question},
        {"conversations": [{"from": "human", "value": question}]}
        | {side: {"from": "gpt", "value": row[side][0]["content"]} for side in ("chosen", "rejected")},
        {key: json.dumps(value) for key, value in row.items()},
        whole | {"rejected": [dict(reversed(each.items())) | {"name": None} for each in whole["rejected"]]},
        {"instruction": question, "input": ""} | {side: row[side][0]["content"] for side in ("chosen", "rejected")},
    ]
    expected, *found = mt.preview(store, [row, *alike], objective="dpo")
    assert found == [expected] * 6 and len(expected.document_lengths) == 2

    later = {side: said("assistant", "wait") + said("user", "go") + row[side] for side in ("chosen", "rejected")}
    first, second = mt.preview(store, [later | {key: row["prompt"]} for key in ("prompt", "messages")], objective="dpo")
    assert first == second and question in first.spans[0][0]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (text_pairs(2), {}, "line 1: the columns chosen and rejected hold preference data.*--objective dpo"),
        ([as_chat(row) | {"messages": said("assistant", "a")} for row in text_pairs(2)], {}, "--objective dpo"),
        ([{"text": "the river"}], {"objective": "dpo"}, "needs the columns chosen and rejected"),
        ([{"prompt": "a", "chosen": "b", "rejected": said("assistant", "c")}], {"objective": "dpo"}, "in one form"),
        ([{"prompt": "a", "chosen": "b", "rejected": ""}], {"objective": "dpo"}, "1 dropped: empty"),
        (text_pairs(2), {"objective": "dpo", "max_length": 2}, "Raise --max-length from 2[.]"),
        (text_pairs(2), {"objective": "dpo", "packing": "isolated"}, "does not work with --packing isolated"),
        ([{"question": "why", "chosen": "a b", "rejected": "a c"}], {"objective": "dpo"}, "--column 'prompt=question'"),
        (
            [
                dict.fromkeys(
                    ("chosen", "rejected"), "[{'role': 'user', 'content': 'a'}\n {'role': 'assistant', 'content': 'b'}]"
                )
            ],
            {"objective": "dpo"},
            "not valid JSON",
        ),
        (text_pairs(2), {"beta": 0.2}, "--objective dpo turns on"),
        (text_pairs(2), {"column": "chosen=a"}, "only --objective dpo reads"),
    ],
)
def test_data_and_objective_must_agree(tmp_path, rows, options, message):
    _, store = chat_store(tmp_path)
    with pytest.raises(mt.MegatrainError, match=message):
        mt.train(store, write_jsonl(tmp_path / "rows.jsonl", rows), device="cpu", **options)


def test_the_commands_plan_and_train_pairs(tmp_path):
    (_, store), data = chat_store(tmp_path), write_jsonl(tmp_path / "pairs.jsonl", text_pairs(8))
    planned = mt.plan(store, data, objective="dpo", batch_size=8, device="cpu")
    done = invoke("train", store, "--data", data, "--objective", "dpo", "--batch-size", 8, "--device", "cpu")
    assert "loss 0.693" in done.stderr and "accuracy" in done.stderr
    assert (planned["total_steps"], planned["tokens"]) == (1, metrics_of(store)[0]["tokens"])
    with pytest.raises(mt.MegatrainError, match="--objective was dpo and is now sft"):
        mt.train(store, data, batch_size=8, max_steps=2, column="completion=chosen")
