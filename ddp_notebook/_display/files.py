"""What a trial did to files, as blocks."""

import contextlib
import os

from ddp_notebook._display.blocks import Block, Text, Verbatim
from ddp_notebook._display.wording import printable
from ddp_notebook._files.changes import Files
from ddp_notebook._files.upkeep import DAYS_KEPT
from ddp_notebook._findings import count

_MOST_NAMED = 6  # of each sort


def blocks(files: Files) -> list[Block]:
    if not files:
        return []
    lines = []
    for verb in ("changed", "removed", "made", "left"):
        paths = getattr(files, verb)
        lines += [f"{verb:7}  {printable(short(path))}" for path in paths[:_MOST_NAMED]]
        if len(paths) > _MOST_NAMED:
            lines.append(f"{verb:7}  and {len(paths) - _MOST_NAMED:,} more, in .files.{verb}")
    where = " on each node" if files._nodes else ""
    if files.undone:
        title = "Files, put back as far as they are known" if files.doubts else "Files, all put back as they were"
        title = f"Files, put back but for {len(files.left):,}" if files.left else title
        has_own = files.has_after and (files.made or files.changed)
        way = f"The trial's own versions are in {files.folder}/after{where}" if has_own else ""
    else:
        title = "Files, left as the trial wrote them"
        way = f".undo() puts them back, for {count(DAYS_KEPT, 'day')}."
        way += f" The earlier versions are in {files.folder}/before{where}" if files.changed or files.removed else ""
    return [Verbatim(title, "\n".join(lines)), *([Text(printable(way), "quiet")] if way else [])]


def short(path: str) -> str:
    """Without the folders that lead to the notebook's own."""
    with contextlib.suppress(OSError):  # the trial may have removed it
        return path.removeprefix(os.path.join(os.getcwd(), ""))
    return path
