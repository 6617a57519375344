"""Runs a reproduction in a new kernel and a scratch folder, and says whether the same failure appeared."""

import contextlib
import os
import queue
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from ddp_notebook import _diagnose
from ddp_notebook._errors import WrongCall
from ddp_notebook._reproduce import documents
from ddp_notebook._reproduce.history import COLOUR
from ddp_notebook._reproduce.program import Program
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

_VARYING = re.compile(r"0x[0-9a-f]+|\d+|<[A-Z]+_?\d*>")
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


@dataclass(frozen=True)
class Run:
    error: str  # of the cell that ended the run; empty where all cells passed
    reached_end: bool
    output: str


@dataclass(frozen=True)
class Verdict:
    same: bool
    text: str


def verify(program: Program, failed: Report | Trial, seconds: float, say: Callable[[str], None]) -> Verdict:
    try:
        run = _run(documents.runnable_cells(program), time.monotonic() + seconds, say)
    except TimeoutError:
        return Verdict(False, f"Not verified: the notebook was still running after {seconds:.0f} s.")
    error = " ".join(run.error.split())[:300]
    if not run.reached_end:
        return Verdict(False, f"Not verified: a cell before the last one failed with {error}")
    if not run.error:
        return Verdict(False, "Not verified: in a new kernel, the notebook ran to its end without a failure.")
    if _is_same(run, failed, program):
        return Verdict(True, "Verified: in a new kernel, the notebook failed in the same way.")
    return Verdict(False, f"Not verified: in a new kernel, the notebook failed in another way: {error}")


def _is_same(run: Run, failed: Report | Trial, program: Program) -> bool:
    seen = f"{run.output}\n{run.error}"
    if not failed.findings:
        return False
    finding = failed.findings[0]
    if isinstance(failed, Report) or not failed.ranks:
        # The real transport stops at the first culprit that it meets, which may be any of them.
        errors = [error for each in failed.findings for error in each.errors]
        if isinstance(failed, Report):
            errors += [node.error for tree in failed.trees for node in tree.nodes if node.error]
        return any(_gist(error) in _plain(seen) for error in errors)
    if failed.strategy == "dp":
        signs = (*(at.source for at in finding.locations), *finding.errors)
        return "This failure needs" not in run.error and any(sign in seen for sign in signs)
    at_the_line = not finding.locations or bool({at.source for at in finding.locations} & _lines(seen, program))
    if finding.kind == "exception":
        hidden = failed.outcome == "deadlocked" and "Timeout (" in seen  # behind a collective, as it was
        return hidden or (at_the_line and bool(finding.raised) and finding.raised.rpartition(".")[2] in seen)
    if finding.raised and at_the_line and finding.raised.rpartition(".")[2] in seen and failed.outcome != "finished":
        return True  # a silent fault that had led to an exception
    replay = _diagnose.replay_of(finding.kind)
    sign = replay.sign or f"AssertionError: {re.escape(finding.kind)}"
    return (at_the_line or not replay.shows_its_line) and re.search(sign, seen) is not None


def _plain(text: str) -> str:
    return " ".join(_VARYING.sub("", text).split())


def _gist(error: str) -> str:
    """An error's message, without its class or a module, which another process may name differently."""
    return _plain(error.partition(": ")[2] or error).partition("<module ")[0].rstrip(".…")[:80]


def _lines(seen: str, program: Program) -> set[str]:
    """The text of the lines that tracebacks and stack dumps point at in the reproduction's own files."""
    files = {Path(path).name: text.splitlines() for path, text in program.files.items()}
    places = [(files.get(Path(file).name, []), int(line)) for file, line in _FRAME.findall(seen)]
    return {text.strip() for lines, line in places for text in lines[line - 1 : line]}


def _run(cells: Sequence[str], deadline: float, say: Callable[[str], None]) -> Run:
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile() as native:
        output: list[str] = []
        error, number = "", 0
        with _kernel(Path(scratch), native) as (manager, client):
            for number, cell in enumerate(cells, 1):
                error = _execute(manager, client, cell, output, deadline, f"cell {number} of {len(cells)}", say)
                if error:
                    break
        native.seek(0)
        text = "".join(output) + native.read().decode(errors="replace")
        return Run(error, number == len(cells), COLOUR.sub("", text))


def _execute(
    manager: Any, client: Any, cell: str, output: list[str], deadline: float, doing: str, say: Callable[[str], None]
) -> str:
    request, error = client.execute(cell, allow_stdin=False), ""
    while time.monotonic() < deadline:
        say(doing)
        try:
            message = client.get_iopub_msg(timeout=0.2)
        except queue.Empty:
            if not manager.is_alive():
                return "the death of the kernel"
            continue
        kind, content = message["msg_type"], message["content"]
        if kind == "stream":
            output.append(content["text"])
        elif kind == "error":
            output += content["traceback"]
            error = f"{content['ename']}: {content['evalue']}"
        elif content.get("execution_state") == "idle" and message["parent_header"].get("msg_id") == request:
            return error
    raise TimeoutError


@contextlib.contextmanager
def _kernel(scratch: Path, native: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    try:
        import ipykernel  # noqa: F401
        from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
        from jupyter_client.manager import KernelManager
    except ImportError as error:
        raise WrongCall("Verifying needs a Jupyter kernel. Run: pip install ipykernel") from error

    class ThisInterpreter(KernelSpecManager):
        def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
            return KernelSpec(argv=[sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"])

    (scratch / "work").mkdir()
    manager = KernelManager(kernel_spec_manager=ThisInterpreter(), connection_file=str(scratch / "kernel.json"))
    # With a folder of its own, the kernel runs none of the user's startup files and adds nothing to their history.
    variables = os.environ | {"IPYTHONDIR": str(scratch / "ipython")}
    manager.start_kernel(cwd=str(scratch / "work"), env=variables, stdout=native, stderr=native)
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(timeout=120)
        yield manager, client
    finally:
        client.stop_channels()
        _end_descendants(getattr(manager.provisioner, "pid", None))
        manager.shutdown_kernel(now=True)


def _end_descendants(pid: int | None) -> None:
    """Torchrun puts each rank in a session of its own, which the end of the kernel would not reach."""
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True) if pid else ():
            with contextlib.suppress(psutil.Error):
                child.kill()
