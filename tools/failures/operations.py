"""A callback before each operation that changes a file or a folder, in any thread."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

Callback = Callable[[str, Path], None]

_EVENTS = {"os.mkdir": 0, "os.rename": 1, "os.link": 1, "os.remove": 0, "os.rmdir": 0, "os.truncate": 0, "open": 0}
_active: list[Callable[[str, Any], None]] = []


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _active or event not in _EVENTS or (event == "open" and not args[2] & (os.O_WRONLY | os.O_RDWR)):
        return
    target = args[_EVENTS[event]]
    if event in ("os.remove", "os.rmdir") and args[1] != -1:  # relative to an open folder
        target = _path(args[1]) / target
    _active[-1](event.removeprefix("os."), target)


sys.addaudithook(_audit)


def _path(target: Any) -> Path:
    return Path(f"/proc/self/fd/{target}").readlink() if isinstance(target, int) else Path(os.fsdecode(target))


@contextmanager
def intercepted(root: Path, callback: Callback) -> Iterator[None]:
    """For what lies under `root`. Callbacks run one at a time, and an OSError from one makes the operation fail."""
    lock, inside = threading.Lock(), threading.local()

    def notify(operation: str, target: Any) -> None:
        if not getattr(inside, "callback", False) and (path := _path(target)).is_relative_to(root):
            if operation == "mkdir" and path.exists():  # it changes nothing
                return
            with lock:
                inside.callback = True
                try:
                    callback(operation, path)
                finally:
                    inside.callback = False

    def announced(name: str) -> Callable[..., Any]:
        function = getattr(os, name)

        def call(descriptor: int, *args: Any) -> Any:
            notify(name, descriptor)
            return function(descriptor, *args)

        return call

    _active.append(notify)
    try:
        with patch.object(os, "pwrite", announced("pwrite")), patch.object(os, "fsync", announced("fsync")):
            yield
    finally:
        _active.pop()
