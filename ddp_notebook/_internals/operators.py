"""Puts Python in front of torch's operators. Every collective passes through c10d's, those that C++ makes too."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, torch_compiler

Observer = Callable[[dict[str, Any], Callable[..., Any]], Any]
_observers: dict[str, list[Observer]] = {}


def pass_through(operator: Any, around: Callable[..., Any]) -> None:
    """Its calls become `around(proceed, *args, **kwargs)`.

    No tensor carries the BackendSelect key, and these operators leave it free, so this displaces no kernel.
    """
    below = names.KEYS_AFTER.value(torch.DispatchKey.BackendSelect)

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return around(functools.partial(operator.redispatch, keys & below), *args, **kwargs)

    kernel = torch_compiler.skip_with_callees(kernel)
    _library(operator.namespace).impl(operator, kernel, "BackendSelect", with_keyset=True)


def intercept(name: str, observer: Observer) -> None:
    """Routes a c10d operator, if torch has it, through `observer(arguments, proceed)`.

    `proceed` takes changed arguments by name. A later observer is called first.
    """
    if name not in collectives():
        return
    operator, parameters = collectives()[name]
    observers = _observers.setdefault(name, [])
    observers.append(observer)

    def proceed(backend: Callable[..., Any], arguments: dict[str, Any], left: int, **changed: Any) -> Any:
        if changed:  # they may lie on another device
            return _as_changed(operator, arguments | changed)
        if left:
            return observers[left - 1](arguments, functools.partial(proceed, backend, arguments, left - 1))
        return backend(*arguments.values())

    def around(backend: Callable[..., Any], *args: Any) -> Any:
        arguments = dict(zip(parameters, args, strict=False))
        return observers[-1](arguments, functools.partial(proceed, backend, arguments, len(observers) - 1))

    if len(observers) == 1:
        pass_through(operator, around)


@functools.cache
def collectives() -> dict[str, tuple[Any, list[str]]]:
    """By name, all of c10d's operators that take a process group, each with its parameters' names."""
    found = {}
    for namespace, _, full in (name.partition("::") for name in names.ALL_OPERATORS.value()):
        if namespace == "c10d":
            name, _, overload = full.partition(".")
            operator = getattr(getattr(torch.ops.c10d, name), overload or "default")
            parameters = names.OPERATOR_SCHEMA.of(operator).arguments
            if any("ProcessGroup" in str(parameter.type) for parameter in parameters):
                found[full] = operator, [parameter.name for parameter in parameters]
    return found


def _as_changed(operator: Any, arguments: dict[str, Any]) -> Any:
    first = next(value for value in arguments.values() if not isinstance(value, list) or value)
    while isinstance(first, list):
        first = first[0]
    keys = torch.DispatchKeySet(torch.DispatchKey.CUDA if first.is_cuda else torch.DispatchKey.CPU)
    return operator.redispatch(keys, *arguments.values())


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    """A registration lasts as long as its Library."""
    return torch.library.Library(namespace, "IMPL")
