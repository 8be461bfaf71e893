"""The command under the real launcher."""

import os
import signal
import socket
from contextlib import contextmanager, suppress

import psutil
import pytest
from torch.distributed import TCPStore, run
from torch.distributed.elastic.rendezvous import static_tcp_rendezvous

import megatrain_tiered as mt
from tests.distributed.support import CPU, loopback_store, processes, train_on
from tests.support import flat, make_store, masters, metrics_of, random_rows, tiny_config, tiny_model, write_jsonl

ROWS = random_rows(16)
pytestmark = pytest.mark.slow
OPTIONS = CPU | {"batch_size": 4, "max_steps": 10**6}


@pytest.fixture
def store(tmp_path):
    write_jsonl(tmp_path / "rows.jsonl", ROWS)
    return make_store(tmp_path, tiny_model(tiny_config(num_hidden_layers=2)), chunk_size="64KiB")


def launcher(arguments):
    def store(host, port, size, is_master, timeout, **options):
        return loopback_store(port) if is_master else TCPStore(host, port, size, False, timeout)

    static_tcp_rendezvous.TCPStore = store
    run.main([each.replace("NODE", os.environ["NODE"]) for each in arguments])


@contextmanager
def torchrun(store, *, nodes=1, restarts=0, **options):
    """Two ranks, from one launcher or two."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [
        f"--nnodes={nodes}",
        f"--nproc-per-node={2 // nodes}",
        "--node-rank=NODE",
        f"--max-restarts={restarts}",
    ]
    arguments += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={port}"]
    arguments += ["-m", "megatrain_tiered", "train", str(store), f"--data={store.parent / 'rows.jsonl'}"]
    arguments += [f"--{name.replace('_', '-')}={value}" for name, value in (OPTIONS | options).items()]
    with processes([{"NODE": str(node)} for node in range(nodes)], launcher, arguments) as launchers:
        try:
            yield launchers
        finally:
            for each in launchers:
                for worker in workers(each):
                    worker.kill()


def workers(process):
    with suppress(psutil.NoSuchProcess):
        return sorted(psutil.Process(process.pid).children(), key=lambda worker: worker.environ().get("RANK"))
    return []


def assert_as_if_undisturbed(store):
    step = mt.Store.open(store).steps()[-1]
    assert [line["step"] for line in metrics_of(store)] == list(range(1, step + 1)) and step > 1
    train_on(2, store, ROWS, output_dir=store.parent / "calm", init_step=0, stop_after=step, **OPTIONS)
    assert flat(masters(store)).equal(flat(masters(store.parent / "calm")))


def test_two_launchers_train_as_two_nodes_with_one_display(store, tmp_path):
    with torchrun(store, nodes=2, stop_after=3, save_steps=2, work_dir=tmp_path / "drive-NODE") as launchers:
        first, second = (each.ending() for each in launchers)
    assert (first.status, second.status) == (0, 0), (first.log, second.log)
    for text in ("on 2 ranks of cpu", "Step 3/", "Saved step 3", "has reached step 3"):
        assert (first.log.count(text), second.log.count(text)) == (1, 0)
    assert [list(folder.iterdir()) for folder in tmp_path.glob("drive-*")] == [[], []]
    assert_as_if_undisturbed(store)


@pytest.mark.parametrize("everyone", [False, True], ids=["Ctrl-C", "SIGTERM to every process"])
def test_a_signal_through_the_launcher_saves_the_run(store, everyone):
    with torchrun(store) as (process,):
        process.wait_for("Step 2/")
        for worker in workers(process) if everyone else ():
            worker.terminate()
        os.kill(process.pid, signal.SIGTERM if everyone else signal.SIGINT)
        assert "Saved step" in process.ending().log
    assert_as_if_undisturbed(store)


def test_out_of_time_every_rank_exits_with_75(store):
    with torchrun(store, max_time="1s") as (process,):
        log = process.ending().log
    assert log.count("--max-time is up") == 1
    assert log.count("exitcode  : 75") == 2, log


def test_a_refusal_is_printed_once_by_each_launcher(store):
    with torchrun(store, host_memory="1MiB") as (process,):
        ending = process.ending()
    assert (ending.status, ending.log.count("Error: Rank "), ending.log.count("--host-memory 1MiB")) == (1, 1, 1)


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_launcher_restarts_a_run_whose_rank_was_killed(store, nodes):
    with torchrun(store, nodes=nodes, restarts=1, save_steps=2, stop_after=20) as launchers:
        launchers[0].wait_for("Saved step 2")
        workers(launchers[-1])[-1].kill()
        endings = [each.ending() for each in launchers]
    assert [each.status for each in endings] == [0] * nodes, endings[0].log
    assert "Rank 1 on" in endings[0].log and "Resuming at step" in endings[0].log
    assert_as_if_undisturbed(store)
