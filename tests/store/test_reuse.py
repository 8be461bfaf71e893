"""A retired checkpoint's files become work files."""

import os
import shutil

import pytest

import megatrain_tiered as mt
from tests.support import flat, make_store, masters, random_rows

ROWS = random_rows(16)
OPTIONS = {"batch_size": 4, "learning_rate": 1e-3, "cache_size": "256KiB", "device": "cpu", "save_steps": 1}


def chunk_files(store, step):
    folder = store / "checkpoints" / f"step-{step:08d}"
    return {path.relative_to(folder): path for path in folder.glob("*/*/c/*")}


def test_the_next_checkpoint_lies_in_the_retired_ones_files_and_takes_no_more_room(tmp_path):
    store, counts = make_store(tmp_path), []
    mt.train(store, ROWS, output_dir=tmp_path / "calm", stop_after=3, **OPTIONS | {"save_steps": 9})
    mt.train(store, ROWS, stop_after=1, **OPTIONS)
    # An open file keeps its inode number from being given to a new one.
    held = {name: os.open(path, os.O_RDONLY) for name, path in chunk_files(store, 1).items()}

    def count(metrics):
        counts.append(sum(".gradient" not in p.name and ".activation" not in p.name for p in store.glob("work/*")))

    mt.train(store, ROWS, stop_after=3, on_step=count, **OPTIONS)
    inodes = {name: os.fstat(descriptor).st_ino for name, descriptor in held.items()}
    for descriptor in held.values():
        os.close(descriptor)
    assert {name: path.stat().st_ino for name, path in chunk_files(store, 3).items()} == inodes
    assert max(counts) == len(inodes)
    assert mt.verify(store) == mt.Verification(intact=[0, 3], problems=[])
    assert flat(masters(store)).equal(flat(masters(tmp_path / "calm")))


def test_a_file_that_another_store_shares_is_not_overwritten(tmp_path):
    store = make_store(tmp_path)
    mt.train(store, ROWS, stop_after=1, **OPTIONS)
    mt.train(store, ROWS, output_dir=tmp_path / "branch", stop_after=1, **OPTIONS)
    mt.train(store, ROWS, stop_after=3, **OPTIONS)
    assert mt.verify(tmp_path / "branch") == mt.Verification(intact=[0, 1], problems=[])


@pytest.mark.parametrize("linked", ["", "layer-000/weight/c/0"])
def test_nor_is_one_that_a_symbolic_link_leads_to(tmp_path, linked):
    store, archive = make_store(tmp_path), tmp_path / "archive"
    mt.train(store, ROWS, stop_after=1, **OPTIONS)
    archive.mkdir()
    path = store / "checkpoints/step-00000001" / linked
    path.symlink_to(shutil.move(path, archive))

    def contents():
        return {path: path.read_bytes() for path in archive.rglob("*") if path.is_file()}

    before = contents()
    mt.train(store, ROWS, stop_after=3, **OPTIONS)
    assert before and contents() == before
