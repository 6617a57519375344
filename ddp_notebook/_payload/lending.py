"""Sends live ranks only what they lack, so that what they got for one cell is the same object in the next."""

import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

# Wherever they sit, since an optimizer that comes later must hold the very parameters of a model that came earlier.
_ALWAYS_TRACKED = (torch.nn.Parameter, torch.nn.Module, torch.optim.Optimizer)


@dataclass(frozen=True)
class Terms:
    """What the ranks have already."""

    notebook: dict[str, Any]
    withheld: frozenset[str]  # names
    tokens: Mapping[int, int]  # by the id of the notebook's object


class Loan:
    """Follows one pickling."""

    def __init__(self, terms: Terms) -> None:
        self._terms, self._named = terms, set(map(id, list(terms.notebook.values())))
        self.objects: list[object] = []  # that get the next tokens
        self.names: set[str] = set()  # that travel with the notebook's functions and classes

    def reduce(self, obj: object) -> Any:
        """None for what is to be sent."""
        if id(obj) in self._terms.tokens:
            return _received, (self._terms.tokens[id(obj)],)
        kind = type(obj)
        if (id(obj) in self._named or issubclass(kind, _ALWAYS_TRACKED)) and not issubclass(kind, types.ModuleType):
            self.objects.append(obj)
        return None

    def bind(self, function: types.FunctionType, reduced: Any) -> Any:
        """A function of the notebook's gets the rank's variables as its globals."""
        match reduced:
            case (make, (code, _, *others), (_, {"__globals__": dict(sent)}) as state, *rest):
                if function.__globals__ is self._terms.notebook:
                    for name in self._terms.withheld.intersection(sent):
                        del sent[name]
                    self.names.update(sent)
                    return make, (code, _RanksVariables(), *others), state, *rest
        return reduced

    def may_name(self, name: str, definition: object) -> bool:
        if is_free := name not in self._terms.withheld and self._terms.notebook.get(name) is definition:
            self.names.add(name)
        return is_free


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
