"""Long rows, packing, and the counts of what was left out."""

import itertools
import random

import pytest

from megatrain_tiered.errors import DataError
from tests.data.support import chat, ids_of, labels_of

LONG, SHORT = {"input_ids": list(range(10, 19))}, {"input_ids": [1, 2]}


@pytest.mark.parametrize(
    ("long_rows", "expected", "counts"),
    [
        (None, [[10, 11, 12, 13], [1, 2]], (1, 0, {}, 5)),
        ("truncate", [[10, 11, 12, 13], [1, 2]], (1, 0, {}, 5)),
        ("split", [[10, 11, 12, 13], [14, 15, 16, 17], [1, 2]], (0, 1, {}, 1)),
        ("drop", [[1, 2]], (0, 0, {"over --max-length": 1}, 0)),
    ],
)
def test_long_rows_are_handled_and_counted(long_rows, expected, counts, load):
    dataset = load([LONG, SHORT], max_length=4, long_rows=long_rows)
    summary = dataset.summary
    assert ids_of(dataset) == expected
    assert dataset.lengths.tolist() == list(map(len, expected))
    assert (summary.truncated, summary.split, summary.dropped, summary.lost_tokens) == counts
    assert (summary.rows_read, summary.sequences, summary.tokens) == (2, len(expected), sum(map(len, expected)))


def test_by_default_text_is_split_and_chats_are_truncated(load):
    rows = [chat("one", "the old mill " * 30), {"text": "the old mill " * 30}]
    whole_chat, whole_text = ids_of(load(rows))
    first, *pieces = ids_of(load(rows, max_length=32))
    assert first == whole_chat[:32]
    assert list(itertools.chain(*pieces)) == whole_text


def test_dropped_rows_are_reported_by_reason(load):
    rows = [
        {"text": " "},
        {"text": None},
        {"prompt": "one", "completion": ""},
        chat("one"),
        chat("the old mill " * 30, "two"),
        {"input_ids": [3]},
        {"input_ids": [3, 4], "labels": [3, -100]},
        {"input_ids": [3] * 40},
    ]
    assert load(rows, max_length=32).summary.describe() == (
        "8 rows (text + prompt/completion + messages + input_ids) gave 1 sequence: 32 tokens, 31 of them trained.\n"
        "1 row truncated, 3 rows dropped (empty), 1 row dropped (no assistant turn to train), "
        "1 row dropped (no trained token within --max-length), 2 rows dropped (no trained token), 8 tokens cut off."
    )


@pytest.mark.parametrize(
    ("row", "options", "fix"),
    [
        ({"input_ids": [3, 4], "labels": [-100, -100]}, {}, "a label other than -100"),
        (chat("one"), {}, "a message with the role assistant"),
        (chat("the old mill " * 30, "two"), {}, "Raise --max-length from 16"),
        (SHORT, {"packing": "concat"}, "only full blocks of --max-length 16, and the data has 2 tokens"),
    ],
)
def test_data_with_no_trainable_token_is_refused(row, options, fix, load):
    with pytest.raises(DataError, match=f"no trainable token.*{fix}"):
        load([row], max_length=16, **options)


def test_isolated_packing_keeps_every_document_and_its_targets_and_fills_the_sequences(load):
    generator = random.Random(0)
    rows = []
    for _ in range(2000):
        ids = generator.choices(range(600), k=generator.randint(2, 80))
        rows.append({"input_ids": ids, "labels": [generator.choice([token, -100]) for token in ids]})
    separate, packed = load(rows, max_length=128), load(rows, max_length=128, packing="isolated")
    documents = []
    for row in packed:
        ends = list(itertools.accumulate(row.document_lengths))
        assert ends[-1] == len(row.input_ids) <= 128
        assert all(row.labels[start] == -100 for start in ends[:-1])
        documents += [
            (row.input_ids[a:b].tolist(), row.labels[a + 1 : b].tolist()) for a, b in itertools.pairwise([0, *ends])
        ]
    assert sorted(documents) == sorted((row.input_ids.tolist(), row.labels[1:].tolist()) for row in separate)
    assert packed.summary.trained_tokens == separate.summary.trained_tokens
    assert packed.summary.tokens / (len(packed) * 128) > 0.97


def test_concat_joins_documents_with_eos_and_cuts_full_blocks(load, chat_tokenizer):
    texts = ["the river", "the old mill " * 20, "one two", "cold and clear"]
    stream = chat_tokenizer("".join(text + "</s>" for text in texts))["input_ids"]
    dataset = load([{"text": text} for text in texts], max_length=16, packing="concat")
    blocks = [stream[start : start + 16] for start in range(0, len(stream) - 15, 16)]
    assert ids_of(dataset) == labels_of(dataset) == blocks
    assert {row.document_lengths for row in dataset} == {(16,)}
    assert dataset.summary.lost_tokens == len(stream) % 16


def test_concat_keeps_a_chats_mask_and_puts_an_untrained_eos_after_it(load):
    (alone,) = load([chat("one", "two")])
    (block,) = load([chat("one", "two")] * 2, max_length=2 * len(alone.input_ids) + 2, packing="concat")
    assert block.input_ids.tolist() == [*alone.input_ids, 1] * 2
    assert block.labels.tolist() == [*alone.labels, -100] * 2


def test_concat_leaves_out_a_block_with_nothing_to_train(load):
    row = {"input_ids": list(range(8)), "labels": [-100] * 6 + [6, 7]}
    dataset = load([row], max_length=4, packing="concat")
    assert ids_of(dataset) == [[4, 5, 6, 7]]
    assert dataset.summary.lost_tokens == 4
