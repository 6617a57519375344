"""What a trial did to files, as its result tells it."""

from dataclasses import dataclass, field
from typing import Any

from ddp_notebook import _json


@dataclass(frozen=True)
class Files:
    """Absolute paths. `left` are those that an undo could not put back, as when another process wrote them too."""

    made: tuple[str, ...] = ()
    changed: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    undone: bool = False
    left: tuple[str, ...] = ()
    folder: str = ""  # it holds the earlier versions in `before`, and after an undo the trial's own in `after`
    has_after: bool = True  # unless there was no room for the trial's own versions
    doubts: tuple[str, ...] = ()  # why not all of the changes may be known
    _nodes: Any = field(default=(), compare=False, repr=False, metadata=_json.UNSAVED)  # how to reach other machines

    def __bool__(self) -> bool:
        return bool(self.made or self.changed or self.removed or self.left)
