"""Looks up a name that belongs to another package, which any of its releases may take away."""

import functools
import importlib
from collections.abc import Callable
from typing import Any

_NOTHING: Any = object()
_complaints: list[str] = []
_complain: Callable[[str], object] = _complaints.append


class MissingName(Exception):
    """It is our limit, and never the user's fault."""


class Name:
    """`module:Class.attribute`. Where `on_instances`, the class does not show it, and it is read with `of`.

    With a `spare`, the package gets by without the name, and says so. An `optional` one is missing from some of the
    supported versions, so nothing is said.
    """

    def __init__(
        self, path: str, serves: str = "", *, spare: Any = _NOTHING, optional: bool = False, on_instances: bool = False
    ) -> None:
        self.module, _, self.dotted = path.partition(":")
        self.serves, self.optional, self.on_instances = serves, optional, on_instances
        self.attribute, self._spare = self.dotted.rpartition(".")[2], spare

    def __repr__(self) -> str:
        return f"{self.module}.{self.dotted}"

    @property
    def owner(self) -> Any:
        """None if it is gone too."""
        try:
            return functools.reduce(getattr, self.dotted.split(".")[:-1], importlib.import_module(self.module))
        except (AttributeError, ImportError):
            return None

    @property
    def is_there(self) -> bool:
        return (owner := self.owner) is not None and hasattr(owner, self.attribute)

    @functools.cached_property
    def value(self) -> Any:
        """As it was when it was first asked for."""
        return self.read()

    def read(self) -> Any:
        return getattr(self.owner, self.attribute) if self.is_there else self._do_without()

    def of(self, instance: object) -> Any:
        found = getattr(instance, self.attribute, _NOTHING)
        return self._do_without() if found is _NOTHING else found

    def put(self, instance: object, value: object) -> None:
        """In place of the value that the instance has."""
        if hasattr(instance, self.attribute):
            setattr(instance, self.attribute, value)
        else:
            self._do_without()

    def require(self) -> None:
        if not self.is_there:
            raise MissingName(self._complaint)

    def report_missing(self) -> None:
        if not self.optional:
            _complain(f"{self._complaint[0].upper()}{self._complaint[1:]}.")

    @property
    def _complaint(self) -> str:
        need = f" for {self.serves}" if self.serves else ""
        return f"this version of {self.module.partition('.')[0]} has no {self}, which ddp_notebook needs{need}"

    def _do_without(self) -> Any:
        if self._spare is _NOTHING:
            raise MissingName(self._complaint)
        self.report_missing()
        return self._spare


def report_to(complain: Callable[[str], object]) -> None:
    """It is told of each name that was done without, also of those before this call."""
    global _complain
    _complain = complain
    for complaint in _complaints:
        complain(complaint)
