"""The gds backend: on the CPU over a fake kvikio, and on a GPU over the real one."""

import errno
import os
import subprocess
import sys
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import xxhash
import zarr

import megatrain_tiered as mt
from megatrain_tiered.cache.arena import DeviceArena
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.chunks import Access, Chunk, Course, Mode
from megatrain_tiered.common.quantities import KIB, MIB
from megatrain_tiered.errors import CorruptionError, OptionError, StoreError
from megatrain_tiered.planes import EXP_AVG, WEIGHT
from megatrain_tiered.store import gpudirect
from megatrain_tiered.store.backend_choice import choose_backend
from megatrain_tiered.store.backends import aligned_buffer
from megatrain_tiered.store.checkpoint import chunk_path
from megatrain_tiered.store.threads import IO_THREADS
from megatrain_tiered.store.writer import Writer
from tests.fake_kvikio import NO_GPUDIRECT, CompatMode, fake_kvikio
from tests.support import flip, make_store, random_rows

CPU = torch.device("cpu")
CHUNK_BYTES = 16 * KIB


@pytest.fixture
def gds_device(device):
    if device == "cuda":
        pytest.importorskip("kvikio")
        yield torch.device("cuda", 0)
    else:
        with fake_kvikio():
            yield CPU


@pytest.fixture
def store(tmp_path):
    return mt.Store.open(make_store(tmp_path, chunk_size=CHUNK_BYTES))


@pytest.fixture
def writer(store, gds_device):
    with closing(Writer(store, io="gds", device=gds_device)) as writer:
        yield writer


def slot(nbytes, device):
    return DeviceArena(1, nbytes, device).arrays[0]


def planes_in(store, step):
    units = zarr.open_group(store.checkpoint_path(step), mode="r").groups()
    return {(name, plane): array[:].view(np.uint8) for name, unit in units for plane, array in unit.arrays()}


def test_chunks_that_pass_through_a_ring_on_the_device_make_a_checkpoint_that_zarr_reads(store, writer, gds_device):
    chunks = list(store.layout.chunks([WEIGHT, EXP_AVG]))
    accesses = [Access(chunk, Mode.UPDATE, store.layout.used_bytes(chunk)) for chunk in chunks]
    assert any(access.nbytes < CHUNK_BYTES for access in accesses)
    arena = DeviceArena(8, CHUNK_BYTES, gds_device)
    stream = torch.cuda.Stream() if gds_device.type == "cuda" else None
    with closing(ChunkCache(writer, arena, "lookahead")) as cache, torch.cuda.stream(stream):
        for _ in range(2):
            cache.plan(Course(accesses))
            for _ in accesses:
                (lease,) = cache.acquire(1)
                if stream:
                    torch.cuda._sleep(1_000_000)  # a write that ignored the fence would come first
                lease.data.add_(3)
                cache.release(1, stream and stream.record_event())
        cache.flush()
    writer.commit(1, {}, keep=1)

    before, after = planes_in(store, 0), planes_in(store, 1)
    for unit, plane in {(chunk.unit, chunk.plane) for chunk in chunks}:
        assert np.array_equal(after[unit, plane], before.get((unit, plane), 0 * after[unit, plane]) + 6)
    assert mt.verify(store.path).problems == []


def test_checksums_are_xxh3_with_more_threads_and_longer_chunks_than_the_ring_has_room_for(tmp_path, gds_device):
    backend = choose_backend("gds", [tmp_path], gds_device)
    values = np.random.default_rng(0).integers(0, 256, 9 * MIB, dtype=np.uint8)
    on_device = slot(len(values), gds_device).copy_(torch.from_numpy(values))
    starts = range(0, IO_THREADS * 4096, 4096)
    with ThreadPoolExecutor(IO_THREADS) as pool:
        found = list(pool.map(lambda start: backend.checksum(on_device[start:]), starts))
    assert found == [xxhash.xxh3_64_hexdigest(values[start:]) for start in starts]


def test_a_write_overwrites_in_place_and_pads_sparsely(tmp_path, gds_device):
    backend, path = choose_backend("gds", [tmp_path], gds_device), tmp_path / "chunk"
    buffer = slot(8192, gds_device).copy_(torch.tensor([1, 2], dtype=torch.uint8).repeat_interleave(4096))
    backend.write(path, buffer, 4 * MIB)
    backend.write(path, buffer[4096:], 4 * MIB)
    assert path.read_bytes() == (b"\2" * 8192).ljust(4 * MIB, b"\0")
    assert path.stat().st_blocks * 512 < MIB


