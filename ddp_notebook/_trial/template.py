"""Keeps warm template processes for this kernel, and replaces them when what they imported is out of date."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from typing import NamedTuple

from ddp_notebook._code import sources
from ddp_notebook._frameworks import FRAMEWORKS, PACKAGES
from ddp_notebook._internals import linux_calls
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.options import has_a_folder
from ddp_notebook._trial.stderr import Stderr

# Slow to import, and safe to import once for all ranks.
_PRELOADED = frozenset({"torchvision", *PACKAGES, *(name for each in FRAMEWORKS for name in each.preloads)})
# Libraries read variables with these prefixes when they are imported.
_READ_ON_IMPORT = (
    *("CUDA", "GOMP_", "HF_", "KMP_", "LD_", "MKL_", "OMP_", "OPENBLAS_"),
    *("PYTHON", "PYTORCH", "TORCH", "TQDM_", "TRANSFORMERS_", "TMPDIR"),
)
# torch sets this one itself, and only reads it when it compiles.
_READ_LATER = ("TORCHINDUCTOR_CACHE_DIR",)
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[3]); "
    "from ddp_notebook._processes import template; template.start()"
)


class _Wanted(NamedTuple):
    fingerprint: object
    modules: list[str]


class _Template:
    def __init__(self, fingerprint: object) -> None:
        self.fingerprint, self.owner = fingerprint, os.getpid()
        self.stderr = Stderr()
        self._asked_for: set[str] = set()
        self._control, theirs = socket.socketpair()
        environment = {
            "OPENBLAS_NUM_THREADS": "1",  # NumPy sizes its pool on import, and every rank would get all cores
            **os.environ,
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that an import that asks for CUDA does not start it
        }
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-u", "-c", _START, str(theirs.fileno()), str(os.getpid()), json.dumps(search_path())],
                stdin=subprocess.DEVNULL,
                stdout=self.stderr.descriptor,
                stderr=self.stderr.descriptor,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,
            )
        threading.Thread(target=self._process.wait, name="ddp_notebook template", daemon=True).start()

    def is_current(self, fingerprint: object) -> bool:
        return self.owner == os.getpid() and self._process.returncode is None and self.fingerprint == fingerprint

    def request(self, wanted: list[str], descriptors: list[int]) -> None:
        modules = [name for name in wanted if name not in self._asked_for]
        self._asked_for.update(modules)
        socket.send_fds(self._control, [b"."], descriptors)
        self._control.sendall(json.dumps(modules).encode() + b"\n")

    def retire(self) -> None:
        """It ends once its trials have."""
        with contextlib.suppress(OSError):
            if self.owner == os.getpid():
                self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()


_lock = threading.Lock()
# Forks of one process hash strings alike, and so would order every set alike. Odd ranks come from a second template.
_current: dict[int, _Template] = {}


def count() -> int:
    return 2 if os.environ.get("PYTHONHASHSEED", "") in ("", "random") else 1


def warm_up() -> None:
    """Returns at once, while the templates import torch in the background."""
    if has_a_folder():  # torch cannot be imported without one
        with _lock, contextlib.suppress(OSError):
            wanted = _Wanted(_fingerprint(), _frameworks_modules())
            for index in range(count()):
                _request(index, wanted, [])


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Frees the templates' memory for other processes that import torch, and warms new ones afterwards."""
    with _lock:
        were_warm = bool(_current)
        while _current:
            _current.popitem()[1].retire()
    try:
        yield
    finally:
        if were_warm:
            warm_up()


def connect(payload: int, listener: int, supervisors: int) -> list[Link]:
    """Links to new supervisors, which start reading when their templates are warm. The first serves the store."""
    links, inotify = [], linux_calls.new_inotify()
    with _lock, contextlib.ExitStack() as exits:
        exits.callback(os.close, inotify)
        wanted = _Wanted(_fingerprint(), _frameworks_modules())
        for index in range(supervisors):
            ours, theirs = socket.socketpair()
            with theirs:
                descriptors = [theirs.fileno(), payload, inotify, *([] if index else [listener])]
                links.append(Link(ours, _request(index, wanted, descriptors).stderr.tail))
    return links


def search_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


def _request(index: int, wanted: _Wanted, descriptors: list[int]) -> _Template:
    for stale in [each for each, template in _current.items() if not template.is_current(wanted.fingerprint)]:
        _current.pop(stale).retire()
    if index in _current:
        with contextlib.suppress(BrokenPipeError):  # it has only just died
            _current[index].request(wanted.modules, descriptors)
            return _current[index]
        _current.pop(index).retire()
    _current[index] = _Template(wanted.fingerprint)
    _current[index].request(wanted.modules, descriptors)
    return _current[index]


def _fingerprint() -> object:
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_ON_IMPORT) and k not in _READ_LATER}
    folders = {sysconfig.get_path("purelib"), *(entry for entry in search_path() if entry.endswith("-packages"))}
    # Installing or removing a package adds or removes an entry in one of these folders.
    return variables, {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)}


def _frameworks_modules() -> list[str]:
    """Not those of a framework that is installed from a checkout: the user may be editing it."""
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] in _PRELOADED]
    files = {name: vars(sys.modules[name]).get("__file__") for name in loaded if sys.modules[name] is not None}
    # Asking a lazy module for an attribute imports more, so only the module's own dict is read.
    return [name for name, file in files.items() if isinstance(file, str) and not sources.is_users(file)]
