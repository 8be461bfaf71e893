import itertools

import pytest

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.dataset import ModelText
from megatrain_tiered.data.preview import preview_rows
from tests.data.support import VOCAB_SIZE, chat, ids_of, labels_of

ROWS = [chat("one", "two " * count) for count in range(1, 20)] + [{"text": "the old mill " * 40}, {"text": ""}]


@pytest.mark.parametrize("packing", ["off", "isolated", "concat"])
def test_preview_shows_what_training_gets(packing, load, chat_model):
    dataset = load(ROWS, max_length=48, packing=packing)
    preview = preview_rows(ROWS, ModelText(chat_model, VOCAB_SIZE, 48), TrainOptions(packing=packing), 5)
    rows = list(preview)
    assert [row.input_ids for row in rows] == ids_of(dataset)[:5]
    assert [row.labels for row in rows] == labels_of(dataset)[:5]
    assert preview.summary() == dataset.summary


def test_spans_are_the_text_with_its_trained_parts_marked(chat_model):
    rows = [chat("[bold]one", "🙂 two"), {"text": "🙂 mill"}]
    first, second = preview_rows(rows, ModelText(chat_model, VOCAB_SIZE, 64), TrainOptions(), None)
    prompt = "<|im_start|>user\n[bold]one<|im_end|>\n<|im_start|>assistant\n"
    assert first.spans == [(prompt, False), ("🙂 two<|im_end|>", True), ("\n", False)]
    assert "".join(text for text, _ in second.spans) == "🙂 mill</s>"


def test_spans_keep_the_space_that_a_lone_decode_would_strip(base_model):
    rows = [{"prompt": "0123", "completion": " 456"}]
    (row,) = preview_rows(rows, ModelText(base_model, VOCAB_SIZE, 64), TrainOptions(), None)
    assert row.spans[1] == (" 456</s>", True)


def test_preview_needs_no_tokenizer_reads_little_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    endless = itertools.repeat({"input_ids": [5, 6, 7]})
    (row,) = preview_rows(endless, ModelText(tmp_path, 10, 8), TrainOptions(), 1)
    assert row.spans == [("5", False), (" 6 7", True)]
    assert not list(tmp_path.iterdir())
