"""Each archive is a store as a release wrote it, beside what that release made of it. They are never made again."""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

import megatrain_tiered as mt
from tests.support import assert_same_bits, flat, metrics_of, relative_error, tensors_in


def unpacked(name, folder):
    with tarfile.open(Path(__file__).with_name(f"format-{name}.tar.xz")) as opened:
        opened.extractall(folder, filter="data")
    return folder / "store"


def exported(store, folder):
    mt.export(store, folder, dtype="fp32")
    return tensors_in(folder)


# Muon iterates in bf16, whose products differ between processors.
@pytest.mark.parametrize(("name", "limit"), [("1", 2e-4), ("2-lean", 2e-4), ("2-muon", 0.02), ("3-lora", 2e-4)])
def test_a_released_store_at_step_2_of_4_opens_exports_and_resumes(tmp_path, name, limit, caplog):
    store, expected = unpacked(name, tmp_path), json.loads((tmp_path / "expected.json").read_text())

    assert mt.verify(store) == mt.Verification(intact=[0, 2], problems=[])
    assert mt.stats(store)["steps"] == 2
    mt.plot_stats(store, tmp_path / "run.png")
    assert_same_bits(exported(store, tmp_path / "before"), start := load_file(tmp_path / "step-2.safetensors"))

    mt.train(store, tmp_path / "rows.jsonl", device="cpu", **expected["options"])
    assert ("kernel_revision was 1" in caplog.text) == (name == "1")
    assert [line["loss"] for line in metrics_of(store)] == pytest.approx(expected["losses"], rel=limit / 20)
    final, found = load_file(tmp_path / "step-4.safetensors"), exported(store, tmp_path / "after")
    assert relative_error(flat(found) - flat(start), flat(final) - flat(start)) < limit


def test_a_released_store_that_was_pruned_opens_and_exports(tmp_path):
    store = unpacked("3-pruned", tmp_path)
    assert mt.verify(store) == mt.Verification(intact=[0, 4], problems=[])
    assert_same_bits(exported(store, tmp_path / "out"), load_file(tmp_path / "step-4.safetensors"))