def test_host_buffers_still_work(store, writer, gds_device):
    chunk = Chunk(store.layout.units[0].name, EXP_AVG, 0)
    on_host, on_device = aligned_buffer(CHUNK_BYTES), slot(CHUNK_BYTES, gds_device)
    on_host.fill(9)
    writer.read(chunk, on_host)
    assert not on_host.any()
    on_host.fill(7)
    writer.write(chunk, on_host)
    writer.read(chunk, on_device)
    assert on_device.eq(7).all()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (flip, "is damaged"),
        (os.unlink, "is missing"),
        (lambda path: os.truncate(path, 5000), f"cut short: it has 5000 of {CHUNK_BYTES} bytes"),
        (lambda path: os.truncate(path, 0), "cut short: it has 0 of"),
    ],
)
def test_a_damaged_chunk_never_reaches_the_engine(store, writer, gds_device, damage, message):
    chunk = Chunk(store.layout.units[0].name, WEIGHT, 0)
    damage(chunk_path(store.checkpoint_path(0), chunk))
    with closing(ChunkCache(writer, DeviceArena(8, CHUNK_BYTES, gds_device), "lookahead")) as cache:
        cache.plan(Course([Access(chunk, Mode.READ, CHUNK_BYTES)]))
        with pytest.raises(CorruptionError, match=message):
            cache.acquire(1)


@pytest.mark.parametrize(
    ("call", "outcome", "message"),
    [
        ("pwrite", errno.ENOSPC, r"write \S+: No space left on device\. Free some space"),
        ("pwrite", 4096, r"write \S+: kvikio failed \(only 4096 of 16384 bytes were moved\)"),
        ("preadv", errno.EIO, r"read \S+: kvikio failed \(POSIX error on pread: Input/output error\)"),
        ("preadv", 4096, r"read \S+: kvikio failed \(only 4096 of 16384 bytes were moved\)"),
    ],
)
def test_a_failed_transfer_is_explained_and_not_taken_for_corruption(store, monkeypatch, call, outcome, message):
    def failing(*arguments):
        if outcome in errno.errorcode:
            raise OSError(outcome, os.strerror(outcome))
        return outcome

    with fake_kvikio(proven=True), closing(Writer(store, io="gds", device=CPU)) as writer:
        monkeypatch.setattr(os, call, failing)
        move = writer.write if call == "pwrite" else writer.read
        with pytest.raises(StoreError, match=message) as raised:
            move(Chunk(store.layout.units[0].name, WEIGHT, 0), slot(CHUNK_BYTES, CPU))
    assert not isinstance(raised.value, CorruptionError)


