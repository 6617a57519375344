"""Cuts a forked child off from all that its parent has open: files, their shared mappings, pipes and sockets.

A hook that flushes, commits or closes is ordinary code. It must see success, and the parent must see nothing.
"""

import contextlib
import os
import re
import shutil
import socket
import stat
import tempfile
from collections.abc import Collection

from ddp_notebook._files import descriptors
from ddp_notebook._internals import linux_calls

_SHARED_MAPPING = re.compile(rb"^(\w+)-(\w+) rw-s (\w+) \S+ (\d+) *(.*)$", re.MULTILINE)
_LARGEST_COPY = 1 << 31


def is_open_here(path: str) -> bool:
    try:
        named = os.lstat(path)
    except OSError:
        return False
    return any(os.path.samestat(named, status) for status in descriptors.open_files().values())


class Inheritance:
    """Call its methods in the child only: nothing here is undone."""

    def __init__(self, scratch: str, *, copies_all: bool) -> None:
        self._scratch, self._copies_all = scratch, copies_all
        # All channels share one stand-in, since descriptors may be scarce. Writes succeed, and reads meet the end.
        self._channel, self._far_end = socket.socketpair()
        self._far_end.shutdown(socket.SHUT_WR)
        self._far_end.setblocking(False)
        self.has_read_only = False  # a writable file was too large to copy on the chance of a write

    def cut(self, spared: Collection[int], spared_address: int) -> None:
        own = {0, 1, 2, self._channel.fileno(), self._far_end.fileno(), *spared}
        files = {number: status for number, status in descriptors.open_files().items() if number not in own}
        self._unshare_mappings(files, spared_address)
        for descriptor, status in files.items():
            with contextlib.suppress(OSError):
                if stat.S_ISREG(status.st_mode):
                    self._replace_file(descriptor, status.st_size)
                elif stat.S_ISSOCK(status.st_mode) or stat.S_ISFIFO(status.st_mode):
                    os.dup2(self._channel.fileno(), descriptor, inheritable=False)

    def has_spoken(self) -> bool:
        """Whether anything was written to one of the parent's pipes or sockets since the last call."""
        try:
            return bool(self._far_end.recv(1 << 20))
        except BlockingIOError:
            return False

    def _unshare_mappings(self, files: dict[int, os.stat_result], spared_address: int) -> None:
        by_inode = {status.st_ino: number for number, status in files.items() if stat.S_ISREG(status.st_mode)}
        with contextlib.suppress(FileNotFoundError), open("/proc/self/maps", "rb") as listing:
            for first, last, offset, inode, path in _SHARED_MAPPING.findall(listing.read()):
                start, size = int(first, 16), int(last, 16) - int(first, 16)
                if start == spared_address or not path.startswith(b"/"):
                    continue
                if os.path.isfile(path):
                    with contextlib.suppress(OSError), open(path, "rb") as file:
                        linux_calls.map_privately(start, size, file.fileno(), int(offset, 16))
                elif path.endswith(b" (deleted)") and int(inode) in by_inode:
                    linux_calls.map_privately(start, size, by_inode[int(inode)], int(offset, 16))
                elif path.startswith((b"/dev/shm/sem.", b"/dev/zero")) and size <= descriptors.COPY_LIMIT:
                    linux_calls.map_privately(start, size)

    def _replace_file(self, descriptor: int, size: int) -> None:
        import fcntl

        link, flags = f"/proc/self/fd/{descriptor}", fcntl.fcntl(descriptor, fcntl.F_GETFL)
        access, position = flags & os.O_ACCMODE, os.lseek(descriptor, 0, os.SEEK_CUR)
        can_reopen = os.path.exists(link)
        if can_reopen and os.readlink(link).startswith("/dev/shm/torch_"):
            return  # spawn hands these on by number, and torch writes only through their mappings
        is_large = size > descriptors.COPY_LIMIT
        if access == os.O_RDONLY or (access == os.O_RDWR and is_large and can_reopen and not self._copies_all):
            private = os.open(link, os.O_RDONLY)
            self.has_read_only |= access == os.O_RDWR
        else:
            private, _ = tempfile.mkstemp(dir=self._scratch)
            if access == os.O_RDWR:
                room = min(shutil.disk_usage(self._scratch).free // 4, _LARGEST_COPY)
                for start in range(0, min(size, room), 1 << 20):
                    os.write(private, os.pread(descriptor, 1 << 20, start))
            os.ftruncate(private, size)
            fcntl.fcntl(private, fcntl.F_SETFL, flags & os.O_APPEND)
        os.lseek(private, position, os.SEEK_SET)
        os.dup2(private, descriptor, inheritable=False)
        os.close(private)
