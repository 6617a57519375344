"""Reads another process's stacks with py-spy, which here only reads its memory and never pauses it."""

import os
import shutil
import subprocess
import sys
import sysconfig

import msgspec
import psutil

from ddp_notebook._errors import WrongCall

_TRIES, _PATIENCE = 4, 30


class SpiedVariable(msgspec.Struct):
    name: str
    repr: str | None = None


class SpiedFrame(msgspec.Struct):
    name: str
    filename: str
    line: int
    locals: list[SpiedVariable] | None = None


class SpiedThread(msgspec.Struct):
    frames: list[SpiedFrame]  # innermost first
    thread_name: str | None = None
    os_thread_id: int | None = None
    active: bool = False
    owns_gil: bool = False


def threads(pid: int, *flags: str) -> list[SpiedThread]:
    """The main one first. None if the process has gone, or cannot be read."""
    command = [_program(), "dump", "--json", "--nonblocking", "--full-filenames", "--pid", str(pid), *flags]
    for _ in range(_TRIES):  # a stack that changes while it is read comes out torn
        try:
            done = subprocess.run(command, capture_output=True, timeout=_PATIENCE, stdin=subprocess.DEVNULL)
        except subprocess.TimeoutExpired:
            break
        if done.returncode == 0:
            found = msgspec.json.decode(done.stdout, type=list[SpiedThread])
            found.reverse()  # Python lists its newest thread first
            return sorted(found, key=lambda thread: thread.thread_name != "MainThread")
        if b"permission denied" in done.stderr.lower() or b"requires root" in done.stderr.lower():
            raise WrongCall(refusal(pid))
        if not psutil.pid_exists(pid):
            break
    return []


def spawn_index(pid: int) -> int | None:
    frames = (frame for thread in threads(pid, "--locals") for frame in thread.frames)
    own = (frame for frame in frames if frame.name == "_wrap" and frame.filename.endswith("multiprocessing/spawn.py"))
    values = (variable.repr or "" for frame in own for variable in frame.locals or () if variable.name == "i")
    return next((int(value) for value in values if value.isdecimal()), None)


def refusal(pid: int) -> str:
    return (
        f"The system does not let you read process {pid}. In a terminal, run: "
        f'sudo env "PATH=$PATH" ddp-notebook attach {pid}\n'
        "To allow it for your own processes until the next boot: sudo sysctl kernel.yama.ptrace_scope=0\n"
        "A container must be started with --cap-add SYS_PTRACE."
    )


def _program() -> str:
    """A kernel's PATH often lacks its own environment."""
    folders = (sysconfig.get_path("scripts"), os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath))
    if program := shutil.which("py-spy", path=os.pathsep.join(folders)):
        return program
    raise WrongCall('attach reads stacks with py-spy, which is not installed. Run: pip install "ddp-notebook[attach]"')
