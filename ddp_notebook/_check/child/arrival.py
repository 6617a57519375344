"""What the new interpreter of `transports/newcomer.py` runs. It is loaded by its path, and imports next to nothing."""

import contextlib
import importlib
import io
import json
import os
import pickle
import runpy
import sys
import tempfile
import types
from typing import Any, NamedTuple

from ddp_notebook._files.overlay import Overlay
from ddp_notebook._internals import linux_calls, multiprocessing_state

ANSWERS = "answers"
START = "import runpy, sys; sys.path.append(sys.argv[1]); runpy.run_path(sys.argv[2], run_name='arrival')"
_ALIVE: list[Any] = []  # freeing a copy would run its __del__


class Request(NamedTuple):
    path: list[str] | None
    script: str | None  # that a spawned process runs again
    modules: list[str]  # that loading the whole object imports
    parcels: list[tuple[bytes, int]]
    folder: str


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        if key[0] == "array":
            return sys.modules["numpy"].zeros(key[1], key[2])
        if key[0] == "tensor":
            torch = sys.modules["torch"]
            zeros = torch.zeros((), dtype=key[2]).expand(key[1])
            return torch.nn.Parameter(zeros, requires_grad=False) if key[3] else zeros
        return None


def load(content: bytes, count: int) -> tuple[int, str]:
    unpickler = _Unpickler(io.BytesIO(content))
    _ALIVE.append(unpickler)
    for position in range(count):
        try:
            _ALIVE.append(unpickler.load())
        except Exception as error:
            _ALIVE.append(error)
            return position, f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return count, ""


def main() -> None:
    try:
        request = Request(*pickle.load(sys.stdin.buffer))
        tempfile.tempdir = os.environ["TMPDIR"] = request.folder
        linux_calls.write_only_in([request.folder])
        Overlay(request.folder).install()
        multiprocessing_state.set_arriving(True)
        sys.path[:] = request.path or sys.path[:-1]
        if request.script:
            sys.argv = [request.script]
            module = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__mp_main__")
            vars(module).update(runpy.run_path(request.script, run_name="__mp_main__"))
        for name in request.modules:
            with contextlib.suppress(ModuleNotFoundError):  # the survey has judged that
                importlib.import_module(name)
        with open(os.path.join(request.folder, ANSWERS), "w") as answers:
            for content, count in request.parcels:
                print(json.dumps(load(content, count)), file=answers, flush=True)
    finally:
        os._exit(0)


if __name__ == "arrival":
    main()
