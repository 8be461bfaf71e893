import errno
import gc
import os
import subprocess
import threading
import time

import pytest

import megatrain_tiered as mt
from megatrain_tiered.engine.compute import Compute
from megatrain_tiered.store.writer import Writer
from tests.support import flat, make_store, masters, metrics_of, random_rows, tiny_model

ROWS = random_rows(16)
OPTIONS = {"batch_size": 4, "learning_rate": 1e-3, "cache_size": "256KiB", "device": "cpu", "compute_dtype": "fp32"}


def test_short_reads_and_writes_are_carried_on(tmp_path, monkeypatch):
    store, pwrite, preadv = make_store(tmp_path), os.pwrite, os.preadv
    mt.train(store, ROWS, output_dir=tmp_path / "calm", **OPTIONS)
    monkeypatch.setattr(os, "pwrite", lambda file, data, offset: pwrite(file, data[:4096], offset))
    monkeypatch.setattr(os, "preadv", lambda file, buffers, offset: preadv(file, [buffers[0][:4096]], offset))
    mt.train(store, ROWS, **OPTIONS)
    assert flat(masters(store)).equal(flat(masters(tmp_path / "calm")))


def failing(*arguments):
    raise OSError(errno.EIO, "Input/output error")


@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("pwrite", lambda *arguments: 0, r"Could not write .*work/.*accepted no more bytes"),
        ("preadv", lambda *arguments: 512, "is cut short.*newest intact checkpoint|is cut short.*No checkpoint"),
        ("preadv", failing, "Could not read .*Input/output error"),
    ],
    ids=["nothing written", "read ends early", "read fails"],
)
def test_a_transfer_that_cannot_finish_is_a_clear_error(tmp_path, monkeypatch, name, replacement, message):
    store = make_store(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(mt.MegatrainError, match=message):
        mt.train(store, ROWS, on_step=lambda metrics: patch.setattr(os, name, replacement), **OPTIONS)
    assert (len(metrics_of(store)), mt.verify(store).intact) == (1, [0])


def test_a_failure_in_the_background_ends_the_step_at_its_next_operation(tmp_path, monkeypatch):
    """The head's micro-batches take no chunk, so nothing would make them wait for the thread that failed."""
    store, read, head = make_store(tmp_path), Writer.read, Compute.head
    begun, calls = threading.Event(), []
    monkeypatch.setattr("megatrain_tiered.cache.residency.prefetch_depth", lambda slots: 32)  # up to an activation

    def late_failure(self, chunk, buffer):
        if calls or chunk.plane == "activation":
            begun.wait(60)
            raise mt.MegatrainError("the disk is gone")
        read(self, chunk, buffer)

    def slow_head(*arguments):
        calls.append(arguments)
        begun.set()
        time.sleep(0.5)
        head(*arguments)

    monkeypatch.setattr(Writer, "read", late_failure)
    monkeypatch.setattr(Compute, "head", slow_head)
    with pytest.raises(mt.MegatrainError, match="the disk is gone"):
        mt.train(
            store, ROWS, micro_batch_size=1, cache_policy="lru", **OPTIONS | {"batch_size": 16, "cache_size": "1MiB"}
        )
    assert 0 < len(calls) < 16


@pytest.fixture
def small_disk(tmp_path):
    image, mount = tmp_path / "disk.img", tmp_path / "disk"
    mount.mkdir()
    with image.open("wb") as file:
        file.truncate(24 << 20)
    ext4 = f"mkfs.ext4 -q -m 0 -b 4096 {image} && mount -o loop {image} {mount}"
    if subprocess.run(f"({ext4}) || mount -t tmpfs -o size=16m none {mount}", shell=True, check=False).returncode:
        pytest.skip("no file system can be mounted here")
    yield mount
    gc.collect()  # a traceback may still hold the token cache's map
    subprocess.run(["umount", mount], check=True)


def fill(disk):
    with (disk / "filler").open("ab", buffering=0) as file, pytest.raises(OSError, match="No space"):
        while True:
            file.write(bytes(4096))


@pytest.mark.parametrize("io", ["auto", "mmap"])
@pytest.mark.parametrize("cache_size", ["256KiB", "16MiB"], ids=["in a step", "in a commit"])
def test_a_disk_that_really_fills_up_loses_nothing(tmp_path, small_disk, io, cache_size):
    tiny_model().save_pretrained(tmp_path / "source")
    store, options = mt.convert(tmp_path / "source", small_disk / "store").path, OPTIONS | {"cache_size": cache_size}
    mt.train(store, ROWS, output_dir=tmp_path / "calm", work_dir=small_disk / "elsewhere", **options)

    with pytest.raises(mt.MegatrainError, match=r"Could not write .*No space left on device\. Free some space"):
        mt.train(
            store, ROWS, io=io, save_steps=2, on_step=lambda line: line["step"] == 3 and fill(small_disk), **options
        )
    assert mt.verify(store) == mt.Verification(intact=[0, 2], problems=[])

    fill(small_disk)
    with pytest.raises(mt.MegatrainError, match=r"needs .* is free|No space"):
        mt.export(store, small_disk / "out")
    with pytest.raises(mt.MegatrainError, match=r"needs .* is free|No space"):
        mt.convert(tmp_path / "source", small_disk / "other")
    (small_disk / "filler").unlink()
    mt.train(store, ROWS, io=io, **options)
    assert flat(masters(store)).equal(flat(masters(tmp_path / "calm")))
