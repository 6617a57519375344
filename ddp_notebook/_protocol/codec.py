"""Events as lines of JSON. msgspec codes them, and `json` the few with a NaN or a lone surrogate, which it cannot."""

import functools
import json
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from ddp_notebook._protocol.events import Event, Frequent, Unknown


def _plain(value: object) -> object:
    """The user's names and numbers may be of a subclass, as NumPy's are."""
    return str.__str__(value) if isinstance(value, str) else float(value) if isinstance(value, float) else int(value)  # type: ignore[call-overload]


_encode = msgspec.json.Encoder(enc_hook=_plain).encode


def to_line(event: Event) -> bytes:
    try:
        if b"null" not in (line := _encode(event)):  # which is also what it makes of a NaN
            return line + b"\n"
    except UnicodeEncodeError:
        pass
    return json.dumps(msgspec.to_builtins(event, enc_hook=_plain), separators=(",", ":")).encode() + b"\n"


def to_lines(events: Sequence[Event]) -> bytes:
    return b"".join(map(to_line, events))


def start_of(kind: type[Event]) -> bytes:
    """How the line of each such event begins."""
    return f'{{"event":"{kind.__struct_config__.tag}"'.encode()


def from_line(line: bytes) -> Event:
    """Raises ValueError for anything that no release's `to_line` would write."""
    try:
        return _decoder().decode(line)
    except msgspec.DecodeError:
        return from_fields(json.loads(line))


def from_fields(fields: Any, *, strict: bool = True) -> Event:
    tag = fields.get("event") if isinstance(fields, dict) else None
    if not isinstance(tag, str) or not tag.isidentifier():
        raise ValueError("it is not an event")
    kind = next((kind for kind in kinds() if kind.__struct_config__.tag == tag), None)
    try:
        return msgspec.convert(fields, kind, strict=strict) if kind else Unknown(tag)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def kinds(base: type[Event] = Event) -> Iterator[type[Event]]:
    for kind in base.__subclasses__():
        yield from kinds(kind) if kind is Frequent else (kind,)


@functools.cache
def _decoder() -> "msgspec.json.Decoder[Event]":
    """It refuses two events with one tag. One that is defined later takes the slower way."""
    return msgspec.json.Decoder(functools.reduce(operator.or_, kinds()))
