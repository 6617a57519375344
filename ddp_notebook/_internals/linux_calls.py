"""What Linux can do to confine a child, and that Python has no functions for."""

import contextlib
import ctypes
import mmap
import os
import platform
import struct
import sys
from collections.abc import Callable

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_NO_NEW_PRIVILEGES, _SET_FILTER, _NEW_LISTENER = 38, 1, 8
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _ASK = 0x7FFF0000, 0x7FC00000
_RECEIVE, _REPLY, _CONTINUE = 0xC0502100, 0xC0182101, 1
_WORKING_FOLDER = -100
_NEW_RULES, _ADD_RULE, _RESTRICT, _BENEATH = 444, 445, 446, 1  # Landlock's
_WRITING = 0x2 | 0x10 | 0x20 | 0x80 | 0x100  # to write a file, and to remove or make a file or a folder

# For each machine: its audit number, that of seccomp(), and those of unlink and rename in all their forms. Each of
# these has the positions of its paths; a folder's descriptor comes before a path that is not the first argument.
_Calls = dict[int, tuple[tuple[int | None, int], ...]]
_ONE_AT, _TWO_AT = ((0, 1),), ((0, 1), (2, 3))
_MACHINES: dict[str, tuple[int, int, _Calls]] = {
    "x86_64": (
        0xC000003E,
        317,
        {87: ((None, 0),), 82: ((None, 0), (None, 1)), 263: _ONE_AT, 264: _TWO_AT, 316: _TWO_AT},
    ),
    "aarch64": (0xC00000B7, 277, {35: _ONE_AT, 38: _TWO_AT, 276: _TWO_AT}),
}


def map_privately(address: int, size: int, descriptor: int = -1, offset: int = 0) -> None:
    """Puts a copy-on-write view of the file in place of a shared mapping. Without a file, its bytes are copied."""
    call = ctypes.CDLL(None).mmap
    call.restype = ctypes.c_void_p
    call.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    held = ctypes.string_at(address, size) if descriptor < 0 else b""
    flags = mmap.MAP_PRIVATE | _MAP_FIXED | _MAP_NORESERVE | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0)
    if call(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset) == address:
        ctypes.memmove(address, held, len(held))


def write_only_in(folders: list[str]) -> None:
    """From now on even native code is refused a write elsewhere. Before Linux 5.13, this does nothing."""
    if sys.platform != "linux":
        return
    libc, word = ctypes.CDLL(None), ctypes.c_long
    if (rules := libc.syscall(word(_NEW_RULES), struct.pack("Q", _WRITING), word(8), word(0))) < 0:
        return
    for folder in [*folders, "/dev"]:
        rule = struct.pack("=Qi", _WRITING, os.open(folder, os.O_PATH))
        libc.syscall(word(_ADD_RULE), word(rules), word(_BENEATH), rule, word(0))
    libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
    libc.syscall(word(_RESTRICT), word(rules), word(0))


def ask_before_removing() -> int | None:
    """From now on, each unlink or rename in this process waits for `answer` on the descriptor that is returned.

    None where the system cannot do that: it takes Linux 5.5.
    """
    release = tuple(int(part) for part in platform.release().partition("-")[0].split(".")[:2] if part.isdecimal())
    if sys.platform != "linux" or platform.machine() not in _MACHINES or release < (5, 5):
        return None
    machine, seccomp, calls = _MACHINES[platform.machine()]
    steps = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 0, len(calls) + 1, machine), (_LOAD, 0, 0, 0)]
    steps += [(_JUMP_IF_EQUAL, len(calls) - position, 0, number) for position, number in enumerate(calls)]
    steps += [(_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc, word = ctypes.CDLL(None), ctypes.c_long
    libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    listener: int = libc.syscall(word(seccomp), word(_SET_FILTER), word(_NEW_LISTENER), program)
    return listener if listener >= 0 else None


def answer(listener: int, is_spared: Callable[[str], bool]) -> None:
    """Lets one waiting call go ahead, unless it names a spared file. It then does nothing, and reports success."""
    import fcntl

    with contextlib.suppress(FileNotFoundError):  # the caller has been killed
        ticket, pid, _, number, _, _, *arguments = struct.unpack("QIIiIQ6Q", fcntl.ioctl(listener, _RECEIVE, bytes(80)))
        spared = False
        for folder, name in _MACHINES[platform.machine()][2][number]:
            base = _WORKING_FOLDER if folder is None else ctypes.c_int(arguments[folder]).value
            with contextlib.suppress(OSError, OverflowError), open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
                path = os.fsdecode(os.pread(memory.fileno(), 4096, arguments[name]).partition(b"\0")[0])
                start = f"/proc/{pid}/cwd" if base == _WORKING_FOLDER else f"/proc/{pid}/fd/{base}"
                spared |= is_spared(os.path.join(start, path))
        fcntl.ioctl(listener, _REPLY, struct.pack("QqiI", ticket, 0, 0, 0 if spared else _CONTINUE))
