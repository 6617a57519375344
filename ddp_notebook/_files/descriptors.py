"""Cuts a forked child off from the streams and files that its parent has open."""

import contextlib
import io
import os
import shutil
import stat
import sys
import tempfile

COPY_LIMIT = 1 << 24
WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC  # an open with any of these can change a file


def all_open() -> list[int]:
    for folder in ("/proc/self/fd", "/dev/fd"):
        with contextlib.suppress(OSError):
            return [int(name) for name in os.listdir(folder)]
    return []


def silence() -> None:
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(null, descriptor)
    os.close(null)
    for stream in (sys.stdout, sys.stderr):
        # A kernel's streams write to a socket. They stay in place, since transports know them by identity.
        if type(stream) is not io.TextIOWrapper:
            with contextlib.suppress(AttributeError, TypeError):
                vars(stream).update(write=len, flush=tuple)


def detach(scratch: str, spared: int = -1) -> None:
    """Give each open file an offset of its own, and send what is written to it elsewhere."""
    import fcntl

    for descriptor in set(all_open()) - {spared}:
        with contextlib.suppress(OSError):
            status, link = os.fstat(descriptor), f"/proc/self/fd/{descriptor}"
            if not stat.S_ISREG(status.st_mode) or os.readlink(link).startswith("/dev/shm/"):
                continue
            mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND)
            if mode & os.O_ACCMODE == os.O_RDONLY or (mode & os.O_RDWR and status.st_size > COPY_LIMIT):
                private = os.open(link, mode)
            else:
                private, path = tempfile.mkstemp(dir=scratch)
                if mode & os.O_RDWR:
                    shutil.copyfile(link, path)
                os.ftruncate(private, status.st_size)
            os.lseek(private, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(private, descriptor, inheritable=False)
            os.close(private)
