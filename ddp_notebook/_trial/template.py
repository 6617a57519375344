"""Keeps one warm template process for this kernel, and replaces it when what it imported is out of date."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import sysconfig
import threading

from ddp_notebook import _sources
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.stderr import Stderr

# Slow to import, and safe to import once for all ranks.
_FRAMEWORKS = frozenset(
    {"accelerate", "lightning", "lightning_fabric", "pytorch_lightning", "torchmetrics", "torchvision", "transformers"}
)
# Libraries read variables with these prefixes when they are imported.
_READ_ON_IMPORT = (
    *("CUDA", "GOMP_", "HF_", "KMP_", "LD_", "MKL_", "OMP_", "OPENBLAS_"),
    *("PYTHON", "PYTORCH", "TORCH", "TQDM_", "TRANSFORMERS_", "TMPDIR"),
)
# torch sets this one itself, and only reads it when it compiles.
_READ_LATER = ("TORCHINDUCTOR_CACHE_DIR",)
_START = (
    "import json, sys; sys.path[:] = json.loads(sys.argv[3]); from ddp_notebook._rank import template; template.start()"
)


class _Template:
    def __init__(self) -> None:
        self.fingerprint, self.owner = _fingerprint(), os.getpid()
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

    def is_current(self) -> bool:
        return self.owner == os.getpid() and self._process.returncode is None and self.fingerprint == _fingerprint()

    def request(self, links: list[int]) -> None:
        modules = [name for name in _frameworks_modules() if name not in self._asked_for]
        self._asked_for.update(modules)
        socket.send_fds(self._control, [b"."], links)
        self._control.sendall(json.dumps(modules).encode() + b"\n")

    def retire(self) -> None:
        """It ends once its trials have."""
        with contextlib.suppress(OSError):
            if self.owner == os.getpid():
                self._control.shutdown(socket.SHUT_RDWR)
        self._control.close()


_lock = threading.Lock()
_current: _Template | None = None


def warm_up() -> None:
    """Returns at once, while the template imports torch in the background."""
    with _lock, contextlib.suppress(OSError):
        _request([])


def connect() -> Link:
    """A link to a new supervisor, which starts reading when the template is warm."""
    ours, theirs = socket.socketpair()
    with _lock, theirs:
        return Link(ours, _request([theirs.fileno()]).stderr.tail)


def search_path() -> list[str]:
    return [entry for entry in sys.path if isinstance(entry, str)]


def _request(links: list[int]) -> _Template:
    global _current
    if _current is not None and _current.is_current():
        with contextlib.suppress(BrokenPipeError):  # it has only just died
            _current.request(links)
            return _current
    if _current is not None:
        _current.retire()
    _current = _Template()
    _current.request(links)
    return _current


def _fingerprint() -> object:
    variables = {k: v for k, v in os.environ.items() if k.startswith(_READ_ON_IMPORT) and k not in _READ_LATER}
    folders = {sysconfig.get_path("purelib"), *(entry for entry in search_path() if entry.endswith("-packages"))}
    # Installing or removing a package adds or removes an entry in one of these folders.
    return variables, {folder: os.stat(folder).st_mtime_ns for folder in folders if os.path.isdir(folder)}


def _frameworks_modules() -> list[str]:
    """Not those of a framework that is installed from a checkout: the user may be editing it."""
    loaded = [name for name in list(sys.modules) if name.partition(".")[0] in _FRAMEWORKS]
    files = {name: vars(sys.modules[name]).get("__file__") for name in loaded if sys.modules[name] is not None}
    # Asking a lazy module for an attribute imports more, so only the module's own dict is read.
    return [name for name, file in files.items() if isinstance(file, str) and not _sources.is_users(file)]
