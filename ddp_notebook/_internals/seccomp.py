"""Has Linux hold back chosen system calls of a process and all below it, until a listener has answered for each.

It guards against accidents and is no sandbox: a thread could change a path after the listener has read it.
"""

import contextlib
import ctypes
import errno
import functools
import os
import struct
import sys
from pathlib import Path
from typing import NamedTuple


class SystemCall(NamedTuple):
    kind: str  # calls that do the same share one
    arguments: str  # their names, in order. `folder` is the descriptor at which `path` starts, or stands for it.
    x86_64: int
    aarch64: int | None = None


HEARD = {
    "open": SystemCall("open", "path flags", 2),
    "creat": SystemCall("open", "path", 85),
    "openat": SystemCall("open", "folder path flags", 257, 56),
    "openat2": SystemCall("open", "folder path how", 437, 437),
    "truncate": SystemCall("resize", "path", 76, 45),
    "ftruncate": SystemCall("resize", "folder", 77, 46),
    "fallocate": SystemCall("resize", "folder", 285, 47),
    "unlink": SystemCall("remove", "path", 87),
    "rmdir": SystemCall("remove", "path", 84),
    "unlinkat": SystemCall("remove", "folder path", 263, 35),
    "rename": SystemCall("rename", "path new_path", 82),
    "renameat": SystemCall("rename", "folder path new_folder new_path", 264, 38),
    "renameat2": SystemCall("rename", "folder path new_folder new_path flags", 316, 276),
    "link": SystemCall("link", "path new_path", 86),
    "linkat": SystemCall("link", "folder path new_folder new_path flags", 265, 37),
    "symlink": SystemCall("symlink", "target path", 88),
    "symlinkat": SystemCall("symlink", "target folder path", 266, 36),
    "mkdir": SystemCall("make", "path", 83),
    "mkdirat": SystemCall("make", "folder path", 258, 34),
    "mknod": SystemCall("make", "path", 133),
    "mknodat": SystemCall("make", "folder path", 259, 33),
    "chmod": SystemCall("permit", "path", 90),
    "fchmod": SystemCall("permit", "folder", 91, 52),
    "fchmodat": SystemCall("permit", "folder path", 268, 53),
    "fchmodat2": SystemCall("permit", "folder path mode flags", 452, 452),
    "chown": SystemCall("permit", "path", 92),
    "fchown": SystemCall("permit", "folder", 93, 55),
    "lchown": SystemCall("permit", "link", 94),
    "fchownat": SystemCall("permit", "folder path user group flags", 260, 54),
    "utime": SystemCall("date", "path", 132),
    "utimes": SystemCall("date", "path", 235),
    "futimesat": SystemCall("date", "folder path", 261),
    "utimensat": SystemCall("date", "folder path times flags", 280, 88),
    "connect": SystemCall("connect", "socket address length", 42, 203),
    "execve": SystemCall("start", "path", 59, 221),
    "execveat": SystemCall("start", "folder path", 322, 281),
}
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # an open with any of these can change a file

_MACHINES = {"x86_64": (0xC000003E, 317), "aarch64": (0xC00000B7, 277)}  # the audit number, and that of seccomp()
_IO_URING_SETUP = 425  # a ring opens files with no system call, so programs are told that there is none
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _ASK, _FAIL = 0x7FFF0000, 0x7FC00000, 0x00050000
_NO_NEW_PRIVILEGES, _SET_FILTER = 38, 1
_KEEP_SPECULATING, _NEW_LISTENER, _WAIT_KILLABLY = 4, 8, 32
_RECEIVE, _REPLY, _ADD_DESCRIPTOR, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40182103, 0x40082104
_CONTINUE = _WAKE_ON_THIS_CORE = 1
_PATH_MAX = 4096


