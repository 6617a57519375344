"""Keeps the check's child off the user's files. Fork isolates memory, and nothing else.

A `__setstate__` that reopens its log with "w", or a `__getstate__` that flushes, is ordinary code.
It must see success, so its writes go to a scratch folder and are not refused. Native code that
opens files itself is out of reach.
"""

import tempfile

from ddp_notebook._files import descriptors
from ddp_notebook._files.overlay import Overlay


def enter(scratch: str) -> None:
    """Call in the child only: nothing here is undone."""
    descriptors.silence()
    descriptors.detach(scratch)
    tempfile.tempdir = scratch
    Overlay(scratch).install()
