"""The files that the user asks to have in a reproduction, such as its configuration."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from ddp_notebook._errors import WrongCall
from ddp_notebook._reproduce import documents, surroundings

_MOST_FILES, _MOST_BYTES = 500, 1 << 20  # each becomes a cell of the notebook
_WRITABLE = re.compile(r"\.?\w[\w ./@+=,-]*")  # `%%writefile` would read quotes, braces, `$` and a leading dash
_OUR_CODE = re.compile(r"repro_\w+\.(py|json)")
_DOTTED = re.compile(r"(?<![\w./{$])[A-Za-z_]\w*(?:\.[A-Za-z_]\w*)+")


def read(paths: Sequence[Path]) -> dict[str, str]:
    """Each file's text, by its path from the working directory."""
    texts, size = dict[str, str](), 0
    for file in (file for path in paths for file in _files_at(path)):
        if (name := file.as_posix()) in texts:
            continue
        if name in documents.NAMES or _OUR_CODE.fullmatch(name) or not _WRITABLE.fullmatch(name):
            raise WrongCall(f"Cannot include {name}: a reproduction cannot hold a file of that name. Rename it.")
        size += file.stat().st_size
        if len(texts) == _MOST_FILES or size > _MOST_BYTES:
            raise WrongCall(
                f"Cannot include {name}: the limit is {_MOST_FILES} files and {_MOST_BYTES >> 20} MiB in all. "
                "Name only the files that the failure needs."
            )
        try:
            texts[name] = surroundings.read(file) if file.suffix == ".py" else file.read_text(encoding="utf-8-sig")
        except (UnicodeError, SyntaxError) as error:
            raise WrongCall(f"Cannot include {name}: it is not UTF-8 text. Save it so, or name the others.") from error
        except OSError as error:
            raise WrongCall(f"Cannot include {name}: {error.strerror}. Name the other files.") from error
    return texts


def as_code(texts: Mapping[str, str]) -> Iterator[str]:
    """Code that imports what the files may: a configuration names classes, as in `_target_: nets.mlp.Net`."""
    for name, text in texts.items():
        if name.endswith(".py"):
            yield text
        else:
            yield from (f"import {dotted}" for dotted in dict.fromkeys(_DOTTED.findall(text)))


def folder_of(script: str) -> str:
    """Where a script must stand to find the files from its own place: `src/`, or nothing for the top."""
    folder = _from_here(Path(script).parent)
    return f"{folder.as_posix()}/" if folder and _WRITABLE.fullmatch(folder.as_posix()) else ""


def _from_here(path: Path) -> Path | None:
    relative = Path(os.path.relpath(path))
    return None if relative.parts[:1] == ("..",) else relative


def _files_at(path: Path) -> Iterator[Path]:
    """A folder's hidden files are left out, since `.env` and `.git` hold what nobody means to publish."""
    if (top := _from_here(path)) is None:
        raise WrongCall(f"Cannot include {path}: it is outside the working directory. Copy it to below there.")
    if top.is_file():
        yield top
    elif not top.is_dir():
        raise WrongCall(f"Cannot include {path}: there is no such file or folder in {os.getcwd()}.")
    for folder, folders, names in os.walk(top):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        yield from (file for name in sorted(names) if name[0] != "." and (file := Path(folder, name)).is_file())
