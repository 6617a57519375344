"""Puts a function of ours around someone else's, for the rest of the process's life."""

import functools
from collections.abc import Callable
from typing import Any

Seam = tuple[Any, str]  # an attribute that is wrapped: its owner and its name


def wrap(seam: Seam, around: Callable[..., Any], finish: Callable[[Any], Any] = lambda wrapper: wrapper) -> Any:
    """Calls to the attribute become `around(original, *args, **kwargs)`. Returns what now stands there."""
    owner, name = seam
    original = getattr(owner, name)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    setattr(owner, name, wrapped := functools.wraps(original)(finish(wrapper)))
    return wrapped


def replace(modules: tuple[Any, ...], /, **replacements: object) -> None:
    """In each of `modules` that has such a name. Which of them do depends on the version."""
    for module in modules:
        for name in replacements.keys() & vars(module).keys():
            setattr(module, name, replacements[name])
