"""Small chunks travel together where the cache holds them all, and that changes nothing but the host's work."""

import pytest
import torch

import megatrain_tiered as mt
from megatrain_tiered.cache import pinning
from megatrain_tiered.cache.arena import Arena
from megatrain_tiered.cache.chunk_cache import ChunkCache
from megatrain_tiered.cache.leases import Lender
from megatrain_tiered.chunks import Access, Chunk, Course, Mode
from megatrain_tiered.common.quantities import KIB
from megatrain_tiered.engine.transfers import Transfers
from megatrain_tiered.planes import REMAINDER, WEIGHT
from megatrain_tiered.sizing.choices import JOINED_BYTES
from tests.cache.test_chunk_cache import SIZE, SlowDisk
from tests.support import (
    assert_same_bits,
    make_store,
    masters,
    metrics_of,
    random_rows,
    tiny_config,
    tiny_model,
    with_spare_gpu_memory,
)

ROWS = random_rows(24, 60, 120)


def read(number, plane=WEIGHT, unit="unit", nbytes=SIZE):
    return Access(Chunk(unit, plane, number), Mode.READ, nbytes)


def test_chunks_in_a_row_make_one_lease_with_the_fences_of_all():
    memory = torch.arange(4 * SIZE).to(torch.uint8)
    located = [(read(4), 0, 7, "a"), (read(5), 0, 7 + SIZE, "a"), (read(6, nbytes=9), 0, 7 + 2 * SIZE, "b")]
    ((access, data, fences),) = Lender([memory]).lend(located)
    assert (access, fences) == (read(4, nbytes=2 * SIZE + 9), ["a", "b"])
    assert (data.data_ptr(), len(data)) == (memory.data_ptr() + 7, 2 * SIZE + 9)


@pytest.mark.parametrize(
    "second",
    [
        (read(2), 0, SIZE),
        (read(1, plane=REMAINDER), 0, SIZE),
        (read(1, unit="other"), 0, SIZE),
        (read(1), 1, SIZE),
        (read(1), 0, 2 * SIZE),
    ],
    ids=["later-chunk", "plane", "unit", "pool", "gap"],
)
def test_others_stay_apart(second):
    leases = Lender([torch.zeros(3 * SIZE, dtype=torch.uint8)] * 2).lend([(read(0), 0, 0, None), (*second, None)])
    assert [lease.access for lease in leases] == [read(0), second[0]]


def test_no_lease_spans_two_pinned_pieces(monkeypatch):
    monkeypatch.setattr(pinning, "PIECE_BYTES", 3 * SIZE)
    cache = ChunkCache(SlowDisk(0), Arena(8, SIZE, pin=False), "lookahead")
    cache.plan(Course([read(number) for number in range(8)]))
    sizes = [len(lease.data) // SIZE for lease in cache.acquire(8)]
    cache.close()
    assert sizes == [3, 3, 2]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    config = tiny_config(hidden_size=128, intermediate_size=256, tie_word_embeddings=True)
    return make_store(tmp_path_factory.mktemp("joining"), tiny_model(config), chunk_size="16KiB")


def copies_of(store, folder, monkeypatch, joined_bytes, **options):
    """Of a steady step."""
    counts, copy = [0], Transfers._copy

    def counted(self, phase, label, leases, *arguments, **given):
        counts[-1] += len(leases)
        return copy(self, phase, label, leases, *arguments, **given)

    with monkeypatch.context() as patch:
        patch.setitem(JOINED_BYTES, "cpu", joined_bytes)
        patch.setattr(Transfers, "_copy", counted)
        options = {"batch_size": 6, "micro_batch_size": 2, "compute_dtype": "bf16", "weight_decay": 0.1} | options
        mt.train(store, ROWS, device="cpu", output_dir=folder, on_step=lambda _: counts.append(0), **options)
    return counts[-2]


@pytest.mark.parametrize(
    ("spare", "options"),
    [
        (0, {}),
        (0, {"compute_dtype": "fp32", "freeze": ["embed", "k_proj", "up_proj"]}),
        (3000 * KIB, {"freeze": ["gate_proj"], "save_steps": 2}),
    ],
    ids=["cache", "frozen", "partly-in-the-tier"],
)
def test_joining_saves_most_copies_and_changes_no_bit_or_byte(store, tmp_path, monkeypatch, spare, options):
    with_spare_gpu_memory(monkeypatch, spare)
    single, joined = (copies_of(store, tmp_path / str(n), monkeypatch, n * KIB, **options) for n in (16, 112))
    assert 0 < joined < single / 2
    assert_same_bits(masters(tmp_path / "112"), masters(tmp_path / "16"))
    keys = ("loss", "grad_norm", "disk_read_bytes", "disk_write_bytes", "cache_hit_rate")
    for one, other in zip(*(metrics_of(tmp_path / name)[2:] for name in ("16", "112")), strict=True):
        assert [one[key] for key in keys] == [other[key] for key in keys]


def test_a_cache_that_evicts_moves_single_chunks(store, tmp_path, monkeypatch):
    counts = [copies_of(store, tmp_path / str(n), monkeypatch, n * KIB, cache_size="1MiB") for n in (16, 112)]
    assert counts[0] == counts[1] > 0


def test_a_commit_of_the_tier_leaves_the_cache_whole(store, tmp_path, monkeypatch):
    with_spare_gpu_memory(monkeypatch, 3000 * KIB)
    copies_of(store, tmp_path, monkeypatch, 112 * KIB, save_steps=2, max_steps=6)
    assert [line["disk_read_bytes"] for line in metrics_of(tmp_path)[2:]] == [0] * 4
