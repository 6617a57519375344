"""`ddp-notebook files`: lists what trials have kept, puts it back, and frees it."""

import argparse
import contextlib
from pathlib import Path

from ddp_notebook._errors import WrongCall, suggestion
from ddp_notebook._files import store, stores, upkeep
from ddp_notebook._files.upkeep import KeptFiles


def main(words: list[str]) -> bool:
    parser = argparse.ArgumentParser("ddp-notebook files", description="List the files that trials have kept.")
    verbs = parser.add_subparsers(dest="verb", metavar="[VERB]")
    verbs.add_parser("list", help="the default")
    restore = verbs.add_parser("restore", help="take back what a trial has changed, also one that was cut off")
    restore.add_argument("name", metavar="NAME", help="from the list, or a result's files.folder")
    free = verbs.add_parser("free", help="remove the named, for good; without names, all that hold no only copy")
    free.add_argument("names", nargs="*", metavar="NAME")
    free.add_argument("--all", action="store_true", help="also those that hold an only copy")
    asked = parser.parse_args(words)
    if asked.verb == "restore":
        return _restore(_find(asked.name))
    if asked.verb == "free":
        _free([_find(name) for name in asked.names] or _spare(even_dear=asked.all))
    else:
        _list()
    return True


def _list() -> None:
    rows, total = [], 0
    for kept in upkeep.every():
        with contextlib.suppress(OSError):
            total += (size := kept.size)
            rows.append(f"{kept.folder.name}  {_megabytes(size):>12}  {_state(kept)}\n    {kept.worked_in}")
    print(*rows, f"{_megabytes(total)} in {stores.named('')}", sep="\n")
    if rows:
        print(
            "`ddp-notebook files restore NAME` takes back a trial's changes, and `ddp-notebook files free` makes room."
        )


def _state(kept: KeptFiles) -> str:
    if kept.is_cut_off:
        return "running" if kept.is_running else "cut off; kept until you restore or free it"
    if not kept.is_undone:
        return f"not undone; `before` holds your earlier versions for {upkeep.DAYS_KEPT} days"
    if kept.has_originals:
        return "undone in part; `before` holds versions of yours that were not put back, until you free it"
    if kept.has_dear_versions:
        return "undone; `after` holds the only copy of what the run wrote, until you free it"
    return "undone; it holds only the trial's own versions"


def _find(name: str) -> KeptFiles:
    folder = Path(name).expanduser().resolve() if "/" in name else stores.named(name)
    if folder.parent.name != "files" or not (folder / "owner").is_file():
        known = suggestion(name, (each.folder.name for each in upkeep.every()))
        raise WrongCall(f"No trial's files are kept as {name}.{known} `ddp-notebook files` lists those that are.")
    if (kept := KeptFiles(folder)).is_running:
        raise WrongCall(f"The trial that keeps its files as {name} is still running. Let it end first.")
    return kept


def _restore(kept: KeptFiles) -> bool:
    settled = stores.undo(kept.folder)
    paths = {*settled.made, *settled.changed, *settled.removed}
    print(
        f"Put back as they were: {len(paths.difference(settled.left)):,} of {len(paths.union(settled.left)):,} files."
    )
    for path in settled.left:
        print(f"Left, since something else has changed it, or no earlier version was kept: {path!a}")
    for doubt in settled.doubts:
        print(f"Other changes may be left: {doubt!a}")
    if settled.left:
        print(f"What was kept of them is in {kept.folder / 'before'}.")
    return not settled.left and not settled.doubts


def _spare(*, even_dear: bool) -> list[KeptFiles]:
    idle = [kept for kept in upkeep.every() if not kept.is_running]
    spare = [kept for kept in idle if even_dear or kept.is_disposable]
    if len(spare) < len(idle):
        print(
            f"Kept for an undo, or as an only copy: {len(idle) - len(spare):,}. To free those, name them or pass --all."
        )
    return spare


def _free(chosen: list[KeptFiles]) -> None:
    size = sum(kept.size for kept in chosen)
    for kept in chosen:
        store.remove(kept.folder)
    print(f"Freed {_megabytes(size)}.")


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"
