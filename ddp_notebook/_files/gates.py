"""Once a smoke test's training is over, the filter lets a rank start no program and reach no other machine.

The rank and its supervisor meet in a folder. Python's own calls are judged in the rank, which knows who makes them,
and leaves a ticket for those that may pass. Here the rest are: native code's, and those of the rank's children.
"""

import contextlib
import ipaddress
import os
import socket
import sys
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import psutil

Way = Literal["program", "connection"]
_WORKER = "pt_data_worker"  # what torch names a DataLoader's


class ExitGate:
    def __init__(self, scratch: str, rank_pid: int) -> None:
        self._folder, self._rank = Path(scratch, f"gate-{rank_pid}"), rank_pid
        self._free: set[int] = set()  # processes that were started on a ticket

    @property
    def is_shut(self) -> bool:
        return (self._folder / "shut").exists()

    @property
    def refused(self) -> str:
        """What the filter has turned down, as in `start sbatch`."""
        with contextlib.suppress(FileNotFoundError):
            return (self._folder / "refused").read_text(errors="replace")
        return ""

    def set_up(self) -> None:
        self._folder.mkdir()

    def shut(self) -> None:
        (self._folder / "shut").touch()

    def leave_ticket(self, way: Way) -> None:
        (self._folder / f"{way}-{uuid.uuid4().hex}").touch()

    def lets_start(self, thread: int, read_path: Callable[[], str]) -> bool:
        """Another Python may start, as for spawned workers, since its own calls are heard in their turn."""
        if not self._folder.exists() or self._is_free(thread):
            return True
        if self._takes_ticket("program"):
            self._free.add(thread)
            return True
        if not self.is_shut or not os.path.exists(os.path.join(f"/proc/{thread}/cwd", program := read_path())):
            return True
        is_python = os.path.realpath(program) == os.path.realpath(sys.executable)
        return is_python or self.refuse(f"start {os.path.basename(program) or 'a program'}")

    def lets_connect(self, thread: int, address: str, *, has_peers: bool) -> bool:
        """With peers on other machines, NCCL and gloo may connect to any private address at any time."""
        if not self.is_shut or is_own(address) or self._is_free(thread) or self._takes_ticket("connection"):
            return True
        return (has_peers and not ipaddress.ip_address(address).is_global) or self.refuse(f"connect to {address}")

    def _is_free(self, thread: int) -> bool:
        with contextlib.suppress(psutil.Error):
            process: psutil.Process | None = psutil.Process(thread)
            while process and process.pid != self._rank:
                if process.pid in self._free or process.name() == _WORKER:
                    return True
                process = process.parent()
        return False

    def _takes_ticket(self, way: Way) -> bool:
        if ticket := next(self._folder.glob(f"{way}-*"), None):
            ticket.unlink()
        return ticket is not None

    def refuse(self, what: str) -> Literal[False]:
        if not self.refused:
            (draft := self._folder / "draft").write_text(what, errors="replace")
            draft.rename(self._folder / "refused")
        return False


def is_own(host: str) -> bool:
    """Whether a name or an address is this machine's. No name is looked up."""
    if host in ("", "localhost", socket.gethostname()):
        return True
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    own = (each.address.partition("%")[0] for known in psutil.net_if_addrs().values() for each in known)
    return address.is_loopback or address.is_unspecified or str(address) in own
