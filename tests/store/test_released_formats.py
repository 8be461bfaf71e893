"""Each archive is a store as a release wrote it, stopped after step 2 of 4. They are never made again."""

import json
import tarfile
from pathlib import Path

import pytest
from safetensors.torch import load_file

import megatrain_tiered as mt
from tests.support import assert_same_bits, flat, masters, metrics_of, relative_error, tensors_in


@pytest.mark.parametrize("archive", sorted(Path(__file__).parent.glob("format-*.tar.xz")), ids=lambda path: path.name)
def test_a_released_store_opens_exports_and_resumes(tmp_path, archive, caplog):
    with tarfile.open(archive) as opened:
        opened.extractall(tmp_path, filter="data")
    store, expected = tmp_path / "store", json.loads((tmp_path / "expected.json").read_text())

    assert mt.verify(store) == mt.Verification(intact=[0, 2], problems=[])
    assert mt.stats(store)["steps"] == 2
    mt.plot_stats(store, tmp_path / "run.png")
    mt.export(store, tmp_path / "out")
    assert_same_bits(tensors_in(tmp_path / "out"), start := load_file(tmp_path / "step-2.safetensors"))

    mt.train(store, tmp_path / "rows.jsonl", device="cpu", **expected["options"])
    assert "kernel_revision was 1" in caplog.text
    assert [line["loss"] for line in metrics_of(store)] == pytest.approx(expected["losses"], rel=1e-5)
    final = load_file(tmp_path / "step-4.safetensors")
    assert relative_error(flat(masters(store)) - flat(start), flat(final) - flat(start)) < 2e-4
