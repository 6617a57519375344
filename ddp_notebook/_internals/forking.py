"""Forks a process that has threads, as a kernel does."""

import os
import warnings


def fork() -> int:
    """Python 3.12 warns that the child may hang. The warning is hidden, so the caller must watch for that hang."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return os.fork()
