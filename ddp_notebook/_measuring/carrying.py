"""Takes the files that one trial has changed so far over to another, whose own guard will take them back."""

import contextlib
import os
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

from ddp_notebook._files import listening
from ddp_notebook._files.caches import Caches
from ddp_notebook._files.journal import Journal, PathState

_NEWEST = 64
_TICK = 0.011  # seconds, in which a file system's clock is sure to move


def store() -> Path:
    assert listening.joined
    return Path(listening.joined.store)


def changed() -> dict[str, PathState]:
    """By any of the trial's processes, in any way, as its guard has heard. Caches and the user's logs are left out."""
    if not os.path.exists((journal := Journal(store())).file):
        return {}
    with journal:
        caches, private = Caches(journal.remarks["cache"] or None), journal.remarks["private"]
        firsts = [layers[0] for layers in journal.layers.values()]
    touched = (each for each in firsts if each.kept != "size" and each.path not in private)
    states = ((each, PathState.of(each.path)) for each in touched if not caches.hold(each.path))
    return {each.path: now for each, now in states if now.version != each.was.version and now.kind != "other"}


def pack(states: Mapping[str, PathState], folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for number, (path, state) in enumerate(states.items()):
        if state.kind == "file":
            with contextlib.suppress(FileNotFoundError):  # a lock, or some other thread's passing file
                shutil.copyfile(path, folder / str(number))


def unpack(states: Mapping[str, PathState], folder: Path) -> None:
    for path in sorted(states, reverse=True):
        kind, found = states[path].kind, PathState.of(path).kind
        if found == "folder" and kind != "folder":
            with contextlib.suppress(OSError):  # it holds another's files
                os.rmdir(path)
        elif found not in ("none", "folder") and (kind, found) != ("file", "file"):
            os.unlink(path)
    for number, (path, state) in enumerate(states.items()):
        if state.kind != "none":
            os.makedirs(path if state.kind == "folder" else os.path.dirname(path), exist_ok=True)
        if state.kind == "link":
            os.symlink(state.target, path)
        elif (copy := folder / str(number)).exists():
            shutil.copyfile(copy, path)
    # Programs find their newest checkpoint by its times, and that of its last change cannot be set.
    dated = sorted((state.modified, path) for path, state in states.items() if state.modified and os.path.exists(path))
    for age, (modified, path) in zip(range(len(dated), 0, -1), dated, strict=True):
        time.sleep(_TICK if age <= _NEWEST else 0)
        os.utime(path, ns=(modified, modified))
        os.chmod(path, states[path].mode)
