"""The files that this process has open, and how a forked child is cut off from them."""

import contextlib
import functools
import io
import os
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator

COPY_LIMIT = 1 << 24


def all_open() -> list[int]:
    for folder in ("/proc/self/fd", "/dev/fd"):
        with contextlib.suppress(OSError):
            return [int(name) for name in os.listdir(folder)]
    return []


def open_files() -> dict[int, os.stat_result]:
    found = {}
    for descriptor in all_open():
        with contextlib.suppress(OSError):  # that of the listing itself
            found[descriptor] = os.fstat(descriptor)
    return found


class OpenHere:
    """Closing any descriptor of a file drops all of this process's locks on it, on which a database relies."""

    @functools.cached_property
    def _descriptors(self) -> dict[tuple[int, int], int]:
        import fcntl

        found = {}
        for number, status in open_files().items():
            with contextlib.suppress(OSError):
                if fcntl.fcntl(number, fcntl.F_GETFL) & (os.O_ACCMODE | os.O_APPEND) == os.O_RDWR:
                    found[status.st_dev, status.st_ino] = number
        return found

    def __contains__(self, inode: tuple[int, int]) -> bool:
        with contextlib.suppress(OSError, KeyError):
            status = os.fstat(self._descriptors[inode])
            return (status.st_dev, status.st_ino) == inode
        return False

    @contextlib.contextmanager
    def opened(self, path: str, flags: int) -> Iterator[int]:
        """The descriptor may be the user's, so leave its position alone."""
        status = os.stat(path)
        if (status.st_dev, status.st_ino) in self:
            yield self._descriptors[status.st_dev, status.st_ino]
            return
        descriptor = os.open(path, flags)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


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
