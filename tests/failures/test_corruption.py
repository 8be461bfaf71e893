import contextlib
import os
import re
import shutil

import pytest

import megatrain_tiered as mt
from megatrain_tiered.store import files
from megatrain_tiered.store.writer import Writer
from tests.support import flat, flip, invoke, make_store, masters, metrics_of, random_rows

ROWS = random_rows(16)
OPTIONS = {"batch_size": 4, "cache_size": "256KiB", "device": "cpu", "save_steps": 1, "save_total_limit": 2}


def stale(path):
    shutil.copyfile(str(path).replace("step-00000003", "step-00000002"), path)


def swap(path):
    other = path.with_name("1")
    first, second = path.read_bytes(), other.read_bytes()
    path.write_bytes(second)
    other.write_bytes(first)


CHUNK = "layer-001/weight/c/0"
DAMAGE = {
    "flipped": (CHUNK, flip),
    "truncated": (CHUNK, lambda path: os.truncate(path, 5000)),
    "missing": (CHUNK, os.unlink),
    "swapped": (CHUNK, swap),
    "stale": (CHUNK, stale),
    "manifest flipped": ("manifest.json", flip),
    "manifest truncated": ("manifest.json", lambda path: os.truncate(path, 500)),
    "manifest missing": ("manifest.json", os.unlink),
    "manifest stale": ("manifest.json", stale),
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("corruption")
    store = make_store(folder)
    mt.train(store, ROWS, output_dir=folder / "calm", **OPTIONS)
    mt.train(store, ROWS, stop_after=3, **OPTIONS)
    return store, flat(masters(folder / "calm"))


@pytest.fixture
def store(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "store")


@pytest.mark.parametrize("case", DAMAGE)
def test_damage_is_never_used_and_rollback_recovers(trained, store, tmp_path, case):
    name, damage = DAMAGE[case]
    damage(path := store / "checkpoints/step-00000003" / name)
    named = f"{path.parent}/[01]" if case == "swapped" else path  # whichever of the two is read first
    message = f"{named} .*newest intact checkpoint is step 2.*rollback {store} --step 2"

    for io in ("direct", "mmap"):
        with pytest.raises(mt.MegatrainError, match=message):
            mt.train(store, ROWS, io=io, **OPTIONS)
    with pytest.raises(mt.MegatrainError, match=message):
        mt.export(store, tmp_path / "out")
    found = mt.verify(store)
    assert (found.intact, len(found.problems)) == ([0, 2], 2 if case == "swapped" else 1)
    assert found.problems[0].startswith(str(path))
    assert len(metrics_of(store)) == 3 and not (tmp_path / "out").exists()

    assert mt.rollback(store, 2) == [3]
    assert len(metrics_of(store)) == 2
    mt.train(store, ROWS, **OPTIONS)
    assert flat(masters(store)).equal(trained[1])


def test_verify_lists_every_problem_and_what_only_zarr_would_trip_over(store):
    checkpoint = store / "checkpoints/step-00000003"
    damaged = [store / "model/config.json", checkpoint / "head/zarr.json", checkpoint / "head/exp_avg_sq/c/1"]
    for path in damaged:
        flip(path)
    damaged.append(padded := checkpoint / "head/weight/c/2")
    os.truncate(padded, padded.stat().st_size - 1)

    result = invoke("verify", store)

    assert result.exit_code == 1
    assert sorted(line.split()[0] for line in result.stdout.splitlines()[:-1]) == sorted(map(str, damaged))
    assert result.stdout.endswith("Intact checkpoints: 0, 2.\n")


def test_rollback_asks_first_and_refuses_what_would_lose_more(store):
    def roll_back(*arguments, answer=None):
        return invoke("rollback", store, *arguments, input=answer)

    assert invoke("verify", store).exit_code == 0
    assert roll_back("--step", "2", answer="n\n").exit_code == 1
    assert "no checkpoint at step 1" in roll_back("--step", "1", "--yes").stderr
    with mt.Store.open(store).checkpoint(3):
        assert "step 3 is being read" in roll_back("--step", "2", "--yes").stderr
    flip(store / "checkpoints/step-00000002" / CHUNK)
    assert "Nothing was dropped" in roll_back("--step", "2", "--yes").stderr
    assert mt.Store.open(store).steps() == [0, 2, 3]

    assert roll_back("--step", "0", answer="y\n").exit_code == 0
    assert (mt.Store.open(store).steps(), mt.stats(store)["steps"]) == ([0], 0)
    assert mt.train(store, ROWS[:4], learning_rate=0.1).step == 1


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
def test_a_damaged_spill_is_noticed_and_costs_no_checkpoint(tmp_path, monkeypatch, dtype):
    store, write = make_store(tmp_path), Writer.write

    def damaging(writer, chunk, buffer):  # in the disk's thread, since a step may end before its writes do
        write(writer, chunk, buffer)
        if chunk.plane == "gradient":
            flip(store / f"work/{chunk.unit}.gradient.{chunk.number}")

    monkeypatch.setattr(Writer, "write", damaging)
    with pytest.raises(mt.MegatrainError, match=r"work/\S+\.gradient\.\d+ is damaged.*step 0, from which `train`"):
        mt.train(store, ROWS, compute_dtype=dtype, **OPTIONS)


def test_a_forged_record_of_the_run_is_refused(store):
    manifest = files.read_sealed(path := store / "checkpoints/step-00000003/manifest.json")
    del manifest["checksum"]
    manifest["run"]["rounding"]["loss_slice_tokens"] = -1
    files.write_sealed(path, manifest)
    with pytest.raises(mt.MegatrainError, match="no valid record of its run"):
        mt.train(store, ROWS, **OPTIONS)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "lock", ".status.json", "status.json", "work", "checkpoints/.staging"]
)
def test_a_link_in_a_store_never_leads_a_write_outside(store, tmp_path, name):
    (tmp_path / "outside").mkdir()
    (precious := tmp_path / "outside/precious").write_text("mine")
    files.remove(store / name)
    (store / name).symlink_to(precious.parent if name.endswith(("work", "staging")) else precious)
    with contextlib.suppress(mt.MegatrainError):
        mt.train(store, ROWS, **OPTIONS)
    assert [(path, path.read_text()) for path in precious.parent.iterdir()] == [(precious, "mine")]


def test_with_only_moments_damaged_the_advice_keeps_the_weights(store, tmp_path):
    flip(store / "checkpoints/step-00000003/layer-001/exp_avg/c/0")
    advice = f"weights of step 3 are intact.*export {store} OUT --step 3.*--output-dir NEW --init-step 3"
    with pytest.raises(mt.MegatrainError, match=f"{advice}.*rollback {store} --step 2"):
        mt.train(store, ROWS, **OPTIONS)
    shutil.rmtree(store / "checkpoints/step-00000002")
    said = invoke("verify", store).stderr
    assert re.search(advice, said) and "rollback" not in said

    assert mt.export(store, tmp_path / "out", step=3) == 3
    mt.train(store, ROWS, output_dir=tmp_path / "new", init_step=3, **OPTIONS)
    assert flat(masters(tmp_path / "new", 0)).equal(flat(masters(store)))
