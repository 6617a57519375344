"""Lays a reproduction out as files: the notebook, ISSUE.md and Binder's."""

import hashlib
import json
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ddp_notebook._display import markup
from ddp_notebook._display.blocks import Image
from ddp_notebook._errors import WrongCall
from ddp_notebook._reproduce import snippets
from ddp_notebook._reproduce.program import Program
from ddp_notebook._results.environment import as_markdown

NOTEBOOK = "reproduction.ipynb"
ISSUE = "ISSUE.md"
PICTURE = "picture.svg"
BINDER = "binder/environment.yml"
GISTS_BINDER = "environment.yml"  # a gist has no folders
NAMES = (NOTEBOOK, ISSUE, PICTURE, BINDER, GISTS_BINDER)
FORMAT_VERSION = 1
DIGESTS = "reproduction_digests"
EMPTY = "# Empty."
_REPOSITORY = re.compile(
    r"(?:https?://)?(?:(?P<gist>gist\.github\.com/|gist:)|github\.com/)?"
    r"(?P<owner>[A-Za-z0-9-]+)/(?P<name>\w[\w.-]*?)(?:\.git)?(?:(?:@|/tree/)(?P<ref>[\w.-]+))?/?"
)


@dataclass(frozen=True)
class Account:
    """What the documents say about the failure. All of it has been scrubbed."""

    headline: str
    findings: str
    traceback: str
    picture: Image | None
    environment: str
    badges: str
    remarks: Sequence[str]
    replaced: Sequence[tuple[str, str]]
    redacted: Sequence[str]  # the lines that hold a placeholder
    left_out: Sequence[str]


def badges(repo: str | None) -> str:
    """Links that work once the folder's contents are at the top of that repository or gist."""
    if repo is None:
        return ""
    found = _REPOSITORY.fullmatch(repo) if isinstance(repo, str) else None
    if found is None:
        raise WrongCall(f"repo is {repo!r}. Give owner/name, owner/name@branch, or a gist's address.")
    path = f"{found['owner']}/{found['name']}"
    if is_gist(repo):
        colab, binder = f"gist/{path}/{NOTEBOOK}", f"gist/{path}/HEAD"
    else:
        colab, binder = f"github/{path}/blob/{found['ref'] or 'main'}/{NOTEBOOK}", f"gh/{path}/{found['ref'] or 'HEAD'}"
    return (
        "[![Open in "
        f"Colab](https://colab.research.google.com/assets/colab-badge.svg)](https://colab.research.google.com/{colab}) "
        f"[![Open in Binder](https://mybinder.org/badge_logo.svg)](https://mybinder.org/v2/{binder}?labpath={NOTEBOOK})"
    )


def is_gist(repo: str | None) -> bool:
    found = _REPOSITORY.fullmatch(repo or "")
    return bool(found and (found["gist"] or re.fullmatch(r"[0-9a-f]{20}|[0-9a-f]{32}", found["name"])))


def runnable_cells(program: Program) -> list[str]:
    """The notebook writes its own files, since Colab opens a notebook without the folder around it."""
    folders = sorted({path.rpartition("/")[0] for path in program.files} - {""})
    made = [snippets.FOLDERS.format(folders=folders)] if folders else []
    # The magic refuses an empty cell.
    files = [
        f"%%writefile {_argument(path)}\n{text if text.strip() else EMPTY}" for path, text in program.files.items()
    ]
    return [*made, *files, *program.cells]


def notebook(program: Program, pins: Mapping[str, str], account: Account, beside: Mapping[str, str]) -> str:
    """It holds a digest of itself and of each file `beside` it, by which a later export tells what has been edited."""
    shown: list[dict[str, Any]] = [{"text/plain": account.findings}]
    if picture := account.picture:
        # An untrusted notebook shows no SVG output, and keeps the HTML.
        html = markup.render([picture])
        shown.append({"text/html": html, "image/svg+xml": picture.svg, "text/plain": picture.description})
    install = snippets.INSTALL.format(pins=json.dumps([f"{name}=={version}" for name, version in pins.items()]))
    opening = [
        f"# {as_markdown(account.headline)}",
        account.badges,
        "Run all cells. The last one causes the failure; its stored output is what was found when it was first seen.",
        *_remarks(account),
    ]
    cells: list[dict[str, Any]] = [{"cell_type": "markdown", "source": "\n\n".join(filter(None, opening))}]
    for source in (install, *runnable_cells(program)):
        cells.append({"cell_type": "code", "execution_count": None, "outputs": [], "source": source})
    cells[-1]["outputs"] = [{"output_type": "display_data", "metadata": {}, "data": data} for data in shown]
    digests = {name: digest(text) for name, text in beside.items()}
    digests[NOTEBOOK] = digest(*(cell["source"] for cell in cells))
    for number, cell in enumerate(cells):
        cell |= {"id": f"cell-{number}", "metadata": {}, "source": cell["source"].splitlines(keepends=True)}
    metadata = {
        "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
        "language_info": {"name": "python", "version": platform.python_version()},
        "reproduction": {"version": FORMAT_VERSION},
        DIGESTS: digests,
    } | ({"accelerator": "GPU"} if program.gpus else {})
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 5}, indent=1) + "\n"


def digest(*texts: str) -> str:
    """Blind to what running and saving the notebook changes: blank cells, and the ends of lines and of files."""
    rows = [row for text in texts if text.strip() != EMPTY for row in text.strip().splitlines()]
    return hashlib.sha256("\n".join(rows).encode(errors="backslashreplace")).hexdigest()[:12]


def issue(account: Account) -> str:
    parts = [
        f"<!-- reproduction, version {FORMAT_VERSION} -->",
        f"## What happened\n\n{as_markdown(account.headline)}",
        f"## To reproduce\n\nRun all cells of `{NOTEBOOK}`. The last one causes the failure.",
        account.badges,
        *_remarks(account),
        f"## Findings\n\n{_fenced(account.findings)}",
        account.traceback and f"## Traceback\n\n{_fenced(account.traceback)}",
        f"## Environment\n\n{account.environment}",
    ]
    return "\n\n".join(filter(None, parts))


def binder(pins: Mapping[str, str]) -> str:
    """Binder has 2 GB of memory, which PyPI's torch with its CUDA libraries would not leave room in."""
    python = ".".join(platform.python_version_tuple()[:2])
    conda = [f"python={python}", f"pytorch-cpu={pins['torch']}" if "torch" in pins else "pytorch-cpu", "pip"]
    others = [f"      - {name}=={version}\n" for name, version in pins.items() if name != "torch"]
    listed = "".join(f"  - {package}\n" for package in conda)
    return f"channels:\n  - conda-forge\ndependencies:\n{listed}" + "".join(["  - pip:\n", *others] if others else [])


def _remarks(account: Account) -> list[str]:
    lines = [*account.remarks, *lists(account)]
    bullets = "\n".join(f"- {as_markdown(line)}" for line in lines)
    return [bullets, _fenced("\n".join(account.redacted)) if account.redacted else ""]


def lists(account: Account) -> list[str]:
    replaced = ", ".join(f"{placeholder} ({kind})" for placeholder, kind in account.replaced)
    lines = (
        account.left_out and f"Data left out: {', '.join(account.left_out)}.",
        replaced and f"Replaced: {replaced}.",
    )
    return [line for line in lines if isinstance(line, str) and line]


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}text\n{text.rstrip()}\n{fence}"


def _argument(path: str) -> str:
    return path if re.fullmatch(r"[\w./-]+", path) else f'"{path}"'
