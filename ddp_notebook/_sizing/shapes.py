"""What an operator would give, asked of its meta kernel once for each form of its arguments."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, cast

import torch
from torch.utils import flop_counter

from ddp_notebook._internals import names
from ddp_notebook._pretend_gpus.operations import tensors_in, with_tensors
from ddp_notebook._sizing import hollow

_MOST_KEPT = 50_000
_OF_BOOLEANS = ("any", "all", "sum", "_to_copy", "clone")


class Form(NamedTuple):
    """Of a tensor that an operator gives. Its tensor arguments are numbered in the order of `tensors_in`."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    size: int  # of its storage
    argument: int | None  # that it is
    base: int | None  # the argument of which it is a view
    offset: int  # from the start of that


class Prediction(NamedTuple):
    result: Any  # with a `Form` in place of each tensor
    is_large: bool
    is_view: bool
    resized: tuple[Form, ...]  # arguments given as `out`
    operations: int  # floating-point


_known: dict[Hashable, Prediction] = {}
_fills: dict[Hashable, bool] = {}


def key_of(value: Any, tensors: list[torch.Tensor]) -> Hashable:
    """It also gathers the tensors, in the order of `tensors_in`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return value.dtype, value.shape, value.stride() if value.layout == torch.strided else None
    if isinstance(value, (list, tuple)):
        return tuple([key_of(item, tensors) for item in value])
    return cast(Hashable, (type(value), value))


def predict(operator: Any, key: Hashable, args: Any, kwargs: dict[str, Any]) -> Prediction:
    if key not in _known:
        if len(_known) > _MOST_KEPT:
            _known.clear()
        _known[key] = _ask(operator, args, kwargs)
    return _known[key]


def fill_of(operator: Any, key: Hashable, args: Any, kwargs: dict[str, Any], fill: Callable[[Any], bool]) -> bool:
    """What a test such as `isnan(x).any()` gives, found on one element of each tensor."""
    if torch.Tag.pointwise not in operator.tags and operator.overloadpacket.__name__ not in _OF_BOOLEANS:
        return True
    key = key, *map(fill, tensors_in((args, kwargs)))
    if key not in _fills:
        _fills[key] = True
        args, kwargs = with_tensors((args, kwargs), lambda t: torch.full([1] * t.dim(), fill(t), dtype=t.dtype))
        with contextlib.suppress(RuntimeError):  # the CPU has no kernel for this dtype
            _fills[key] = bool(operator(*args, **kwargs).any())
    return _fills[key]


def argument(operator: Any, args: Any, kwargs: dict[str, Any], name: str, otherwise: object) -> Any:
    for number, parameter in enumerate(names.OPERATOR_SCHEMA.of(operator).arguments):
        if parameter.name == name:
            return args[number] if number < len(args) else kwargs.get(name, parameter.default_value)
    return otherwise


def with_forms(result: Any, change: Callable[[Form], Any]) -> Any:
    if isinstance(result, Form):
        return change(result)
    return type(result)([with_forms(item, change) for item in result]) if type(result) in (list, tuple) else result


def _ask(operator: Any, args: Any, kwargs: dict[str, Any]) -> Prediction:
    args, kwargs = with_tensors((args, kwargs), _on_meta)
    given = list(tensors_in((args, kwargs)))
    shapes, numbers = [each.shape for each in given], {id(each): number for number, each in enumerate(given)}
    result = operator(*args, **kwargs | ({"device": "meta"} if _takes_a_device(operator) else {}))
    made = [each for each in tensors_in(result) if id(each) not in numbers]
    bases = {id(each.untyped_storage()): number for number, each in enumerate(given)}

    def form(tensor: Any) -> Any:
        memory = tensor.untyped_storage()
        source = numbers.get(id(tensor)), bases.get(id(memory)), tensor.storage_offset()
        return Form(tensor.dtype, tensor.shape, tensor.stride(), memory.nbytes(), *source)

    resized = [each for each, shape in zip(given, shapes, strict=True) if each.shape != shape]
    return Prediction(
        with_tensors(result, form),
        any(hollow.is_large(each.dtype, each.numel()) for each in (*made, *resized)),
        any(id(each.untyped_storage()) in bases for each in made),
        tuple(map(form, resized)),
        _operations(operator, args, kwargs, result),
    )


def _operations(operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    name, count = operator.overloadpacket.__name__, flop_counter.flop_registry.get(operator.overloadpacket)
    if not (count := count or (_grouped_products if name.endswith("_grouped_mm") else None)):
        return 0
    if "scaled_dot_product" in name:  # up to torch 2.11, the formula refuses keys that several heads share
        heads = args[0].size(1)
        args = with_tensors(args, lambda t: t[:, :1].expand(-1, heads, -1, -1) if t.dim() == 4 else t)
    is_causal = argument(operator, args, kwargs, "is_causal", False)  # half of the scores are never computed
    return int(count(*args, **kwargs, out_val=result)) // (1 + bool(is_causal))


def _grouped_products(left: torch.Tensor, right: torch.Tensor, *_: Any, out_val: torch.Tensor, **__: Any) -> int:
    """As experts make them. Where both are matrices, the groups share out the dimension that is summed over."""
    is_shared_out = left.dim() == right.dim() == 2
    return 2 * left.size(-1) * (out_val.shape[-2:].numel() if is_shared_out else out_val.numel())


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


@functools.cache
def _takes_a_device(operator: Any) -> bool:
    return any(each.name == "device" and each.kwarg_only for each in names.OPERATOR_SCHEMA.of(operator).arguments)
