"""Reads the events of recordings of versions 1 and 2: `["Tag", {fields}]`, with channels and terms as text."""

import functools
import json
import re
from typing import Any

from ddp_notebook._protocol import codec
from ddp_notebook._protocol.channels import Runs, ranks_in
from ddp_notebook._protocol.events import Event

LAST = 2
_CHANNEL = re.compile(
    r"(?:(?P<kind>any|model|pair) (?:(?P<source>\d+)>(?P<destination>\d+)#(?P<tag>-?\d+) )?)?"
    r"(?:(?:default|(?P<word>group|new_group) (?P<group>.*))\.(?P<generation>\d+)|spawned)@(?P<members>.*)"
)


def from_line(line: bytes) -> Event:
    match json.loads(line):
        case [str(tag), dict(fields)]:
            upgraded = {"call_id" if key == "meeting" else key: _upgrade(key, value) for key, value in fields.items()}
            return codec.from_fields(upgraded | {"event": tag}, strict=False)  # NaN and infinities were text
    raise ValueError("it is not an event")


def _upgrade(key: str, value: Any) -> Any:
    match key, value:
        case "channel", str():
            return _channel(value)
        case "model" | "meeting" | "blocked", [str(channel), number]:
            return _channel(channel), number
        case "terms", str():
            return _terms(value)
    return value


@functools.lru_cache(maxsize=4096)
def _channel(text: str) -> dict[str, Any]:
    if not (parts := _CHANNEL.fullmatch(text)):
        raise ValueError(f"{text[:40]!r} is not a channel")
    return {
        "kind": parts["kind"] or parts["word"] or ("group" if parts["generation"] else "spawned"),
        "runs": _runs(parts["members"]),
        "group": parts["group"],
        "generation": parts["generation"] or 0,
        "ends": (parts["source"] or 0, parts["destination"] or 0),
        "tag": parts["tag"] or 0,
    }


def _terms(text: str) -> dict[str, Any]:
    if text[:1].isdigit() and "elements" not in text:
        return {"members": ranks_in(_runs(text))}
    terms: dict[str, Any] = {"dtypes": []}
    for term in text.split(", ") if text else ():
        match term.split():
            case [number, "elements" as field] | ["root" as field, number]:
                terms[field] = number
            case [word] if word.isupper():
                terms["reduction"] = word
            case [word]:
                terms["dtypes"].append(word)
            case _:
                raise ValueError(f"{term[:40]!r} is no term of a collective")
    return terms


def _runs(text: str) -> Runs:
    return tuple((int(first), int(last or first)) for first, _, last in (r.partition("-") for r in text.split(", ")))
