"""Ways to put something in the place of torch's own."""

import functools
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import patching

wrap = functools.partial(patching.wrap, below=True)  # so that probes see what the code calls


def nothing(*args: object, **kwargs: object) -> None:
    pass


def standing_for(original: type, make: Callable[..., Any]) -> type:
    """A class whose call is `make`, and which takes the instances of `original` for its own."""

    class Constructor(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return make(*args, **kwargs)

    return Constructor(original.__name__, (), {"__module__": "torch"})
