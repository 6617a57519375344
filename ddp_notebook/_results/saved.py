"""Reads what a result's `save` wrote."""

import json
import re
from pathlib import Path
from typing import Any

from ddp_notebook import _json
from ddp_notebook._errors import WrongCall
from ddp_notebook._results.base import FORMAT, FORMAT_VERSION, Result
from ddp_notebook._results.comparison import Comparison
from ddp_notebook._results.environment import Environment
from ddp_notebook._results.estimate import Estimate
from ddp_notebook._results.report import Report
from ddp_notebook._results.trial import Trial

_TYPES: dict[str, type[Result]] = {kind.saved_as: kind for kind in (Report, Trial, Comparison, Environment, Estimate)}
_OUR_HEAD = re.compile(rf'\s*\{{\s*"format"\s*:\s*"{FORMAT}"')
_SHORTEST_HEAD = f'{{"format":"{FORMAT}"'
_READ_UNSEEN = 4 * 2**20  # bytes; a longer file must begin as ours do


def begins_as_ours(head: bytes) -> bool:
    return _OUR_HEAD.match(_text(head)) is not None


def read(path: Path) -> Result:
    try:
        with path.open("rb") as file:
            raw = file.read(_READ_UNSEEN)
            if len(raw) == _READ_UNSEEN and not begins_as_ours(raw[:1024]):
                raise _foreign(path)
            raw += file.read()
    except OSError as error:
        raise WrongCall(f"Cannot read {path}: {error.strerror}. Give a file that a result's save() wrote.") from error
    data = _parse(path, raw)
    if not isinstance(data, dict) or data.get("format") != FORMAT:
        raise _foreign(path)
    version, kind = data.get("version"), data.get("type")
    if type(version) is int and version > FORMAT_VERSION:
        raise WrongCall(
            f"{path} is from a newer ddp_notebook: its format is version {version}, and this release reads up to "
            f"version {FORMAT_VERSION}. Upgrade ddp_notebook to open it."
        )
    if type(version) is not int or version < 1 or not isinstance(kind, str) or kind not in _TYPES:
        raise WrongCall(f"{path} is damaged: it does not say its version and type. Save the result again.")
    try:
        return _json.decode(_TYPES[kind], data)
    except (ValueError, OverflowError) as error:
        raise WrongCall(f"{path} is damaged: {error}. Save the result again.") from error


def _parse(path: Path, raw: bytes) -> object:
    text = _text(raw)
    try:
        return json.loads(text, object_hook=_upgrade)
    except (ValueError, RecursionError) as error:
        if _OUR_HEAD.match(text) or _SHORTEST_HEAD.startswith("".join(text[:200].split())):
            state = "truncated or damaged" if text.strip() else "empty, so it was truncated or never written"
            raise WrongCall(f"{path} is {state} ({error}). Copy or save it again.") from error
        raise _foreign(path) from error


def _upgrade(fields: dict[str, Any]) -> dict[str, Any]:
    """Release 0.1 saved a finding's errors only inside its message, and counted no steps.

    Release 0.2 saved such a trial again with 0 steps for each rank, and `_is_counted` false.
    """
    if fields.get("_is_counted") is False and isinstance(fields.get("ranks"), list):
        fields["ranks"] = [rank | {"steps_taken": None} if isinstance(rank, dict) else rank for rank in fields["ranks"]]
    if "errors" not in fields and "severity" in fields and isinstance(message := fields.get("message"), str):
        fields["errors"] = re.findall(" fails with (.*)", message)
    return fields


def _text(raw: bytes) -> str:
    return raw.decode(json.detect_encoding(raw), errors="replace")


def _foreign(path: Path) -> WrongCall:
    return WrongCall(
        f"{path} is a foreign file: neither a ddp_notebook result, nor a Flight Recorder dump, nor a log that "
        "shows a rank or a failure. Name one of those, or end a log's name with .log."
    )
