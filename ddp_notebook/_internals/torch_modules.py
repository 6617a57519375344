"""The private names behind watching layers: a module's call, the compiler's start, modes, graphs and random draws."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import nn

from ddp_notebook._internals import torch_distributed, wrapping

CLIPPING: wrapping.Seam = (nn.utils.clip_grad, "_clip_grads_with_norm_")
_CALL = "_call_impl"
_MEAN, _SUM = 1, 2
_DRAWS = (("normal_", "default"), ("uniform_", "default"), ("bernoulli_", "Tensor"))
_draw_libraries: list[torch.library.Library] = []  # a registration lasts as long as its Library


class Calls:
    """While it is on, each module's call becomes `around(original, module, args, kwargs)`."""

    def __init__(self, around: Callable[..., Any]) -> None:
        original = self._original = getattr(nn.Module, _CALL)

        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not self.is_on:
                return original(module, *args, **kwargs)
            return around(original, module, args, kwargs)

        self._call, self.is_on = functools.wraps(original)(call), False
        for function in (call, around):
            never_compile(function)

    def turn(self, *, on: bool) -> None:
        self.is_on = on
        if getattr(nn.Module, _CALL) in (self._call, self._original):  # or someone has wrapped it since
            setattr(nn.Module, _CALL, self._call if on else self._original)


def never_compile(function: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike `untraced`, it leaves what the function calls to the compiler."""
    from torch._dynamo.eval_frame import skip_code

    skip_code(function.__code__)
    return function


def before_compiling(callback: Callable[[], None]) -> None:
    from torch._dynamo import convert_frame

    def compile_frame(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        callback()
        return original(*args, **kwargs)

    wrapping.wrap((convert_frame, "_compile"), compile_frame)


def is_transformed() -> bool:
    """Whether a tracer, a dispatch mode or `torch.func` would take in an operation of ours."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )


def function_modes() -> list[object]:
    return list(torch.overrides._get_current_function_mode_stack())


def own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its parameters and buffers, without those of its children."""
    return {name: tensor for name, tensor in (module._parameters | module._buffers).items() if tensor is not None}


def members(module: nn.Module) -> dict[str, Any]:
    """What its attributes are, without running its `__getattr__` or a property."""
    own = vars(module)
    return own | own.get("_parameters", {}) | own.get("_buffers", {}) | own.get("_modules", {})  # type: ignore[no-any-return]


def saved_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    unsaved = module._non_persistent_buffers_set
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None and name not in unsaved}


def children(module: nn.Module) -> list[nn.Module]:
    """Also for one whose constructor has not run."""
    held = vars(module).get("_modules")
    return [child for child in held.values() if child is not None] if hasattr(held, "values") and held else []


def is_built(module: nn.Module) -> bool:
    return "_parameters" in vars(module)


def reduction_of(node: Any) -> tuple[Literal["sum", "mean"], float] | None:
    """For a node that makes one number of many: how, and over how many items if it knows."""
    name, code = node.name(), getattr(node, "_saved_reduction", 0)
    if code == _MEAN or name.startswith("MeanB"):
        count = getattr(node, "_saved_total_weight", None)
        return "mean", float(getattr(node, "_saved_self_sym_numel", 0) if count is None else count)
    return ("sum", 0.0) if code == _SUM or name.startswith("SumB") else None


def constant_of(node: Any) -> float:
    """The number by which a node multiplies or divides, or 0."""
    is_second = len(node.next_functions) < 2 or node.next_functions[1][0] is None
    other = node._saved_other if is_second else node._saved_self if node.name().startswith("Mul") else None
    return 0.0 if other is None or (isinstance(other, torch.Tensor) and other.numel() != 1) else float(other)


def hear_draws(on_draw: Callable[[torch.Tensor], object]) -> None:
    """Of noise and masks that come from a default generator. Dropout, integers and permutations take other ways."""
    library = torch.library.Library("aten", "IMPL")
    _draw_libraries.append(library)
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)

    def register(operator: Any) -> None:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            drawn = operator.redispatch(keys & below, *args, **kwargs)
            if kwargs.get("generator") is None:
                on_draw(drawn)
            return drawn

        library.impl(operator, torch_distributed.untraced_callback(kernel), "BackendSelect", with_keyset=True)

    for name, overload in _DRAWS:
        register(getattr(getattr(torch.ops.aten, name), overload))
