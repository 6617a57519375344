"""What a trial can run: a function, a Trainer's method, a module with its batch, a cell or a script."""

import contextlib
import dataclasses
import functools
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import tokenize
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ddp_notebook import _frameworks
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._payload.assignments import Assignment

FILLED_IN = ("rank", "local_rank", "world_size")


@dataclass(frozen=True)
class Call:
    """The content of a payload."""

    target: Any
    args: tuple[Any, ...] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    assignments: tuple[Assignment, ...] = ()

    @property
    def title(self) -> str:
        target = self.target
        while isinstance(target, functools.partial):
            target = target.func
        if isinstance(target, (Script, Cell)):
            return (target.module or os.path.basename(target.path)) if isinstance(target, Script) else "the cell"
        if inspect.ismethod(target):
            return f"{type(target.__self__).__name__}.{target.__name__}"
        return target.__name__ if inspect.isroutine(target) or inspect.isclass(target) else type(target).__name__

    def parts(self) -> Iterator[tuple[str, object]]:
        """What is shipped, under the names that the paths of its culprits start with."""
        target = self.target
        if isinstance(target, torch.nn.Module):
            yield "model", target
        elif isinstance(target, Cell):
            yield from target.variables.items()
        elif inspect.ismethod(target):
            is_trainer = isinstance(target.__self__, _frameworks.process_bound_types())
            yield ("trainer", target.__self__) if is_trainer else ("target", target)
        else:
            is_named = inspect.isfunction(target) and target.__name__.isidentifier()
            yield target.__name__ if is_named else "target", target
        yield from (("args", self.args), ("kwargs", self.kwargs))


@dataclass(frozen=True)
class Script:
    path: str
    text: str
    module: str = ""  # its name, when it is run as by `python -m`

    @classmethod
    def read(cls, path: Path) -> "Script":
        try:
            with tokenize.open(path) as file:
                return cls(os.path.abspath(path), file.read())
        except (OSError, SyntaxError, UnicodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else "it is not Python source"
            raise WrongCall(f"Cannot run {path}: {reason}. Give the path of a Python script.") from error

    @classmethod
    def find(cls, module: str) -> "Script":
        """Nothing is imported to find it."""
        spec = _find(module) if all(part.isidentifier() for part in module.split(".")) else None
        if spec is not None and spec.submodule_search_locations is not None:
            spec = _find(f"{module}.__main__")
            if spec is None:
                raise WrongCall(f"Cannot run -m {module}: it is a package with no __main__.py. Name a module in it.")
        if spec is None or not spec.origin:
            hint = " Leave out -m to run a file." if module.endswith(".py") else ""
            raise WrongCall(f"Cannot run -m {module}: no such module is in this folder or on sys.path.{hint}")
        return dataclasses.replace(cls.read(Path(spec.origin)), module=spec.name)

    def __call__(self, *argv: str, name: str = "__main__") -> None:
        sources.adopt_cells({self.path: (self.path, self.text)})
        sys.argv = [self.path, *argv]
        sys.path.insert(0, os.getcwd() if self.module else os.path.dirname(self.path))
        main = sys.modules["__main__"]
        main.__file__, main.__name__ = self.path, name
        if self.module:
            main.__spec__, main.__package__ = importlib.util.find_spec(self.module), self.module.rpartition(".")[0]
        exec(compile(self.text, self.path, "exec", dont_inherit=True), vars(main))


def _find(module: str) -> importlib.machinery.ModuleSpec | None:
    top, *below = module.split(".")
    spec = importlib.machinery.PathFinder.find_spec(top, [os.getcwd(), *sys.path])
    if spec is None or spec.origin is None:  # an editable install has a finder of its own
        with contextlib.suppress(ImportError, ValueError):
            installed = importlib.util.find_spec(top)
            spec = installed if installed and installed.origin else spec
    name = top
    for part in below:
        # By its last part alone, since a namespace package would look for its parent in sys.modules.
        folders = list(spec.submodule_search_locations or ()) if spec else []
        spec, name = importlib.machinery.PathFinder.find_spec(part, folders), f"{name}.{part}"
    if spec is not None:
        spec.name = name
    return spec


@dataclass(frozen=True)
class Cell:
    """A cell's body, with the notebook variables that it uses."""

    statements: types.CodeType
    last_expression: types.CodeType
    variables: Mapping[str, Any]
    neighbour: types.FunctionType  # its globals are those of the notebook's other functions, in a rank too
    own: frozenset[str] = frozenset()  # the names that it sets, and does not itself read before

    def __call__(self, rank: int, local_rank: int, world_size: int) -> Any:
        namespace = self.neighbour.__globals__
        namespace.update(self.variables, rank=rank, local_rank=local_rank, world_size=world_size)
        sys.modules["__main__"].__getattr__ = _looking_in(namespace)  # type: ignore[method-assign]
        exec(self.statements, namespace)
        return eval(self.last_expression, namespace)


def fill_in(
    parameters: Sequence[tuple[str, int]], args: tuple[Any, ...], kwargs: Mapping[str, Any], values: Mapping[str, int]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments for a target: `values` for the parameters of those names, `args` and `kwargs` for the rest."""
    given, positional, named = list(args), [], dict(kwargs)
    by_position = True
    for name, kind in parameters:
        if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD):
            continue
        by_position = by_position and kind != inspect.Parameter.KEYWORD_ONLY and name not in kwargs
        if name in values and name not in kwargs:
            if by_position:
                positional.append(values[name])
            else:
                named[name] = values[name]
        elif by_position and given:
            positional.append(given.pop(0))
        else:
            by_position = False
    return (*positional, *given), named


def _looking_in(namespace: dict[str, Any]) -> Callable[[str], Any]:
    """Lets plain pickle find in `__main__` what the cell defines."""

    def look_up(name: str) -> Any:
        if name not in namespace or name.startswith("__"):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return namespace[name]

    return look_up
