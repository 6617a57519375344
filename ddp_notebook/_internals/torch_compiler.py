"""Keeps torch.compile out of our code, and ours out of its graphs."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from ddp_notebook._internals import names
from ddp_notebook._internals.lookup import MissingName

F = TypeVar("F", bound=Callable[..., Any])


def disable(function: F) -> F:
    """A graph breaks at a call to it, and nothing that it calls is compiled. Outside a trace it costs one call."""
    disabled, is_traced = torch.compiler.disable(function), torch.compiler.is_dynamo_compiling

    @skip_with_callees
    def call(*args: Any, **kwargs: Any) -> Any:
        return disabled(*args, **kwargs) if is_traced() else function(*args, **kwargs)

    return cast(F, call)


def skip(function: F) -> F:
    """It is not compiled by itself, and what it calls is left to the compiler."""
    names.SKIP_CODE.value(function.__code__)
    return function


def skip_with_callees(function: F) -> F:
    """`disable` for a function that no graph holds. Its code is marked, so calls cost no more."""
    try:
        never = names.FRAME_ACTION.value.SKIP
        names.SET_FRAME_STRATEGY.value(function.__code__, names.FRAME_STRATEGY.value(never, never))
    except MissingName:
        return cast(F, torch.compiler.disable(function))
    return function


def disable_hook(function: Callable[..., None], on_left_out: Callable[[], None]) -> Callable[..., None]:
    """`disable` breaks the caller's graph, which fails under `fullgraph=True`. There the hook is left out instead."""
    disabled, direct = torch.compiler.disable(function), skip_with_callees(function)

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def is_left_out() -> bool:
        forbids_breaks = True
        with contextlib.suppress(MissingName):
            tracer = names.CURRENT_TRACER.value()
            forbids_breaks = bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
        if forbids_breaks:
            on_left_out()
        return forbids_breaks

    def hook(*args: Any) -> None:
        if not torch.compiler.is_dynamo_compiling():
            direct(*args)
        elif not is_left_out():
            disabled(*args)

    return skip(hook)  # so that it is only ever traced as a part of its caller
