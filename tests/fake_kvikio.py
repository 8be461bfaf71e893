"""What `gds` uses of kvikio 26.10, with CPU tensors standing for device memory.

Like the real one it truncates in mode "w", raises RuntimeError with the same words, and raises at the end of a file
in compatibility mode. It is stricter in refusing what the real one would quietly send through the host: a buffer that
is unaligned, or no tensor. A folder named NO_GPUDIRECT is on a file system that has only compatibility mode.
"""

import enum
import os
import sys
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import torch

NO_GPUDIRECT = "no-gpudirect"
_FLAGS = {"r": os.O_RDONLY, "r+": os.O_RDWR, "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC}


class CompatMode(enum.IntEnum):
    OFF, ON, AUTO = range(3)


def install():
    """Returns the module. Its `settings` are the defaults in force, and `moved` has an entry for each transfer."""
    kvikio, defaults = ModuleType("kvikio"), ModuleType("kvikio.defaults")
    settings = {
        "compat_mode": CompatMode[os.environ.get("KVIKIO_COMPAT_MODE", "AUTO")],
        "num_threads": 1,
        "task_size": 4 << 20,
        "gds_threshold": 16 << 10,
        "bounce_buffer_size": 16 << 20,
        "auto_direct_io_read": False,
        "auto_direct_io_write": True,
    }

    def set_defaults(config):
        for key, value in config.items():
            settings[key] = type(settings[key])(value)

    class CuFile:
        def __init__(self, file, flags="r"):
            self.path = Path(file)
            try:
                self.descriptor = os.open(file, _FLAGS[flags], 0o644)
            except OSError as error:
                raise RuntimeError(
                    "Unable to open file. Linux system/library function call error at: /src/file_utils.cpp:160: "
                    + error.strerror
                ) from None

        def __enter__(self):
            strict = settings["compat_mode"] == CompatMode.OFF and os.getenv("CUFILE_ALLOW_COMPAT_MODE") == "false"
            if strict and NO_GPUDIRECT in self.path.parts:
                raise RuntimeError("cuFile error at: /src/compat_mode_manager.cpp:73: GPUDirect Storage not supported")
            return self

        def __exit__(self, *exception):
            os.close(self.descriptor)

        def read(self, buf):
            count = self._move("pread", buf, lambda data: os.preadv(self.descriptor, [data], 0))
            if count < len(buf) and settings["compat_mode"] == CompatMode.ON:
                raise RuntimeError("KvikIO failure at: /src/posix_io.hpp:180: POSIX error on pread: EOF")
            return count

        def write(self, buf):
            return self._move("pwrite", buf, lambda data: os.pwrite(self.descriptor, data, 0))

        def _move(self, call, buf, function):
            assert isinstance(buf, torch.Tensor) and buf.is_contiguous() and buf.data_ptr() % 4096 == 0
            assert buf.nbytes % 4096 == 0 or buf.nbytes == self.path.stat().st_size
            kvikio.moved.append((call, self.path, buf.nbytes))
            try:
                return function(buf.numpy().data)
            except OSError as error:
                raise RuntimeError(
                    f"KvikIO failure at: /src/posix_io.hpp:84: POSIX error on {call}: {error.strerror}"
                ) from None

    defaults.set = set_defaults
    vars(kvikio).update(CuFile=CuFile, CompatMode=CompatMode, defaults=defaults, settings=settings, moved=[])
    for module in (kvikio, defaults):
        module.__spec__ = ModuleSpec(module.__name__, None)
        sys.modules[module.__name__] = module
    return kvikio


@contextmanager
def fake_kvikio(*, driver=False, proven=False):
    """Lets `gds` run on the CPU, in compatibility mode. Yields the module.

    With `driver`, nvidia-fs seems loaded. With `proven`, the trial also passes, without the cost of its process.
    """
    from megatrain_tiered.store import gpudirect

    before = {name: sys.modules.get(name) for name in ("kvikio", "kvikio.defaults")}
    with ExitStack() as stack:
        stack.enter_context(patch.dict(os.environ, CUFILE_ENV_PATH_JSON=os.devnull))
        stack.enter_context(patch.object(gpudirect, "DEVICE_TYPES", ("cpu",)))
        stack.enter_context(patch.object(gpudirect, "NVIDIA_FS", Path("/proc" if driver or proven else "/proc/none")))
        if proven:
            stack.enter_context(patch.object(gpudirect, "_obstacle_to_round_trip", return_value=None))
        try:
            yield install()
        finally:
            for name, module in before.items():
                del sys.modules[name]
                sys.modules.update({name: module} if module else {})
