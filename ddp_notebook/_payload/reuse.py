"""Sends live ranks only what they lack, so that what they got for one cell is the same object in the next."""

import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ddp_notebook._code import sources
from ddp_notebook._payload.fingerprints import TRAINED


@dataclass(frozen=True)
class OnRank:
    """What a rank has already."""

    names: frozenset[str]
    tokens: Mapping[int, int]  # by the id of the notebook's object
    notebook: dict[str, Any] = field(compare=False)


class Reuse:
    """Follows one pickling."""

    def __init__(self, on_rank: OnRank) -> None:
        self._on_rank, self._named = on_rank, set(map(id, list(on_rank.notebook.values())))
        self.objects: list[object] = []  # that get the next tokens
        self.names: set[str] = set()  # that the notebook's functions read, and that its definitions have

    def reduce(self, obj: object) -> Any:
        """None for what is to be sent."""
        if id(obj) in self._on_rank.tokens:
            return _received, (self._on_rank.tokens[id(obj)],)
        kind = type(obj)
        # A model's parts count wherever they sit, since a later optimizer must hold the very same parameters.
        if (id(obj) in self._named or issubclass(kind, TRAINED)) and not issubclass(kind, types.ModuleType):
            self.objects.append(obj)
        return _reduce_reloaded(obj) if issubclass(kind, (type, types.FunctionType)) else None

    def bind(self, function: types.FunctionType, reduced: Any) -> Any:
        """A function of the notebook's gets the rank's variables as its globals."""
        match reduced:
            case (make, (code, _, *others), (_, {"__globals__": dict(sent)}) as state, *rest):
                if function.__globals__ is self._on_rank.notebook:
                    self.names.update(sent)
                    for name in self._on_rank.names.intersection(sent):
                        del sent[name]
                    return make, (code, _RanksVariables(), *others), state, *rest
        return reduced

    def may_name(self, name: str, definition: object) -> bool:
        if is_current := self._on_rank.notebook.get(name) is definition:
            self.names.add(name)
        return is_current and name not in self._on_rank.names


def _reduce_reloaded(definition: Any) -> Any:
    """Autoreload patches the old function or class, which no name leads to any more. A copy would miss later edits."""
    module = sys.modules.get(definition.__module__) if definition.__module__ not in sources.MAIN_MODULES else None
    current = getattr(module, "__dict__", {}).get(definition.__qualname__, definition)
    if current is definition or type(current) is not type(definition) or not is_users(module):
        return None
    is_its_successor = isinstance(current, type) or current.__code__ is definition.__code__
    return (getattr, (module, definition.__qualname__)) if is_its_successor else None


def is_users(module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is types.ModuleType else None
    return isinstance(file, str) and file.endswith(".py") and sources.is_users(file)


class _RanksVariables:
    def __reduce__(self) -> tuple[Any, ...]:
        return variables, ()


def variables() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


class Received:
    """In a rank. It keeps objects alive only between cells, while the kernel may count on them."""

    def __init__(self) -> None:
        self._weak: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._tokens: set[int] = set()
        self.held: dict[int, object] = {}

    def add(self, first_token: int, objects: Iterable[object]) -> None:
        for token, obj in enumerate(objects, first_token):
            self._tokens.add(token)
            if type(obj).__weakrefoffset__:
                self._weak[token] = obj

    def hold(self) -> tuple[int, ...]:
        """Returns the tokens of what has been freed."""
        self.held = dict(self._weak)
        dropped, self._tokens = self._tokens - self.held.keys(), set(self.held)
        return tuple(dropped)


received = Received()


def _received(token: int) -> object:
    return received.held[token]
