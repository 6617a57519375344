"""Keeps the check's child off the user's files. Fork isolates memory, and nothing else.

A `__setstate__` that reopens its log with "w" must see success, so its writes go to a scratch folder and are not
refused. A file that native code opens for itself is out of reach.
"""

import socket
import tempfile
from multiprocessing.connection import Connection

from ddp_notebook._check.child.inheritance import Inheritance
from ddp_notebook._check.child.watch import Watch
from ddp_notebook._files import descriptors
from ddp_notebook._files.overlay import Overlay
from ddp_notebook._internals import linux_calls, multiprocessing_state


def enter(scratch: str, watch: Watch, pipe: Connection, desk: socket.socket, *, copies_all: bool) -> None:
    """Call in the child only. Over `desk`, the parent gets a descriptor on which it must answer for each removal."""
    descriptors.silence()
    watch.inheritance = Inheritance(scratch, copies_all=copies_all)
    watch.inheritance.cut([pipe.fileno(), desk.fileno()], watch.address)
    multiprocessing_state.stand_alone()
    # SQLite, for one, removes its write-ahead log by name when it is closed.
    if (listener := linux_calls.ask_before_removing()) is not None:
        socket.send_fds(desk, [b"."], [listener])
    desk.close()
    tempfile.tempdir = scratch
    Overlay(scratch).install()
