"""The function mode that every tensor operation passes through: it takes the GPUs out, and marks the results."""

import contextlib
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

import torch
from torch.overrides import TorchFunctionMode

from ddp_notebook._code import frames
from ddp_notebook._internals import names, torch_cuda
from ddp_notebook._pretend_gpus import marks, operations
from ddp_notebook._pretend_gpus.devices import CPU, Devices, named
from ddp_notebook._pretend_gpus.gaps import run_operation
from ddp_notebook._pretend_gpus.marks import Mark, OnCpu, OnGpu

How = Literal["default", "named", "loaded"]
Handler = Callable[[Any, Any, dict[str, Any]], Any]  # the function, its arguments, and those by name
# Given an operation's name, it may return a stand-in for it. That is told the GPU on which the operation runs.
Variant = Callable[[str], Callable[..., Any] | None]

_FRAMES_TO_AN_ORIGIN = 8
_SOMEWHERE_ON_THE_CPU = OnCpu()


class Pretence(TorchFunctionMode):
    def __init__(self, devices: Devices, note: Callable[[str], None], *, is_strict: bool) -> None:
        """Unless `is_strict`, the code chose the CPU for want of a GPU. Devices then mix freely, and GPU 0 gives the
        numbers that the CPU would."""
        self.devices, self.note, self.is_strict = devices, note, is_strict
        self.variants: list[Variant] = []
        self.on_arrival: Callable[[int, How], object] = lambda gpu, how: None
        self.on_left_behind: Callable[[frames.Place], object] = lambda origin: None  # before an error for a CPU tensor
        self._in_backward: OnGpu | None = None
        self._handlers: dict[object, Handler] = {}
        self._by_name: dict[str, Handler] = {
            **dict.fromkeys(operations.READS_NO_DEVICE, _untouched),
            **dict.fromkeys(("device", names.PARSE_TO.attribute), _naming_devices),
            **dict.fromkeys(("numpy", "__array__"), self._to_numpy),
            "get:device": lambda _, args, __: self.device_of(args[0]),
            "get:is_cuda": lambda _, args, __: self.device_of(args[0]).type == "cuda",
            "get:is_cpu": lambda _, args, __: self.device_of(args[0]).type == "cpu",
            "get_device": lambda _, args, __: -1 if (index := self.device_of(args[0]).index) is None else index,
            "cpu": lambda _, args, kwargs: self._move(args[0], CPU, **kwargs),
            "cuda": lambda _, args, kwargs: self._cuda(*args, **kwargs),
            "to": lambda _, args, kwargs: self._to(*args, **kwargs),
            "type_as": lambda _, args, kwargs: self._to(*args, *kwargs.values()),
            "type": self._type,
            "set_": self._set,
            "__repr__": self._show,
            "pin_memory": self._pin,
            names.PACK_SEQUENCES.attribute: self._pack,
            "is_pinned": lambda _, args, __: getattr(marks.of(args[0]), "is_pinned", False),
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        handler = self._handlers.get(func) or self._handlers.setdefault(func, self._handler_for(func))
        return handler(func, args, kwargs or {})

    @property
    def is_believed(self) -> bool:
        return torch_cuda.is_entered(self)

    @contextlib.contextmanager
    def in_backward_of(self, outputs: Sequence[object]) -> Iterator[None]:
        """Gradients have no mark. As in autograd's own thread, the current GPU is theirs."""
        tensors = (output for output in outputs if isinstance(output, torch.Tensor))
        gpu = next((gpu for gpu in map(marks.gpu_of, tensors) if gpu is not None), -1)
        before = self._in_backward, self.devices.choose(gpu)
        self._in_backward = OnGpu(gpu) if gpu >= 0 else before[0]
        try:
            with contextlib.nullcontext() if self.is_believed else self:
                yield
        finally:
            self._in_backward = before[0]
            self.devices.choose(before[1])

    def device_of(self, tensor: torch.Tensor) -> torch.device:
        mark = marks.of(tensor)
        if mark is not None and mark.gpu is not None:
            return _gpu(mark.gpu)
        truth = tensor.device
        if mark is None and truth == self.devices.real and (self.devices.are_real or self._in_backward):
            return _gpu(self.devices.current)
        return truth

    def origin(self) -> frames.Place | None:
        """The user's line, if it is near enough to be what is making a tensor."""
        near = itertools.islice(frames.outward(sys._getframe(2)), _FRAMES_TO_AN_ORIGIN)
        return next((frames.place(frame) for frame in near if frames.runs_users_code(frame)), None)

    def refuse(self, error: Exception, tensors: Sequence[torch.Tensor]) -> Exception:
        origins = (getattr(marks.of(tensor), "origin", None) for tensor in tensors)
        if origin := next(filter(None, origins), None):
            self.on_left_behind(origin)
        return error

    def _handler_for(self, func: Any) -> Handler:
        name = operations.name_of(func)
        is_torchs = not torch_cuda.is_operator(func)
        if is_torchs and name in self._by_name:
            return self._by_name[name]
        stand_ins = [stand_in for variant in self.variants if (stand_in := variant(name))] if is_torchs else []
        run = functools.reduce(lambda inner, outer: functools.partial(outer, inner), stand_ins, run_operation)
        if name in operations.FACTORIES or name in operations.FROM_DATA:
            return functools.partial(self._create, name, run)
        if operations.follows_its_first(name):
            return functools.partial(self._follow, name, run)
        return functools.partial(self._compute, name if is_torchs and operations.is_public(func, name) else "", run)

    def _compute(self, name: str, run: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An operation with no `name` may take tensors from anywhere."""
        if kwargs and kwargs.get("device") is not None:
            return self._create(name, run, func, args, kwargs)
        chosen: Mark | None = None
        is_mixed = has_unmarked = False
        for tensor in _tensors((*args, *kwargs.values()) if kwargs else args):
            mark = marks.of(tensor)
            if mark is None:
                has_unmarked = True
            elif chosen is None:
                chosen = mark
            elif mark.gpu != chosen.gpu:
                is_mixed = True
                chosen = mark if chosen.gpu is None else chosen
        if is_mixed and name:
            self._require_one_device(name, args, kwargs)
        if has_unmarked and (chosen is None or chosen.gpu is None):
            chosen = self._in_backward
        result = run(func, chosen.gpu if chosen else None, args, kwargs)
        if chosen is not None and result is not None:
            if name in operations.SECOND_RESULT_ON_CPU:
                marks.pass_on(result[1], _SOMEWHERE_ON_THE_CPU)
            marks.pass_on(result, chosen)
        return result

    def _follow(self, name: str, run: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result is where the first argument is, wherever the others are."""
        if kwargs and (kwargs.get("device") is not None or kwargs.get("pin_memory")):
            return self._create(name, run, func, args, kwargs)
        first = args[0] if args else next(iter(kwargs.values()), None)
        if name == "__getitem__" and _tensors(args[1:]):
            self._require_one_device(name, args, kwargs)
        if isinstance(first, (list, tuple)):  # a foreach operation
            results = func(*args, **kwargs)
            for result, source in zip(results or (), first, strict=False):
                if like := marks.of(source) or self._in_backward:
                    marks.pass_on(result, like)
            return results
        mark = (marks.of(first) or self._in_backward) if isinstance(first, torch.Tensor) else None
        result = run(func, mark.gpu if mark else None, args, kwargs)
        if mark is not None:
            marks.pass_on(result, mark)
        return result

    def _create(self, name: str, run: Any, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = kwargs.get("device")
        if given is None and torch_cuda.takes_the_default_device(func):
            given = torch_cuda.default_device()
        source = args[0] if name in operations.FROM_DATA and args and isinstance(args[0], torch.Tensor) else None
        device = named(given) if given is not None else CPU if source is None else self.device_of(source)
        if device.type not in ("cpu", "cuda") or kwargs.get("out") is not None:
            return func(*args, **kwargs | ({"device": self.devices.real} if device.type == "cuda" else {}))
        gpu, is_pinned = self.devices.place_of(device), bool(kwargs.get("pin_memory"))
        if is_pinned and not self.devices.are_real:
            kwargs = kwargs | {"pin_memory": False}
        if source is not None and self.device_of(source).index != gpu:
            args = (self._move(source, device), *args[1:])
        if given is not None:
            kwargs = kwargs | {"device": CPU if gpu is None else self.devices.real}
        result = run(func, gpu, args, kwargs)
        if gpu is None:
            marks.pass_on(result, OnCpu(self.origin(), is_pinned=is_pinned))
        elif isinstance(result, torch.Tensor):
            if name in operations.FROM_DATA and source is None:
                result = result.clone() if not result.requires_grad else result  # it may share an array's memory
            marks.pass_on(result, OnGpu(gpu))
            if given is not None and result.numel():
                self.on_arrival(gpu, "default" if device.index is None else "named")
        return result

    def _move(
        self, tensor: torch.Tensor, device: torch.device, dtype: Any = None, memory_format: Any = None, **options: Any
    ) -> torch.Tensor:
        options |= {"dtype": dtype, "memory_format": memory_format or torch.preserve_format}
        if device.type not in ("cpu", "cuda"):
            return torch.Tensor.to(tensor, device, **options)
        gpu, mark = self.devices.place_of(device), marks.of(tensor)
        moves = self.device_of(tensor).index != gpu
        options["copy"] = moves or options.get("copy", False)
        moved = torch.Tensor.to(tensor, CPU if gpu is None else self.devices.real, **options)  # past a subclass's own
        if gpu is None:
            if like := OnCpu(self.origin()) if moves else mark:
                marks.pass_on(moved, like)
        else:
            marks.pass_on(moved, OnGpu(gpu))
            if moves and moved.numel():
                self.on_arrival(gpu, "default" if device.index is None else "named")
        return moved

    def _cuda(
        self, tensor: torch.Tensor, device: Any = None, non_blocking: bool = False, **options: Any
    ) -> torch.Tensor:
        target = named("cuda" if device is None else device)
        if target.type != "cuda":
            raise RuntimeError("Invalid device, must be cuda device")
        return self._move(tensor, target, non_blocking=non_blocking, **options)

    def _to(self, tensor: torch.Tensor, /, *args: Any, copy: bool = False, **kwargs: Any) -> torch.Tensor:
        flags = [argument for argument in args if isinstance(argument, bool)]  # non_blocking, and then copy
        options = {"non_blocking": kwargs.pop("non_blocking", False) or any(flags[:1]), "copy": copy or any(flags[1:])}
        given = [argument for argument in args if not isinstance(argument, bool)]
        other = given[0] if given else kwargs.get("other", kwargs.get("tensor"))
        if isinstance(other, torch.Tensor):
            return self._move(tensor, self.device_of(other), other.dtype, kwargs.get("memory_format"), **options)
        device, dtype, memory_format = _naming_devices(torch_cuda.parse_to, given, kwargs)
        return self._move(tensor, self.device_of(tensor) if device is None else device, dtype, memory_format, **options)

    def _type(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, kind = args[0], args[1] if args[1:] else kwargs.get("dtype")
        here = self.device_of(tensor)
        if kind is None:
            truth = func(tensor)
            return truth.replace("torch.", "torch.cuda.") if here.type == "cuda" and ".cuda." not in truth else truth
        if isinstance(kind, torch.dtype):
            return self._move(tensor, here, kind)
        if kind is torch.Tensor:
            return self._move(tensor, CPU, torch.get_default_dtype())
        name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
        device = CPU if ".cuda." not in name else here if here.type == "cuda" else torch.device("cuda")
        return self._move(tensor, device, torch.empty(0, device=CPU).type(name.replace(".cuda.", ".")).dtype)

    def _set(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Unpickling makes an empty tensor on the storage's device, and then sets it to that storage."""
        mark, result = marks.of(args[0]), func(*args, **kwargs)
        if mark is not None:
            marks.pass_on(result, OnGpu(mark.gpu) if mark.gpu is not None else _SOMEWHERE_ON_THE_CPU)
        return result

    def _pack(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_strict and (gpu := marks.gpu_of(args[1])) is not None:
            raise RuntimeError(f"'lengths' argument should be a 1D CPU int64 tensor, but got 1D cuda:{gpu} Long tensor")
        return self._compute(names.PACK_SEQUENCES.attribute, run_operation, func, args, kwargs)

    def _pin(self, func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        tensor: torch.Tensor = args[0]
        if marks.gpu_of(tensor) is not None:
            kind = self._type(torch.Tensor.type, (tensor,), {})
            raise RuntimeError(f"cannot pin '{kind}' only dense CPU tensors can be pinned")
        pinned: torch.Tensor = func(*args, **kwargs) if self.devices.are_real else tensor.clone()
        marks.pass_on(pinned, OnCpu(getattr(marks.of(tensor), "origin", None), is_pinned=True))
        return pinned

    def _to_numpy(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_strict or (gpu := marks.gpu_of(args[0])) is None:
            return func(*args, **kwargs)
        if kwargs.get("force"):
            return func(*args, **kwargs).copy()
        raise TypeError(
            f"can't convert cuda:{gpu} device type tensor to numpy. Use Tensor.cpu() to copy the tensor to host memory "
            "first."
        )

    def _show(self, func: Any, args: Any, kwargs: dict[str, Any]) -> str:
        text: str = func(*args, **kwargs)
        if (gpu := marks.gpu_of(args[0])) is None:
            return text
        if self.devices.are_real:
            return text.replace(f"'{self.devices.real}'", f"'cuda:{gpu}'")
        return f"{text[:-1]}, device='cuda:{gpu}')" if text.endswith(")") else text

    def _require_one_device(self, name: str, args: Any, kwargs: dict[str, Any]) -> None:
        shared = operations.must_share_a_device(name, args, kwargs, marks.gpu_of)
        known = [tensor for tensor in shared if marks.of(tensor) is not None]
        places = [
            operations.describe(gpu).removeprefix("the ").lower() for gpu in dict.fromkeys(map(marks.gpu_of, known))
        ]
        if len(places) > 1 and self.is_strict:
            found = " and ".join(places[:2])
            message = f"Expected all tensors to be on the same device, but found at least two devices, {found}!"
            raise self.refuse(RuntimeError(message), known)


def _untouched(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return func(*args, **kwargs)


def _naming_devices(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if args and type(args[0]) is int:
        args = (f"cuda:{args[0]}", *args[1:])
    elif args and isinstance(args[0], torch.Tensor) and (gpu := marks.gpu_of(args[0])) is not None:
        args = (f"cuda:{gpu}", args[0].dtype, *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs = kwargs | {"device": f"cuda:{kwargs['device']}"}
    return func(*args, **kwargs)


@functools.cache
def _gpu(index: int) -> torch.device:
    return torch.device("cuda", index)


def _tensors(values: Sequence[object]) -> list[torch.Tensor]:
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], float):
            found += _tensors(value)
    return found
