"""What Linux can do to confine a child and to watch files, and that Python has no functions for."""

import contextlib
import ctypes
import functools
import mmap
import os
import signal
import struct
import sys
from collections.abc import Iterator

_MAP_FIXED, _MAP_NORESERVE = 0x10, 0x4000
_NO_NEW_PRIVILEGES = 38
_NEW_RULES, _ADD_RULE, _RESTRICT, _BENEATH = 444, 445, 446, 1  # Landlock's
_WRITING = 0x2 | 0x10 | 0x20 | 0x80 | 0x100  # to write a file, and to remove or make a file or a folder
_CLOSED_AFTER_WRITING, _NOT_IF_REMOVED = 0x8, 0x4000000  # inotify's
_EVENT, _EVENTS_AT_ONCE = struct.Struct("iIII"), 4096  # bytes
_LEASED_BY_A_SERVER = (0x6969, 0xFF534D42, 0xFE534D42)  # NFS and SMB, which refuse a lease for reasons of their own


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


def new_inotify() -> int:
    """Where there is none to be had, a descriptor on which `watch_folder` fails."""
    descriptor: int = _libc().inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC) if sys.platform == "linux" else -1
    return descriptor if descriptor >= 0 else os.open(os.devnull, os.O_RDONLY)


def watch_folder(inotify: int, folder: str) -> int:
    """The watch's number, which is negative if it failed."""
    events = _CLOSED_AFTER_WRITING | _NOT_IF_REMOVED
    return int(_libc().inotify_add_watch(inotify, os.fsencode(folder), events)) if sys.platform == "linux" else -1


def closed_files(inotify: int) -> Iterator[tuple[int, str]]:
    """The watch and the name of each file that a writer has closed since the last call."""
    data = bytes(_EVENTS_AT_ONCE)
    while len(data) > _EVENTS_AT_ONCE // 2:
        try:
            data, start = os.read(inotify, _EVENTS_AT_ONCE), 0
        except BlockingIOError:
            return
        while start < len(data):
            watch, _, _, size = _EVENT.unpack_from(data, start)
            start += _EVENT.size + size
            yield watch, os.fsdecode(data[start - size : start].rstrip(b"\0"))


def has_a_writer(path: str) -> bool | None:
    """Whether any process has the file open for writing, since a read lease is then refused. None if unknown."""
    import fcntl

    if sys.platform != "linux":
        return None
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.fcntl(descriptor, fcntl.F_SETSIG, signal.SIGURG)  # a broken lease would else kill us with SIGIO
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_RDLCK)
            fcntl.fcntl(descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
            return False
        except BlockingIOError:
            _libc().fstatfs(descriptor, status := ctypes.create_string_buffer(256))
            return None if struct.unpack_from("I", status)[0] in _LEASED_BY_A_SERVER else True
        finally:
            os.close(descriptor)
    return None


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None)
