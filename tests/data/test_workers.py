"""Tokenising in several processes gives what one process gives."""

import logging
import os
import signal
import subprocess
import sys

import psutil
import pytest

from megatrain_tiered.common import hardware
from megatrain_tiered.common.quantities import MIB
from megatrain_tiered.config import TrainOptions
from megatrain_tiered.data.dataset import ModelText, load_dataset
from megatrain_tiered.data.workers import map_in_order
from megatrain_tiered.errors import DataError
from tests.data.support import VOCAB_SIZE, chat
from tests.support import write_jsonl

pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def numbers(count):
    return (([number], True) for number in range(count))


def with_process(batch):
    return [(number, os.getpid()) for number in batch]


def test_results_keep_their_order_and_small_data_forks_nothing():
    found, makers = zip(*map_in_order(with_process, numbers(40), 2), strict=True)
    assert found == tuple(range(40))
    assert set(makers[:2]) == {os.getpid()} and os.getpid() not in makers[2:]
    assert not any(map(psutil.pid_exists, makers[2:]))


def test_the_error_of_the_earliest_batch_is_raised_as_it_is():
    class Local(Exception):
        """It cannot be pickled."""

    def failing(batch):
        if batch[0] >= 8:
            raise Local(batch[0])
        return batch

    def batches():
        yield from numbers(10)
        raise OSError("a later line")

    with pytest.raises(Local, match="8"):
        list(map_in_order(failing, batches(), 2))
    with pytest.raises(OSError, match="a later line"):
        list(map_in_order(list, batches(), 2))


def test_a_worker_that_is_killed_loses_no_row(caplog):
    parent = os.getpid()

    def dying(batch):
        if batch == [9] and os.getpid() != parent:
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    assert list(map_in_order(dying, numbers(40), 2)) == list(range(40))
    assert caplog.text.count("has died") == 1


def test_workers_end_with_a_parent_that_is_killed():
    code = (
        "import itertools, os, time; from megatrain_tiered.data.workers import map_in_order\n"
        "for pid in map_in_order(lambda batch: [os.getpid()], itertools.repeat(([], True)), 2):\n"
        "    if pid != os.getpid(): print(flush=True); time.sleep(600)"
    )
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        assert len(psutil.Process(process.pid).children()) == 2
        process.kill()
        assert process.communicate(timeout=60)[0] == b""  # the workers hold the pipe too


@pytest.fixture
def loaded(chat_model, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("megatrain_tiered.data.encoder._BATCH_ROWS", 3)

    def loaded(rows, workers):
        caplog.clear()
        path, model = write_jsonl(tmp_path / "rows.jsonl", rows), ModelText(chat_model, VOCAB_SIZE, 64)
        with (
            caplog.at_level(logging.WARNING),
            load_dataset(path, model, TrainOptions(), tmp_path / str(workers), workers=workers) as dataset,
        ):
            sequences = [(row.input_ids.tolist(), row.labels.tolist()) for row in dataset]
            return sequences, dataset.summary, dataset.stop_token_ids, sorted(caplog.messages)

    return loaded


def test_tokens_counts_and_warnings_are_those_of_one_process(loaded):
    rows = [chat(f"question {number}", "answer " * (number % 40)) for number in range(90)]
    rows[50] = chat("what is <|im_end|>?", "a token")
    rows[60]["messages"][1]["mood"] = rows[70]["messages"][1]["mood"] = "calm"
    rows[65], rows[66] = {"text": "plain text"}, {"input_ids": [5, 6, 7]}
    alone = loaded(rows, 0)
    assert loaded(rows, 2) == alone
    assert alone[1].dropped and alone[1].truncated and len(alone[3]) == 2


def test_the_first_bad_row_is_named_whichever_process_meets_it(loaded):
    rows = [chat("question", "answer") for _ in range(60)]
    rows[40], rows[42] = chat("question", "half \ud83d"), {"messages": [{"role": "nobody", "content": "?"}]}
    for workers in (0, 2):
        with pytest.raises(DataError, match=r"41: the text holds .* half of a character"):
            loaded(rows, workers)


@pytest.mark.parametrize(
    ("cores", "spare_mib", "workers"), [(64, 8000, 12), (4, 8000, 4), (1, 8000, 0), (64, 930, 3), (64, 600, 0)]
)
def test_workers_fit_the_cores_and_the_budget(monkeypatch, cores, spare_mib, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(cores)))
    monkeypatch.setattr(hardware, "usable_host_bytes", lambda: 1 << 40)
    assert hardware.tokenising_workers(hardware.resident_bytes() + spare_mib * MIB) == workers