class HeldCall(NamedTuple):
    listener: int
    ticket: int
    thread: int
    kind: str
    arguments: dict[str, int]

    def read(self, argument: str, size: int) -> bytes:
        """The memory that an argument points at, or as much of it as is mapped."""
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, self.arguments[argument])
        finally:
            os.close(memory)

    def text(self, argument: str) -> str:
        """Empty for a null pointer, and for an argument that this call lacks."""
        return os.fsdecode(self.read(argument, _PATH_MAX).partition(b"\0")[0]) if self.arguments.get(argument) else ""

    def go_on(self) -> bool:
        """False if a signal has taken the caller away, so that the call is never made."""
        return self._reply(0, 0, _CONTINUE)

    def end(self, error: int = 0) -> None:
        """The call is not made. It fails with that error, or seems to succeed."""
        self._reply(0, -error, 0)

    def end_with(self, descriptor: int, flags: int) -> None:
        """An open with these flags gives our descriptor's file instead."""
        import fcntl

        order = bytearray(struct.pack("QIIII", self.ticket, 0, descriptor, 0, flags & os.O_CLOEXEC))
        self._reply(fcntl.ioctl(self.listener, _ADD_DESCRIPTOR, order), 0, 0)

    def _reply(self, value: int, error: int, flags: int) -> bool:
        import fcntl

        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(self.listener, _REPLY, bytearray(struct.pack("QqiI", self.ticket, value, error, flags)))
            return True
        return False


def can_swap_files() -> bool:
    return _release() >= (5, 9)


def install() -> int | None:
    """Returns the listener, or None where the system refuses. It holds for this thread and all that it starts."""
    if not prepare():
        return None
    libc, word, code = _libc(), ctypes.c_long, _code()
    program = struct.pack("HP", len(code) // 8, ctypes.addressof(code))
    flags = _NEW_LISTENER | _KEEP_SPECULATING | (_WAIT_KILLABLY if _release() >= (5, 19) else 0)
    call = (word(_MACHINES[os.uname().machine][1]), word(_SET_FILTER), word(flags), program)
    if (listener := libc.syscall(*call)) < 0 and ctypes.get_errno() == errno.EACCES:  # only root may do without
        libc.prctl(_NO_NEW_PRIVILEGES, word(1), word(0), word(0), word(0))
        listener = libc.syscall(*call)
    if listener < 0:
        return None
    libc.ioctl(listener, ctypes.c_ulong(_SET_FLAGS), word(_WAKE_ON_THIS_CORE))  # from Linux 6.6
    return int(listener)


@functools.cache
def prepare() -> bool:
    """Whether a filter is worth trying. Call it before a fork, and the children need not repeat the work."""
    if sys.platform != "linux" or os.uname().machine not in _MACHINES or _release() < (5, 5):
        return False
    with contextlib.suppress(OSError):  # Yama can keep a parent from reading its children's memory
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > (1 if os.geteuid() else 2):
            return False
    return bool(_libc() and _code())


def receive(listener: int) -> HeldCall | None:
    """Call it when the listener is readable. None if the caller has gone meanwhile."""
    import fcntl

    try:
        fcntl.ioctl(listener, _RECEIVE, notice := bytearray(80))
    except (FileNotFoundError, InterruptedError):
        return None
    ticket, thread, _, number, _, _, *values = struct.unpack("QIIiIQ6Q", notice)
    kind, names = _by_number()[number]
    return HeldCall(listener, ticket, thread, kind, dict(zip(names, values, strict=False)))


@functools.cache
def _by_number() -> dict[int, tuple[str, list[str]]]:
    numbered = {getattr(call, os.uname().machine): call for call in HEARD.values()}
    return {number: (call.kind, call.arguments.split()) for number, call in numbered.items() if number is not None}


@functools.cache
def _code() -> ctypes.Array[ctypes.c_char]:
    """An open's flags are tested here, so that a read never waits."""
    allow, ask = (_RETURN, 0, 0, _ALLOW), (_RETURN, 0, 0, _ASK)
    steps = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _MACHINES[os.uname().machine][0]), allow, (_LOAD, 0, 0, 0)]
    steps += [(_IF_EQUAL, 0, 1, _IO_URING_SETUP), (_RETURN, 0, 0, _FAIL | errno.ENOSYS)]
    for number, (kind, names) in _by_number().items():
        answer = [ask]
        if kind == "open" and "flags" in names:
            answer = [(_LOAD, 0, 0, 16 + 8 * names.index("flags")), (_IF_ANY_BIT, 0, 1, WRITING), ask, allow]
        steps += [(_IF_EQUAL, 0, len(answer), number), *answer]
    code = b"".join(struct.pack("HBBI", *step) for step in (*steps, allow))
    return ctypes.create_string_buffer(code, len(code))


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


@functools.cache
def _release() -> tuple[int, ...]:
    return tuple(int(part) for part in os.uname().release.partition("-")[0].split(".")[:2] if part.isdecimal())
