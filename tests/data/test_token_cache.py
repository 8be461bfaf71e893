"""The cache is reused only when it is current and intact, and memory does not grow with the data."""

import os
import shutil
import signal
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest

from megatrain_tiered.data import token_cache
from megatrain_tiered.data.pipeline import Pipeline
from megatrain_tiered.errors import DataError
from tests.data.support import SIMPLE_TEMPLATE, chat, ids_of, write_jsonl

ROWS = [chat("one", "two"), {"text": "the old mill " * 9, "body": "three"}]


@pytest.fixture
def data(tmp_path):
    return write_jsonl(tmp_path / "data.jsonl", ROWS)


def caches(tmp_path):
    return sorted((tmp_path / "cache").glob("tokens-*"))


def test_a_finished_cache_is_reused_even_after_the_file_moves(load, data, tmp_path, monkeypatch):
    first = load(data, chat_template="chatml")
    monkeypatch.delattr(Pipeline, "rows")
    second = load(data.rename(tmp_path / "moved.jsonl"), chat_template="chatml", learning_rate=1.0)
    for name in ("fingerprint", "summary", "chat_template", "stop_token_ids"):
        assert getattr(second, name) == getattr(first, name)
    assert ids_of(second) == ids_of(first)


def test_an_edit_is_noticed_even_if_size_and_time_stay(load, data, tmp_path):
    before, status = load(data), data.stat()
    expected = ids_of(before)
    data.write_text(data.read_text().replace("two", "six"))
    os.utime(data, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert load(data).fingerprint != before.fingerprint
    assert len(caches(tmp_path)) == 1
    assert ids_of(before) == expected


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({}, {"max_length": 20}),
        ({"max_length": 20}, {"max_length": 20, "long_rows": "truncate"}),
        ({}, {"packing": "isolated"}),
    ],
)
def test_a_changed_option_is_noticed(first, second, load, data):
    assert load(data, **first).fingerprint != load(data, **second).fingerprint


def test_a_changed_column_encoding_or_vocabulary_is_noticed(load, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"text": "café", "body": "three"}])
    for options in ({"column": "text=body"}, {"data_encoding": "latin-1"}):
        assert load(path).fingerprint != load(path, **options).fingerprint
    load(path)
    with pytest.raises(DataError, match="vocabulary"):
        load(path, vocab_size=5)


def test_a_changed_template_or_tokenizer_is_noticed(load, data, chat_model, base_model, tmp_path):
    folder = shutil.copytree(chat_model, tmp_path / "model")
    template = shutil.copy(folder / "chat_template.jinja", tmp_path)
    fingerprints = [load(data, folder=folder, chat_template=template).fingerprint]
    (tmp_path / "chat_template.jinja").write_text("Hello " + SIMPLE_TEMPLATE)
    fingerprints.append(load(data, folder=folder, chat_template=template).fingerprint)
    shutil.copy(base_model / "tokenizer.json", folder)
    fingerprints.append(load(data, folder=folder, chat_template=template).fingerprint)
    assert len(set(fingerprints)) == 3


def test_the_fingerprint_covers_tokens_labels_and_boundaries(load):
    first, second = {"input_ids": [1, 2]}, {"input_ids": [3, 4], "labels": [-100, 4]}
    joined = {"input_ids": [1, 2, 3, 4], "labels": [1, 2, -100, 4]}
    datasets = [
        load([first, second]),
        load([second, first]),
        load([first, second], packing="isolated"),
        load([joined]),
        load([{"input_ids": [1, 2, 3, 4]}]),
    ]
    assert len({dataset.fingerprint for dataset in datasets}) == len(datasets)


@pytest.mark.parametrize("name", [*token_cache.FILES, "manifest.json"])
@pytest.mark.parametrize("damage", ["flipped", "cut", "lost"])
def test_a_damaged_cache_is_rebuilt(name, damage, load, tmp_path, caplog):
    data = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [1, 2, 3]}, {"input_ids": [4, 5]}])
    with load(data) as dataset:
        summary = dataset.summary
    path = caches(tmp_path)[0] / name
    content = path.read_bytes()
    path.unlink()
    if damage != "lost":
        flipped = content.replace(b'"tokens": 5', b'"tokens": 4') if name == "manifest.json" else b"\xff" + content[1:]
        path.write_bytes(flipped if damage == "flipped" else content[:-1])
    dataset = load(data)
    assert (ids_of(dataset), dataset.summary) == ([[1, 2, 3], [4, 5]], summary)
    assert "is damaged" in caplog.text


CHILD = """
import os, resource, signal, sys
from pathlib import Path
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.dataset import ModelText, load_dataset

def progress(label, done_bytes, total_bytes):
    if sys.argv[1] == "kill" and done_bytes > total_bytes // 2:
        os.kill(os.getpid(), signal.SIGKILL)

if sys.argv[1] == "full":
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096))
load_dataset("a.jsonl", ModelText(Path(sys.argv[2]), 600, 1024), TrainOptions(), Path("cache"), progress)
"""


@pytest.mark.parametrize("failure", ["kill", "full"])
def test_a_build_that_fails_halfway_is_never_reused(failure, load, chat_model, tmp_path):
    rows = [{"input_ids": [index % 600] * 100} for index in range(3000)]
    data = write_jsonl(tmp_path / "a.jsonl", rows)
    child = subprocess.run([sys.executable, "-c", CHILD, failure, chat_model], cwd=tmp_path, capture_output=True)
    if failure == "kill":
        assert child.returncode == -signal.SIGKILL
        assert [path.name for path in caches(tmp_path)] == [token_cache.STAGING]
    else:
        assert b"BudgetError: There is no room for the token cache" in child.stderr
        assert not caches(tmp_path)
    assert ids_of(load(data)) == [row["input_ids"] for row in rows]
    assert len(caches(tmp_path)) == 1


def test_other_files_in_the_cache_folder_are_left_alone(load, data, tmp_path):
    other = write_jsonl(tmp_path / "cache" / "eval" / "a.jsonl", ROWS)
    load(data)
    assert other.exists()


def test_reading_everything_leaves_nothing_resident(load):
    dataset = load({"input_ids": [7] * 1024} for _ in range(4096))  # 32 MiB
    total = sum(int(dataset[index].input_ids.sum()) for index in np.random.default_rng(0).permutation(len(dataset)))
    assert total == 7 * 1024 * 4096
    (mapped,) = (
        entry
        for entry in psutil.Process().memory_maps()
        if "reading_everything" in entry.path and "sequences" in entry.path
    )
    assert mapped.size >= 32 << 20
    assert mapped.rss < 1 << 20


@pytest.mark.parametrize("packing", ["off", "isolated", "concat"])
def test_memory_does_not_grow_with_the_data(packing, load, tmp_path):
    peaks = []
    for count in (400, 2000):
        path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [7] * 300, "note": "x" * 3000}] * count)
        tracemalloc.start()
        load(path, packing=packing)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
