"""Maps a function over batches in forked processes, with the results and errors of one process in their order.

Chat templates run in Python, so threads would not help. A fork shares the loaded tokenizer, and starts at once.
"""

import gc
import logging
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

Batch = TypeVar("Batch")
Result = TypeVar("Result")

_BATCHES_BEFORE_FORKING = 2  # so that small data forks nothing, and what is learnt from the first rows is shared
_QUEUED_PER_WORKER = 2
_THREADED = "TOKENIZERS_PARALLELISM"
_function: Callable[[Any], Iterable[Any]]  # in a worker


def map_in_order(
    function: Callable[[Batch], Iterable[Result]], batches: Iterable[tuple[Batch, bool]], workers: int
) -> Iterator[Result]:
    """Chain the results of all batches. Each comes with whether it is worth sending to a worker.

    A batch that fails in a worker runs again here, so its error is raised as it would be without workers.
    """
    queued: deque[tuple[Batch, Future[list[Result]]]] = deque()

    def finish(keep: int) -> Iterator[Result]:
        nonlocal workers
        while len(queued) > keep:
            batch, future = queued.popleft()
            if isinstance(error := future.exception(), BrokenExecutor) and workers:
                logger.warning("A process that tokenised the data has died, so the rest is tokenised in this one.")
                workers = 0
            yield from function(batch) if error else future.result()

    with ExitStack() as stack:
        pool, sendable, remaining = None, 0, iter(batches)
        while True:
            try:
                batch, worth_sending = next(remaining)
            except Exception as error:
                yield from finish(0)  # an error in an earlier row comes first
                if isinstance(error, StopIteration):
                    return
                raise
            sendable += worth_sending
            if workers and worth_sending and sendable > _BATCHES_BEFORE_FORKING:
                pool = pool or stack.enter_context(_forked(function, workers))
                queued.append((batch, _submit(pool, batch)))
                yield from finish(_QUEUED_PER_WORKER * workers)
            else:
                yield from finish(0)
                yield from function(batch)


@contextmanager
def _forked(function: Callable[[Any], Iterable[Any]], workers: int) -> Iterator[ProcessPoolExecutor]:
    threaded = os.environ.get(_THREADED)
    os.environ[_THREADED] = "false"  # the tokenizer's threads do not survive a fork
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _begin, (function,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
        del os.environ[_THREADED]
        if threaded is not None:
            os.environ[_THREADED] = threaded


def _submit(pool: ProcessPoolExecutor, batch: Any) -> Future[list[Any]]:
    try:
        return pool.submit(_run, batch)
    except BrokenExecutor as error:
        failed: Future[list[Any]] = Future()
        failed.set_exception(error)
        return failed


def _begin(function: Callable[[Any], Iterable[Any]]) -> None:
    global _function
    _function = function
    gc.freeze()  # a collection would write to every inherited object, and so copy its page
    logging.disable()
    for number in (signal.SIGINT, signal.SIGUSR1):  # they reach the whole job, and the parent decides
        signal.signal(number, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """Exit once the parent has, since a worker shares its lock on the store."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _run(batch: Any) -> list[Any]:
    return list(_function(batch))
