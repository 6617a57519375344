"""Lists the working folder, to tell what has changed in it where not every writer is heard."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

from ddp_notebook._files import store
from ddp_notebook._files.journal import PathState

FILE = "listing.json"
MOST = 100_000  # paths
_NOTEBOOKS = (".ipynb", ".ipynb_checkpoints", "__pycache__")  # these are saved while a trial runs


def take(folder: str) -> None:
    """Only the first to ask does."""
    if not (file := Path(folder, FILE)).exists():
        file.touch()  # an empty one says that nothing can be compared
        file.write_text(json.dumps([os.getcwd(), _listing(os.getcwd(), os.path.dirname(folder))]))


def changed_since(folder: Path) -> list[str] | None:
    """None if it cannot be told."""
    try:
        top, earlier = json.loads((folder / FILE).read_bytes())
    except ValueError:
        return None
    now = _listing(top, str(folder.parent))
    if max(len(earlier), len(now)) > MOST:
        return None
    return sorted(path for path in earlier.keys() | now.keys() if earlier.get(path) != now.get(path))


def _listing(top: str, stores: str) -> dict[str, str]:
    states = ((path, PathState.of(path)) for path in itertools.islice(_below(top, stores), MOST + 1))
    return {path: f"{s.kind} {s.mode} {s.size} {s.target or s.kind == 'folder' or s.modified}" for path, s in states}


def _below(top: str, stores: str) -> Iterator[str]:
    for parent, folders, files in os.walk(top):
        folders[:] = [name for name in folders if _counts(name) and os.path.join(parent, name) != stores]
        yield from (os.path.join(parent, name) for name in (*folders, *filter(_counts, files)))


def _counts(name: str) -> bool:
    return not name.endswith(_NOTEBOOKS) and not name.startswith(store.ANNEX)