def test_gds_is_refused_on_the_cpu(store):
    with pytest.raises(OptionError, match=r"--io gds cannot work: it needs a GPU\. On the CPU, use --io auto\."):
        mt.train(store.path, random_rows(2), device="cpu", io="gds")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, r"kvikio is not installed\. Run `pip install '\.\[gds-cu12\]'`"),
        ("raise RuntimeError('no libcufile.so.0')", r"kvikio does not load \(no libcufile\.so\.0\)"),
    ],
)
def test_gds_is_refused_without_a_kvikio_that_loads(tmp_path, monkeypatch, source, message):
    if source:
        (tmp_path / "kvikio.py").write_text(source)
    for name in ("kvikio", "kvikio.defaults"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with monkeypatch.context() as alone, pytest.raises(OptionError, match=message):
        alone.setattr(sys, "path", [str(tmp_path)])
        choose_backend("gds", [tmp_path], torch.device("cuda"))


def test_without_a_driver_auto_starts_no_trial_and_gds_warns(tmp_path, monkeypatch, caplog):
    monkeypatch.delattr(subprocess, "run")
    with fake_kvikio() as kvikio:
        assert choose_backend("auto", [tmp_path], CPU).name == "direct" and not caplog.text
        backend = choose_backend("gds", [tmp_path], CPU)
    assert "compatibility mode, through host buffers, since the nvidia-fs driver is not loaded" in caplog.text
    settings = kvikio.settings
    assert settings["compat_mode"] == CompatMode.ON and settings["auto_direct_io_read"]
    assert 1 < settings["num_threads"] < backend.host_bytes / settings["bounce_buffer_size"]


@pytest.mark.parametrize(
    ("settings", "variables", "chosen"),
    [
        ('{"properties": {\n  "use_pci_p2pdma" : true}}', {}, "gds"),
        ('{"properties": {\n  // "use_pci_p2pdma": true,\n  "use_pci_p2pdma": false}}', {}, "direct"),
        ("{}", {"CUFILE_USE_PCIP2PDMA": "true"}, "gds"),
        ("{}", {"CUFILE_USE_PCIP2PDMA": "true", "KVIKIO_COMPAT_MODE": "ON"}, "direct"),
    ],
)
def test_auto_heeds_the_settings_of_cufile_and_kvikio(tmp_path, monkeypatch, settings, variables, chosen):
    (tmp_path / "cufile.json").write_text(settings)
    with fake_kvikio(proven=True), monkeypatch.context() as changes:
        changes.setattr(gpudirect, "NVIDIA_FS", tmp_path / "absent")
        for name, value in (variables | {"CUFILE_ENV_PATH_JSON": str(tmp_path / "cufile.json")}).items():
            changes.setenv(name, value)
        assert choose_backend("auto", [tmp_path], CPU).name == chosen


def test_auto_takes_gds_only_if_the_trial_passes_in_every_folder(tmp_path, monkeypatch):
    (tmp_path / "kvikio.py").write_text("from tests.fake_kvikio import install\ninstall()\n")
    monkeypatch.syspath_prepend(tmp_path)
    good, bad = tmp_path / "nvme", tmp_path / NO_GPUDIRECT
    good.mkdir()
    bad.mkdir()
    with fake_kvikio(driver=True) as kvikio:
        assert choose_backend("auto", [good], CPU).name == "gds"
        assert kvikio.settings["compat_mode"] == CompatMode.OFF
        cause = gpudirect.obstacle_to_gpudirect(CPU, [good, bad]).cause
    assert f"in {bad}, kvikio failed (cuFile error GPUDirect Storage not supported)" in cause
    assert [*good.iterdir(), *bad.iterdir()] == []


@pytest.mark.parametrize(
    ("kind", "options", "udev", "named"),
    [
        ("ext4", "rw,relatime", True, ["data=ordered"]),
        ("ext4", "rw,data=ordered", False, ["udev"]),
        ("xfs", "rw", True, []),
    ],
)
def test_a_failed_trial_names_the_usual_blockers_that_apply(tmp_path, monkeypatch, kind, options, udev, named):
    mount = namedtuple("Mount", "mountpoint fstype opts")(str(tmp_path), kind, options)
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: [mount])
    monkeypatch.setattr(gpudirect, "UDEV", Path("/") if udev else Path("/absent/udev"))
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: subprocess.CompletedProcess(args, 1, "", "refused"))
    with fake_kvikio(driver=True):
        fix = gpudirect.obstacle_to_gpudirect(CPU, [tmp_path]).fix
    assert [word for word in ("data=ordered", "udev") if word in fix.replace(str(tmp_path), "")] == named


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_slots_are_allocated_outside_a_users_expandable_segments(monkeypatch, variable):
    given, calls, empty = "max_split_size_mb:512, expandable_segments: True", [], torch.empty
    monkeypatch.setenv(variable, given)
    monkeypatch.setattr(torch._C, "_accelerator_setAllocatorSettings", calls.append)
    monkeypatch.setattr(torch, "empty", lambda *args, **kwargs: calls.append("allocate") or empty(*args, **kwargs))
    slot(MIB, CPU)
    assert calls == ["max_split_size_mb:512, expandable_segments:False", "allocate", given]


@pytest.mark.gpu
def test_checksums_and_zeros_do_not_wait_for_the_default_stream(tmp_path):
    pytest.importorskip("kvikio")
    gpu = torch.device("cuda", 0)
    backend, buffer = choose_backend("gds", [tmp_path], gpu), slot(MIB, gpu)
    backend.clear(buffer)  # loading a kernel waits for the whole device
    buffer.copy_(torch.ones(MIB, dtype=torch.uint8))
    torch.cuda._sleep(2_000_000_000)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(backend.clear, buffer).result()
        assert pool.submit(backend.checksum, buffer).result() == xxhash.xxh3_64_hexdigest(bytes(MIB))
    assert not torch.cuda.default_stream().query()
