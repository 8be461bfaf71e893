"""Files, globs, folders, rows in memory, and the datasets library."""

import os
import subprocess
import sys
import threading

import pytest

from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.dataset import ModelText, load_dataset
from megatrain_tiered.errors import DataError
from tests.data.support import chat, ids_of, write_jsonl

ROWS = [{"input_ids": [index, index + 1]} for index in range(3)]
IDS = [row["input_ids"] for row in ROWS]


@pytest.fixture
def shards(tmp_path):
    folder = tmp_path / "shards"
    paths = [
        write_jsonl(folder / name, [row]) for name, row in zip(["a.jsonl", "b.jsonl", "c/d.jsonl"], ROWS, strict=True)
    ]
    (folder / "README.md").write_text("About the data")
    write_jsonl(folder / ".checkpoints" / "a.jsonl", ROWS)
    return paths


@pytest.fixture
def datasets():
    return pytest.importorskip("datasets")


def test_lists_keep_their_order_and_globs_and_folders_are_sorted(load, shards):
    folder = shards[0].parent
    assert ids_of(load(shards[::-1])) == IDS[::-1]
    assert ids_of(load(f"{folder}/*.jsonl")) == IDS[:2]
    for source in (folder, f"{folder}/*", f"{folder}/**", f"{folder}/**/*.jsonl"):
        assert ids_of(load(source)) == IDS


def test_a_folder_of_several_splits_is_refused(load, tmp_path):
    for name in ("train-0.jsonl", "test-0.jsonl"):
        write_jsonl(tmp_path / "data" / name, ROWS)
    with pytest.raises(DataError, match=r"more than one split: train-0\.jsonl and test-0\.jsonl"):
        load(tmp_path / "data")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("train.jsonl", "train.jsonl does not exist"),
        ("data/train.jsonl", "data/train.jsonl does not exist"),
        ("data/*.csv", "No file matches"),
        (".", "holds no data files"),
        ("", "path is empty"),
        ([], "it is empty"),
        ({"text": ["a"]}, "of type dict"),
        ([{"input_ids": [1, 2]}, "a"], "row 2: the row is 'a', but must be a mapping"),
    ],
)
def test_a_source_without_rows_is_refused(source, message, load, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(DataError, match=message):
        load(source)


def test_a_generator_is_read_once(load):
    assert ids_of(load(row for row in ROWS)) == IDS


def test_a_pipe_is_read_once(load, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=write_jsonl, args=(tmp_path / "pipe", ROWS), daemon=True)
    writer.start()
    assert ids_of(load(tmp_path / "pipe")) == IDS


def test_progress_rises_to_the_size_of_the_files(shards, tmp_path):
    reports = []
    load_dataset(shards, ModelText(tmp_path, 10, 10), TrainOptions(), tmp_path / "c", lambda *r: reports.append(r[1:]))
    size = sum(path.stat().st_size for path in shards)
    assert reports == sorted(reports)
    assert reports[-1] == (size, size)


def test_a_file_that_changes_while_it_is_read_is_refused(shards, tmp_path):
    def change(*report):
        write_jsonl(shards[1], ROWS)

    with pytest.raises(DataError, match=r"b\.jsonl changed while it was being read"):
        load_dataset(shards, ModelText(tmp_path, 10, 10), TrainOptions(), tmp_path / "c", change)


def test_objects_of_the_datasets_library_give_what_their_rows_give(load, datasets, tmp_path):
    rows = [chat("one", "two"), chat("three", "four", "five", "six")]
    dataset = datasets.Dataset.from_list(rows)
    dataset.save_to_disk(str(tmp_path / "saved"))
    sources = [dataset, dataset.to_iterable_dataset(), datasets.DatasetDict(train=dataset), dataset.to_pandas()]
    for source in (*sources, tmp_path / "saved"):
        assert load(source).fingerprint == load(rows).fingerprint
    assert ids_of(load(datasets.Dataset.from_list(ROWS).with_format("numpy"))) == IDS


@pytest.mark.parametrize(
    ("name", "config", "split"),
    [("owner/set", None, None), ("owner/set:test", None, "test"), ("owner/set:en:train[:2%]", "en", "train[:2%]")],
)
def test_a_hub_name_gives_its_config_and_split(name, config, split, load, datasets, monkeypatch):
    calls = []

    def from_hub(*arguments, split):
        calls.append((*arguments, split))
        rows = datasets.Dataset.from_list(ROWS)
        return rows if split else datasets.DatasetDict(test=rows.select([0]), train=rows)

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    assert ids_of(load(name)) == IDS
    assert calls == [("owner/set", config, split)]


def test_a_hub_failure_names_its_cause(load, datasets, monkeypatch):
    def from_hub(*arguments, split):
        raise ValueError("Config name is missing")

    monkeypatch.setattr(datasets, "load_dataset", from_hub)
    with pytest.raises(DataError, match=r"owner/set .* Config name is missing"):
        load("owner/set")


def test_a_hub_name_without_the_extra_says_what_to_install(load, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(DataError, match=r"pip install datasets"):
        load("owner/set")


def test_importing_the_data_layer_loads_no_heavy_library():
    code = "import sys, megatrain_tiered.data.dataset, megatrain_tiered.data.preview; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "transformers", "pyarrow", "datasets"}.intersection(loaded)
