"""Decides whether a remote write is sent, and records what became of it."""

import contextlib
import contextvars
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ddp_notebook._remote.journal import RemoteJournal

VARIABLE = "DDP_NOTEBOOK_REMOTE"
FOLDER = "remote"  # in a trial's store
DAMAGED = "damaged"  # a file there, once something from before the trial has been changed or removed
WHOLE_RUN = "whole-run"  # a file in our folder, if a run that undoes only on damage has diverted something
Undoes = Literal["never", "on damage", "always"]
_READING = {"describe", "download", "get", "has", "head", "is", "list", "lookup", "query", "read", "scan", "search"}
_is_guarded = contextvars.ContextVar("is_guarded", default=False)


@dataclass(frozen=True)
class RemotePolicy:
    store: str
    trackers: str  # the folder for their runs, which live ranks keep from one store to the next
    undoes: Undoes
    is_quiet: bool  # trackers hear nothing, even if files are kept


class Diversion:
    """A run that undoes only on damage sends what is new, up to its first damage, and nothing from then on."""

    def __init__(self, policy: RemotePolicy) -> None:
        self.has_all_guards = False
        self.follow(policy)

    def follow(self, policy: RemotePolicy) -> None:
        self.policy, self.journal = policy, RemoteJournal(Path(policy.store, FOLDER))

    @property
    def is_on(self) -> bool:
        undoes = self.policy.undoes
        return undoes == "always" or (undoes == "on damage" and os.path.exists(Path(self.policy.store, DAMAGED)))

    @property
    def is_quiet(self) -> bool:
        return self.policy.is_quiet or self.is_on

    def must_look_at(self, url: str) -> bool:
        """Whether it matters to `diverts` if something is there."""
        return self.policy.undoes == "on damage" and not self.is_on and not self.journal.was_sent(url)

    def diverts(self, url: str, *, replaces: bool = False, is_report: bool = False) -> bool:
        """Asked before each write. One that `replaces` something from before the trial is damage."""
        if replaces and self.must_look_at(url):
            Path(self.policy.store, DAMAGED).touch()
        is_diverted = self.is_quiet if is_report else self.is_on
        if is_diverted or self.policy.undoes != "never":
            self.journal.add_write(url, is_diverted)
        if is_diverted and self.policy.undoes == "on damage":
            (self.journal.folder / WHOLE_RUN).touch()
        return is_diverted


def only_reads(operation: str) -> bool:
    """By the verb of a name like `get_run` or `ListBuckets`. Any other operation counts as a write."""
    words = [word.lower() for word in re.findall("[A-Z]?[a-z]+", operation) if word.lower() != "batch"]
    return bool(words) and words[0] in _READING and not {"or", "and"} & set(words)  # as in get_or_create


@contextlib.contextmanager
def guarded() -> Iterator[None]:
    """A connection that is made inside carries only what a guard has let through."""
    token = _is_guarded.set(True)
    try:
        yield
    finally:
        _is_guarded.reset(token)


def is_guarded() -> bool:
    return _is_guarded.get()
