"""Pretend GPUs: every tensor really lives on one device, and its memory carries the index of the GPU it stands for."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from ddp_notebook._code import frames
from ddp_notebook._internals import torch_data_parallel as private
from ddp_notebook._pretend_gpus import cuda, operations, scripts
from ddp_notebook._pretend_gpus.gpus import Gpus
from ddp_notebook._pretend_gpus.operations import Place, tensors_in

_TAG = "_ddp_notebook_gpu"
_QUERIES = frozenset({"get:device", "get:is_cuda", "get:is_cpu", "get_device"})
_UNTOUCHED = frozenset({"untyped_storage", "dim", "size", "get:shape", "get:ndim", "get:dtype", "set:data", "set:grad"})


class PretendGpus(Gpus, TorchFunctionMode):
    def __init__(self, count: int, real: torch.device, are_admitted: Callable[[], bool]) -> None:
        """`are_admitted` says if code that now asks whether there are GPUs is to be told of these."""
        Gpus.__init__(self, count)
        self.are_admitted = are_admitted
        self.real = torch.device("cuda", real.index or 0) if real.type == "cuda" else torch.device("cpu")
        self.current = 0  # what a bare "cuda" means
        self.tells_libraries = False  # where a tensor is, by a name that is real
        self._tagged_any = real.type == "cuda"

    def place(self, tensor: torch.Tensor) -> Place:
        memory = private.memory_of(tensor)
        untagged = 0 if self.real.type == "cuda" and memory.device.type == "cuda" else None
        return getattr(memory, _TAG, untagged)

    def put(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        if self.place(tensor) == place:
            return tensor
        return self.tag(copy(tensor, "cpu" if place is None else self.real), place)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with (
            private.backward_inside(self),
            cuda.answering_for(self),
            _scripts_as_operations(),
            torch.compiler.set_stance("force_eager"),  # compiled code would hide its operations from the mode
            self,
        ):
            yield

    def resolve(self, device: Any) -> Place:
        if isinstance(device, int):
            return device
        named = torch.device(device)
        if named.type == "cuda":
            return self.current if named.index is None else named.index
        return named.index  # a library names a pretend GPU as `cpu:1`; see `_answer`

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = operations.name_of(func), kwargs or {}
        if name in _UNTOUCHED:
            return func(*args, **kwargs)
        if name in _QUERIES or (name == "type" and len(args) == 1 and not kwargs):
            return self._answer(name, args[0], func(*args))
        if name in ("device", "_parse_to"):
            return func(*(f"cuda:{a}" if type(a) is int and n == 0 else a for n, a in enumerate(args)), **kwargs)
        if name in ("to", "cuda", "cpu", "type", "type_as"):
            return self._move(name, func, args, kwargs)
        device = kwargs.get("device")
        if device is not None and not _is_meta(device):
            place = self.resolve(device)
            made = func(*args, **kwargs | {"device": "cpu" if place is None else self.real})
            return self._land(made, place, (args, kwargs)) if isinstance(made, torch.Tensor) else made
        result = func(*args, **kwargs)
        if self._tagged_any and name not in operations.FACTORIES:
            self._inherit(name, args, kwargs, result)
        return result

    def _inherit(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        results = list(tensors_in(result))
        if not results or (name in operations.MOVES and not (args and isinstance(args[0], torch.Tensor))):
            return
        inputs = list(tensors_in((args, kwargs)))
        follows_first = name.startswith("new") or name.endswith("_like") or name in ("__getitem__", "get:grad")
        places = (self.place(tensor) for tensor in (inputs[:1] if follows_first else inputs))
        place = next((place for place in places if place is not None), None)
        if place is None:
            return
        # cuDNN moves an RNN's weights into a new block, and returns that.
        known = set() if name == "_cudnn_rnn_flatten_weight" else {id(private.memory_of(tensor)) for tensor in inputs}
        for tensor in results[:1] if name in operations.SECOND_RESULT_ON_CPU else results:
            if id(private.memory_of(tensor)) not in known:
                self.tag(tensor, place)

    def _move(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, *rest = args
        given: Any = (
            rest[0]
            if rest
            else next((kwargs[k] for k in ("device", "other", "dtype") if kwargs.get(k) is not None), None)
        )
        if isinstance(given, torch.dtype) and kwargs.get("device") is not None:
            given = kwargs["device"]
        if _is_meta(given):
            return func(*args, **kwargs)
        place = self.place(tensor)
        if name in ("cuda", "cpu"):
            return self.put(tensor, None if name == "cpu" else self.resolve("cuda" if given is None else given))
        if isinstance(given, torch.Tensor):
            place = self.place(given)
        elif name == "type" and not isinstance(given, torch.dtype):
            legacy = given if isinstance(given, str) else f"{given.__module__}.{given.__name__}"
            place = (self.current if place is None else place) if ".cuda." in legacy else None
            args, kwargs = (tensor, legacy if self.real.type == "cuda" else legacy.replace(".cuda.", ".")), {}
        elif isinstance(given, (str, int, torch.device)):
            place = self.resolve(given)
            real = "cpu" if place is None else self.real
            args, kwargs = (
                (args, kwargs | {"device": real}) if "device" in kwargs else ((tensor, real, *rest[1:]), kwargs)
            )
        return self._land(func(*args, **kwargs), place, tensor)

    def _land(self, result: torch.Tensor, place: Place, inputs: Any) -> torch.Tensor:
        """Where torch saw nothing to move and handed an input back, make the copy that real devices would."""
        memory = private.memory_of(result)
        if any(private.memory_of(tensor) is memory for tensor in tensors_in(inputs)):
            return self.put(result, place)
        return self.tag(result, place)

    def _answer(self, name: str, tensor: torch.Tensor, truth: Any) -> Any:
        """The user's code is told `cuda:1`. A library would call into CUDA on that, so it gets a name that is real."""
        place = self.place(tensor) if self._tagged_any else None
        if place is None:
            return truth
        if frames.runs_users_code(next(frames.callers())):
            legacy = truth if name != "type" or ".cuda." in truth else truth.replace("torch.", "torch.cuda.")
            answers = {"get:device": torch.device("cuda", place), "get:is_cuda": True, "get:is_cpu": False}
            return (answers | {"get_device": place}).get(name, legacy)
        if name != "get:device" or not self.tells_libraries:
            return truth
        if self.real.type == "cpu":
            return torch.device("cpu", place)
        return torch.device("cuda") if place == self.current else truth

    def tag(self, tensor: torch.Tensor, place: Place) -> torch.Tensor:
        self._tagged_any |= place is not None
        setattr(private.memory_of(tensor), _TAG, place)
        return tensor


class _Copy(torch.autograd.Function):
    """A copy on `device`, or with None an alias. Unlike torch's views, it passes sparse gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: torch.Tensor, device: Any) -> torch.Tensor:
        if device is None:
            return tensor.detach()
        return torch.empty_like(tensor, device=device).copy_(tensor)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.leaves_cpu = inputs[0].is_cpu and not output.is_cpu
        ctx.leaves_gpu = output.is_cpu and not inputs[0].is_cpu

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.cpu() if ctx.leaves_cpu else gradient.cuda() if ctx.leaves_gpu else gradient, None


copy: Callable[[torch.Tensor, Any], torch.Tensor] = _Copy.apply


def _is_meta(device: Any) -> bool:
    return isinstance(device, (str, torch.device)) and str(device) == "meta"


@contextlib.contextmanager
def _scripts_as_operations() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for kind in scripts.KINDS:
            stack.enter_context(mock.patch.object(kind, "__call__", scripts.visible(kind.__call__)))
        yield
