"""The call that produced a result, described so that it can be reproduced. It keeps no object alive."""

import contextlib
import inspect
import os
import secrets
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Form = Literal["expression", "call", "cell", "script"]
THIS_PROCESS = secrets.token_hex(8)
_LITERALS = (str, int, float, bool, type(None))
_MOST_ITEMS, _MOST_DEPTH, _LONGEST_LITERAL = 64, 4, 10_000


@dataclass(frozen=True)
class Mention:
    """Enough of an object to find the variable that holds it, or to write it out."""

    identity: int
    bases: tuple[str, ...]  # its class and that one's bases, each by module and name
    literal: str = ""
    owner: "Mention | None" = None  # of a bound method, whose name is `method`
    method: str = ""
    items: "tuple[Mention, ...] | None" = None  # of a short tuple or list
    _alive: Any = field(default=None, compare=False, repr=False)

    @classmethod
    def of(cls, value: Any, depth: int = _MOST_DEPTH) -> "Mention":
        kind, alive = type(value), None
        with contextlib.suppress(TypeError):
            alive = weakref.ref(value)
        is_short = kind in (tuple, list) and len(value) <= _MOST_ITEMS and depth > 0
        is_method = kind is type(cls.of)
        return cls(
            id(value),
            bases_of(kind),
            _literal(value),
            cls.of(value.__self__, depth) if is_method else None,
            getattr(value, "__name__", "") if is_method else "",
            tuple(cls.of(item, depth - 1) for item in value) if is_short else None,
            alive,
        )

    @property
    def type_name(self) -> str:
        return self.bases[0].rpartition(".")[2]

    def means(self, value: object) -> bool:
        if self._alive is not None:
            return value is not None and self._alive() is value
        return id(value) == self.identity and type(value).__name__ == self.type_name

    def is_a(self, *kinds: type) -> bool:
        return any(f"{kind.__module__}.{kind.__name__}" in self.bases for kind in kinds)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_alive": None}


@dataclass(frozen=True)
class Origin:
    target: Mention  # the checked object, or what a trial ran
    args: tuple[Mention, ...] = ()
    kwargs: Mapping[str, Mention] = field(default_factory=dict)
    parameters: tuple[tuple[str, int], ...] = ()  # the target's, each with its kind
    script: str = ""  # its path
    module: str = ""  # its name, if it was run as one
    argv: tuple[str, ...] = ()
    source: str = ""  # what the user gave a magic; empty when they called the function
    form: Form = "expression"
    cell: int | None = None  # the execution count of the cell that made the call
    steps: int | None = None  # the options of that name
    resume_at: int | None = None  # the step after which a comparison resumed
    resumed: "Origin | None" = None  # the call with its `resume_args`
    earlier: tuple[str, ...] = ()  # the cells that live ranks had run to their end before this one
    process: tuple[str, int] = field(default_factory=lambda: (THIS_PROCESS, os.getpid()))

    @property
    def is_from_here(self) -> bool:
        """A pickled result may be loaded by a kernel whose history is another."""
        return self.process == (THIS_PROCESS, os.getpid())


@dataclass(frozen=True)
class Words:
    """Python expressions for a target and its arguments."""

    target: str
    args: Sequence[str]
    kwargs: Mapping[str, str]

    @property
    def arguments(self) -> str:
        """As they stand in a call."""
        named = (f"{k}={text}" if k.isidentifier() else f"**{{{k!r}: {text}}}" for k, text in self.kwargs.items())
        return ", ".join([*self.args, *named])


def bases_of(kind: type) -> tuple[str, ...]:
    return tuple(f"{base.__module__}.{base.__name__}" for base in kind.__mro__)


def parameters_of(target: Any) -> tuple[tuple[str, int], ...]:
    try:
        return tuple((name, int(each.kind)) for name, each in inspect.signature(target).parameters.items())
    except (TypeError, ValueError):  # some builtins have no signature
        return ()


def _literal(value: Any) -> str:
    is_long = (type(value) is str and len(value) > _LONGEST_LITERAL) or (
        type(value) is int and value.bit_length() > 4096
    )
    return repr(value) if type(value) in _LITERALS and not is_long else ""
