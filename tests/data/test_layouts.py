"""Each layout is detected, and gives the tokens and labels that transformers' tokenizer implies."""

import json
import random

import numpy as np
import pytest
from transformers import AutoTokenizer

from megatrain_tiered.data.tokenizer import WINDOW_CHARACTERS
from megatrain_tiered.errors import DataError, OptionError
from tests.data.support import CORPUS, chat, ids_of, labels_of, trained_texts

BOS, EOS = 0, 1


def test_text_ends_with_one_eos_which_is_learned_although_it_is_the_pad_token(load, chat_tokenizer):
    assert chat_tokenizer.pad_token_id == chat_tokenizer.eos_token_id == EOS
    dataset = load([{"text": "the old mill"}, {"text": "the old mill</s>"}])
    assert ids_of(dataset) == labels_of(dataset) == [[*chat_tokenizer("the old mill")["input_ids"], EOS]] * 2


def test_text_starts_with_one_bos_if_the_tokenizer_adds_it(load, base_model, base_tokenizer):
    plain, with_bos = ids_of(load([{"text": "the mill"}, {"text": "<s>the mill"}], folder=base_model))
    assert plain == [*base_tokenizer("the mill")["input_ids"], EOS]
    assert plain[0] == with_bos[0] == BOS
    assert plain.count(BOS) == with_bos.count(BOS) == 1


