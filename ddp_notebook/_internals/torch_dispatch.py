"""Dispatch modes, and the kernels of operators."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ddp_notebook._internals import names

_IMPLICIT = "CompositeImplicitAutograd"
_COMPOSITE = (_IMPLICIT, "CompositeExplicitAutograd")


def enter(mode: object) -> None:
    """For this thread, with no end."""
    names.PUSH_DISPATCH_MODE.value(mode)


@contextlib.contextmanager
def inside(mode: object) -> Iterator[None]:
    """Unlike the mode's own `with`, it keeps no state that threads share."""
    enter(mode)
    try:
        yield
    finally:
        names.POP_DISPATCH_MODE.value(None)


def without_modes() -> contextlib.AbstractContextManager[Any]:
    return names.WITHOUT_DISPATCH.value()  # type: ignore[no-any-return]


def is_faking() -> bool:
    return names.DISPATCH_MODE_OF.value(names.FAKE_MODE.value) is not None


def accumulating_leaf() -> torch.Tensor | None:
    """The one that autograd is giving its gradient."""
    return getattr(names.AUTOGRAD_NODE.value(), "variable", None)


def is_implicit(operator: Any) -> bool:
    """Whether it is only ever the operators that it calls."""
    return _has(operator, _IMPLICIT) and not _has(operator, "CPU") and not _has(operator, "CUDA")


def is_composite(operator: Any) -> bool:
    return any(_has(operator, key) for key in _COMPOSITE)


def run_composite(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    key = next(key for key in _COMPOSITE if _has(operator, key))
    return names.RUN_KERNEL.of(operator)(getattr(torch.DispatchKey, key), *args, **kwargs)


def replace_composite(operator: Any, kernel: Callable[..., Any]) -> None:
    """For tensors of the CPU, below autocast and above autograd. `run_composite` is torch's own."""
    _library().impl(operator, kernel, "AutogradCPU")


def allows_tf32(*, is_convolution: bool) -> bool:
    """From torch 2.9, reading the older flag raises once the newer one has been set."""
    backends = torch.backends
    flags = getattr(backends.cudnn, "conv", backends.cudnn) if is_convolution else backends.cuda.matmul
    return bool(flags.fp32_precision == "tf32" if hasattr(flags, "fp32_precision") else flags.allow_tf32)


@functools.cache
def _has(operator: Any, key: str) -> bool:
    return bool(names.HAS_OWN_KERNEL.value(operator.name(), key))


@functools.cache
def _library() -> torch.library.Library:
    return torch.library.Library("aten", "IMPL")
