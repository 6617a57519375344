"""Runs what the user asked for: a function, a Trainer's method, a module with its batch, a cell or a script."""

import contextlib
import dataclasses
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import tokenize
import types
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ddp_notebook import _frameworks
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import Finding
from ddp_notebook._frameworks.hugging_face import trainer as hugging_face_trainer
from ddp_notebook._frameworks.lightning import trainer as lightning_trainer
from ddp_notebook._probes.counting import Counter
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Found, ReplicaOutput
from ddp_notebook._protocol.wire import Launch
from ddp_notebook._results.origin import parameters_of

FILLED_IN = ("rank", "local_rank", "world_size")


@dataclass(frozen=True)
class Call:
    """The content of a payload."""

    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    default_dtype: torch.dtype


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


def expects_group(target: object, strategy: str) -> bool:
    """A script makes its own, as under torchrun. A function written for DDP needs one even when it runs alone."""
    if isinstance(target, Script):
        return False
    is_trainer = isinstance(getattr(target, "__self__", None), _frameworks.process_bound_types())
    return strategy == "ddp" or not (is_trainer or isinstance(target, torch.nn.Module))


def run(call: Call, shipped: tuple[object, ...], launch: Launch, device: torch.device, counter: Counter) -> Any:
    """`shipped` holds the frameworks' objects that came with the call."""
    from ddp_notebook._rank import strategies

    torch.set_default_dtype(call.default_dtype)
    if not torch.distributed.is_initialized() and launch.settings is not None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):  # frameworks would look for peers
            os.environ.pop(name, None)
    _adapt(shipped, launch, device)
    target, args, kwargs = call.target, call.args, dict(call.kwargs)
    trainer = counter.target = getattr(target, "__self__", None)
    if not isinstance(target, torch.nn.Module):
        args, kwargs = fill_in(parameters_of(target), args, kwargs, {name: _variable(name) for name in FILLED_IN})
    if launch.strategy != "ddp":
        value = strategies.run_one_process(
            target, args, kwargs, counter, strategy=launch.strategy, replicas=launch.nprocs, device=device, host=_Host()
        )
    else:
        value = strategies.run_ddp(target, args, kwargs, counter, device=device)
    if isinstance(target, Cell) and value is None:
        trainer = next((found for found in shipped if isinstance(found, _frameworks.trainers())), None)
    if isinstance(trainer, _frameworks.lightning_trainers()):
        return lightning_trainer.outcome(trainer) | {"result": value}
    if isinstance(trainer, _frameworks.hugging_face_trainers()):
        return hugging_face_trainer.outcome(trainer) | {"result": value}
    return value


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


def _variable(name: str) -> int:
    return int(os.environ.get(name.upper(), name == "world_size"))


def _looking_in(namespace: dict[str, Any]) -> Callable[[str], Any]:
    """Lets plain pickle find in `__main__` what the cell defines."""

    def look_up(name: str) -> Any:
        if name not in namespace or name.startswith("__"):
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return namespace[name]

    return look_up


def _adapt(shipped: tuple[object, ...], launch: Launch, device: torch.device) -> None:
    nodes = _variable("world_size") // launch.nprocs
    for found in shipped:
        if isinstance(found, _frameworks.hugging_face_arguments()):
            hugging_face_trainer.rebuild_arguments(found, device)
    for found in shipped:
        if isinstance(found, _frameworks.hugging_face_trainers()):
            hugging_face_trainer.join(found)
        elif isinstance(found, _frameworks.lightning_trainers()):
            if launch.strategy == "ddp":
                lightning_trainer.join(found, device, per_node=launch.nprocs, nodes=nodes)
            else:
                lightning_trainer.confine(found, device)


class _Host:
    def found(self, finding: Finding) -> None:
        outbox.send(Found(finding))

    def note(self, text: str) -> None:
        outbox.note(text)

    def write(self, replica: int, text: str) -> None:
        outbox.send(ReplicaOutput(replica, text))
