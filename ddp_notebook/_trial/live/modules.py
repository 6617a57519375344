"""Which of the user's modules a live rank is to reload: those that were edited, and that the notebook reloads."""

import contextlib
import os
import sys
import time
import tokenize
from collections.abc import Mapping
from dataclasses import dataclass

from ddp_notebook._code import sources
from ddp_notebook._internals import autoreload


@dataclass
class _Imported:
    file: str
    modified: int  # when the rank read it
    spec: object  # the notebook's; a reload replaces it
    told: int = 0  # the time of the last edit that the user was told of


class RankModules:
    def __init__(self) -> None:
        self._imported: dict[str, _Imported] = {}

    def add(self, files: Mapping[str, str], since: int) -> None:
        """The rank read them after `since`, so perhaps before an edit that was made since then."""
        for name, file in files.items():
            modified = _modified(file)
            known = _Imported(file, since if since < modified <= time.time_ns() else modified, _spec(name))
            self._imported.setdefault(name, known)

    def take_edits(self) -> tuple[dict[str, str], list[str]]:
        """The texts to reload, by name, and the files of modules that stay as they were."""
        texts, left = {}, []
        for name, known in self._imported.items():
            modified, is_reloaded, known.spec = _modified(known.file), _spec(name) is not known.spec, _spec(name)
            if modified in (known.modified, 0):
                continue
            if is_reloaded or autoreload.covers(sources.shell(), name):
                with contextlib.suppress(OSError, SyntaxError, UnicodeError), tokenize.open(known.file) as file:
                    texts[name], known.modified = file.read(), modified
            if name not in texts and modified != known.told:
                known.told = modified
                left.append(os.path.basename(known.file))
        return texts, left


def _modified(file: str) -> int:
    try:
        return os.stat(file).st_mtime_ns
    except OSError:
        return 0


def _spec(name: str) -> object:
    return getattr(sys.modules.get(name), "__spec__", None)