@pytest.mark.parametrize("model", ["chat_model", "base_model"])
def test_text_of_many_windows_gives_the_tokens_of_one_call(model, load, request):
    folder = request.getfixturevalue(model)
    words = [*" ".join(CORPUS).split(" "), "café", "日本語", "🙂🙂", "\n\n", "    "]
    text = " ".join(random.Random(0).choices(words, k=WINDOW_CHARACTERS // 2)) + "l" * (WINDOW_CHARACTERS + 3) + " end"
    expected = [*AutoTokenizer.from_pretrained(folder)(text)["input_ids"], EOS]
    assert ids_of(load([{"text": text}], folder=folder, max_length=10**6)) == [expected]


def test_only_the_completion_and_eos_are_trained(load, chat_tokenizer, base_model, base_tokenizer):
    rows = [{"prompt": "Question: one?\n", "completion": "the mill"}, {"prompt": "Answer: ", "completion": "the mill"}]
    dataset = load(rows)
    assert trained_texts(dataset, chat_tokenizer, 0) == ["the mill</s>"]
    assert trained_texts(dataset, chat_tokenizer, 1) == [" the mill</s>"]  # the space and the word are one token
    row = load([{"prompt": "Question: one?\n", "completion": "two"}], folder=base_model)[0]
    assert row.input_ids[0] == BOS
    assert base_tokenizer.decode(row.labels[row.labels != -100]) == "two</s>"


def test_an_empty_prompt_is_pointed_out(load, caplog):
    load([{"prompt": "one", "completion": "two"}, {"prompt": None, "completion": "two"}])
    assert "row 2 has an empty prompt" in caplog.text


def test_a_prompt_of_messages_is_not_trained(load, chat_tokenizer):
    messages = chat("one", "two", "three", "four")["messages"]
    dataset = load([{"prompt": messages[:3], "completion": messages[3:]}])
    assert ids_of(dataset) == ids_of(load([{"messages": messages}]))
    assert trained_texts(dataset, chat_tokenizer) == ["four<|im_end|>"]


SYSTEM = {"role": "system", "content": "Be brief"}
TURNS = chat("one", "two", "three\n\nfour", "five")["messages"]
SHAREGPT = [{"from": who, "value": turn["content"]} for who, turn in zip(["human", "gpt"] * 2, TURNS, strict=True)]
PARTS = [{**turn, "content": [{"type": "text", "text": letter} for letter in turn["content"]]} for turn in TURNS]
ALPACA = {"instruction": "three", "input": "four", "output": "five", "history": [["one", "two"]]}


@pytest.mark.parametrize(
    ("layout", "row"),
    [
        ("messages", {"messages": [SYSTEM, *TURNS], "prompt": "ignored"}),
        ("messages", {"messages": [SYSTEM, *PARTS]}),
        ("messages", {"messages": json.dumps(TURNS), "system": "Be brief", "text": None}),
        ("ShareGPT", {"conversations": [{"from": "system", "value": "Be brief"}, *SHAREGPT]}),
        ("ShareGPT", {"conversations": SHAREGPT, "system": "Be brief"}),
        ("Alpaca", {**ALPACA, "system": "Be brief", "text": "ignored"}),
    ],
)
def test_every_chat_layout_gives_the_same_chat(layout, row, load, chat_tokenizer):
    dataset = load([row])
    assert dataset.summary.layout == layout
    assert ids_of(dataset) == [chat_tokenizer.apply_chat_template([SYSTEM, *TURNS])["input_ids"]]
    assert trained_texts(dataset, chat_tokenizer) == ["two<|im_end|>", "five<|im_end|>"]


def test_alpaca_without_a_chat_template_gets_headings_and_a_notice(load, base_model, base_tokenizer, caplog):
    dataset = load([{"instruction": "one", "input": "", "output": "two"}], folder=base_model)
    assert base_tokenizer.decode(ids_of(dataset)[0][1:]) == "### Instruction:\none\n\n### Response:\ntwo</s>"
    assert trained_texts(dataset, base_tokenizer) == ["two</s>"]
    assert "no chat template" in caplog.text


def test_token_rows_are_taken_as_they_are_and_need_no_tokenizer(load, tmp_path):
    rows = [
        {"input_ids": [5, 6, 7]},
        {"input_ids": np.array([5, 6, 7]), "labels": [-100, 9.0, -100]},
        {"input_ids": [5, 6, 7, 1], "attention_mask": [1, 1, 1, 0], "completion_mask": [0, 0, 1, 1]},
    ]
    dataset = load(rows, folder=tmp_path)
    assert ids_of(dataset) == [[5, 6, 7]] * 3
    assert labels_of(dataset) == [[5, 6, 7], [-100, 9, -100], [-100, -100, 7]]
    assert dataset[0].input_ids.dtype == dataset[0].labels.dtype == np.int64
    assert dataset.summary.trained_tokens == 2 + 1 + 1


def test_text_is_refused_if_the_model_has_no_tokenizer(load, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with pytest.raises(DataError, match="has no tokenizer"):
        load([{"text": "one"}], folder=tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    with pytest.raises(DataError, match=r"has no vocabulary|cannot be loaded"):
        load([{"text": "one"}], folder=tmp_path)


def test_mapped_columns_decide_the_layout(load):
    row = {"Question": "one", "answer": "two", "text": "three", **chat("four", "five")}
    mapped = load([row], column=["prompt=question", "completion=answer"])
    assert mapped.fingerprint == load([{"prompt": "one", "completion": "two"}]).fingerprint
    assert load([row], column="text=answer").fingerprint == load([{"text": "two"}]).fingerprint
    with pytest.raises(DataError, match=r"--column text=body names a column that is not here.*'Question'"):
        load([row], column="text=body")


@pytest.mark.parametrize("column", [["text"], ["body=text"], ["text=a", "text=b"], ["text=a", "prompt=b"]])
def test_a_mapping_that_cannot_work_is_refused(column, load):
    with pytest.raises(OptionError, match="--column"):
        load([{"text": "one"}], column=column)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"input_ids": [1, 600]}, r"input_ids\[1\] is 600, outside the model's vocabulary of 600"),
        ({"input_ids": [-1, 2]}, r"input_ids\[0\] is -1, outside"),
        ({"input_ids": [1, 10**30]}, "outside any vocabulary"),
        ({"input_ids": [1, 2], "labels": [-1, 2]}, r"labels\[0\] is -1, outside.*-100"),
        ({"input_ids": [1, 2], "labels": [2]}, "labels has 1 entries and input_ids has 2"),
        ({"input_ids": [1, 2.5]}, r"input_ids\[1\] is 2.5, but must be a whole number"),
        ({"input_ids": [1, True]}, r"input_ids\[1\] is True"),
        ({"input_ids": [[1, 2]]}, r"input_ids\[0\] is \[1, 2\]"),
        ({"messages": "hello"}, "messages is the string 'hello'"),
        ({"messages": ["hello"]}, r"messages\[0\] is 'hello'"),
        ({"messages": [{"content": "a"}]}, "has no role"),
        ({"messages": [{"role": "user", "text": "a"}]}, "has no content"),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "the role 'narrator'"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "not a text part"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "the weight 0.5"),
        ({"messages": [{"role": "assistant", "tool_calls": [{"arguments": {}}]}]}, "no function name"),
        ({**chat("a", "b"), "chat_template_kwargs": {"chat_template": "x"}}, "sets chat_template"),
        ({"prompt": "a"}, "match no layout"),
    ],
)
def test_a_malformed_row_is_refused(row, message, load):
    with pytest.raises(DataError, match=f"row 2: .*{message}"):
        load([{"input_ids": [1, 2]}, row])


def test_a_tokenizer_larger_than_the_embedding_is_refused(load):
    with pytest.raises(DataError, match=r"row 1: the tokenizer gives .* outside the model's vocabulary of 100"):
        load([{"text": "the old mill"}], vocab_size=100)
