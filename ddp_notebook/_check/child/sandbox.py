"""Keeps the check's child off the user's files. Fork isolates memory, and nothing else.

A `__setstate__` that reopens its log with "w" must see success, so Python's writes go to a scratch folder and are not
refused. What native code or a command writes is guarded as in a trial, and taken back.
"""

import contextlib
import tempfile
from multiprocessing.connection import Connection

from ddp_notebook import _remote
from ddp_notebook._check.child.inheritance import Inheritance, is_open_here
from ddp_notebook._check.child.watch import Watch
from ddp_notebook._files import children, descriptors
from ddp_notebook._files.overlay import Overlay
from ddp_notebook._internals import multiprocessing_state

_MOST_COPIED = 2**28  # bytes, of a data set that a hook opens for writing, and will most likely only read


def guarding(scratch: str) -> contextlib.AbstractContextManager[children.ChildGuard]:
    """In the parent. Its open files are spared, since SQLite removes its write-ahead log when the child closes it."""
    return children.undone(scratch, is_open_here, refuses=False, most_copied=_MOST_COPIED)


def enter(scratch: str, watch: Watch, pipe: Connection, guard: children.ChildGuard, *, copies_all: bool) -> None:
    """Call in the child only."""
    descriptors.silence()
    watch.inheritance = Inheritance(scratch, copies_all=copies_all)
    watch.inheritance.cut([pipe.fileno(), guard.listener.far_desk.fileno()], watch.address)
    multiprocessing_state.stand_alone()
    guard.enter()
    _remote.guard_data(scratch)
    tempfile.tempdir = scratch
    Overlay(scratch).install(makes_folders=True)
