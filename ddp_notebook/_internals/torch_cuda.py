"""The private names behind devices: the stack of function modes, CUDA's start, and the registry of groups."""

import contextlib
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.utils._device
from torch.distributed import distributed_c10d

from ddp_notebook._internals.wrapping import Seam, wrap

START: Seam = (torch.cuda, "_lazy_init")  # C++ calls it too, before the first CUDA tensor
CHOICES: tuple[Seam, ...] = tuple(
    seam
    for seam in ((torch.cuda, "set_device"), *((torch.accelerator, f"set_device_{end}") for end in ("index", "idx")))
    if hasattr(*seam)
)
THREAD_BODY: Seam = (threading.Thread, "_bootstrap_inner")
ENGINE: Seam = (torch.autograd, "_engine_run_backward")
GROUP_BY_DEVICE: Seam = (torch._C, "_group_tensors_by_device_and_dtype")
STORAGE_MOVE: Seam = (torch.storage, "_to")
REBUILD: Seam = (torch._utils, "_rebuild_tensor")  # of a pickled tensor, over its storage
DEFAULT_DEVICE_MODE: Seam = (torch.utils._device.DeviceContext, "__torch_function__")
OBJECTS_DEVICE: Seam = (distributed_c10d, "_get_object_coll_device")
# These hand a model's tensors to a group from C++, in copies that Python never sees.
MODEL_COLLECTIVES: tuple[Seam, ...] = ((dist, "_verify_params_across_processes"), (dist, "_broadcast_coalesced"))
BEFORE_TORCHS_OWN = 5  # a priority among the ways to load a storage

has_modes: Callable[[], bool] = torch._C._is_torch_function_mode_enabled
without_modes: Callable[[], contextlib.AbstractContextManager[Any]] = torch._C.DisableTorchFunction


def make_current(index: int) -> None:
    """Unlike `set_device`, it takes no memory on that GPU for a context."""
    torch.cuda._maybe_exchange_device(index)


def hear_questions(on_question: Callable[[], None]) -> None:
    """Of code that asks whether there are GPUs. torch.compile takes the answers for constants, and does not tell."""

    def ask(original: Callable[[], object]) -> object:
        if not torch.compiler.is_compiling():
            on_question()
        return original()

    for module in (torch.cuda, torch.accelerator):
        for name in ("is_available", "device_count"):
            original = getattr(module, name)
            let_scripts_call(wrap((module, name), ask), original)


def hear_of_loads(on_load: Callable[[int], None]) -> None:
    """Of each storage that unpickling puts on a GPU. With no `map_location`, that is the one it was saved from."""

    def restore(storage: object, saved_on: str) -> None:
        if saved_on.startswith("cuda:"):
            on_load(int(saved_on[5:]))

    torch.serialization.register_package(BEFORE_TORCHS_OWN, lambda storage: None, restore)


def is_spoiled_by_fork() -> bool:
    """Whether this process was forked from one that had started CUDA, and so cannot use it."""
    return bool(torch.cuda._is_in_bad_fork())


def raw_stream(index: int) -> int:
    """The current stream's handle, which is 0 for the default one."""
    return torch._C._cuda_getCurrentRawStream(index)


def is_entered(mode: object) -> bool:
    """False inside an operation that the mode is handling, and in a thread that never entered it."""
    return has_modes() and any(each is mode for each in torch.overrides._get_current_function_mode_stack())


def enter(mode: Any) -> None:
    """For this thread, with no end."""
    mode.__enter__()


def leave(mode: object) -> None:
    """Takes a mode off this thread's stack, wherever in it the mode is."""
    entered = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    for each in reversed(entered):
        if each is not mode:
            torch.overrides._push_mode(each)


def default_device(function: object) -> torch.device | None:
    """What `set_default_device` or `with torch.device(...)` will give to this function."""
    device = torch.utils._device.CURRENT_DEVICE
    return device if device is not None and function in torch.utils._device._device_constructors() else None


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that `Tensor.to` reads from its arguments."""
    device, dtype, _, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return device, dtype, memory_format


def inner_tensor(tensor: Any) -> torch.Tensor | None:
    """What a wrapper, such as a DTensor, keeps its values in."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return next((inner for name in names if isinstance(inner := getattr(tensor, name), torch.Tensor)), None)


def place_wrappers(device_for: Callable[[torch.device], torch.device]) -> None:
    """A wrapper's class states its device to C++, unseen by any mode."""
    make = torch.Tensor._make_wrapper_subclass

    def make_there(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is not None:
            kwargs["device"] = device_for(torch.device(kwargs["device"]))
        return make(*args, **kwargs)

    torch.Tensor._make_wrapper_subclass = staticmethod(make_there)  # type: ignore[method-assign]


def make_up_for_nccl() -> None:
    """A build without NCCL has neither its class nor its default timeout."""
    distributed_c10d.default_pg_nccl_timeout = distributed_c10d.default_pg_nccl_timeout or dist.default_pg_timeout
    vars(distributed_c10d).setdefault("ProcessGroupNCCL", type("ProcessGroupNCCL", (), {}))  # torch 2.6 names it


def let_scripts_call(function: object, like: object) -> None:
    """TorchScript knows torch's builtins by their identity, and cannot compile a wrapper around one."""
    if operator := torch.jit._builtins._find_builtin(like):
        torch.jit._builtins._register_builtin(function, operator)


def backends_of(backend: str) -> dict[str, str]:
    """By device type, what torch would make of this argument of `init_process_group`."""
    return dict(distributed_c10d.BackendConfig(dist.Backend(backend)).get_device_backend_map())


def rename_backend(group: dist.ProcessGroup, backend: str) -> None:
    """Changes what `get_backend` says, and so what new groups ask for."""
    world = distributed_c10d._world
    world.pg_map[group] = backend, world.pg_map[group][1]
    world.pg_backend_config[group] = str(distributed_c10d.BackendConfig(dist.Backend(backend)))


def uses_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in distributed_c10d._world.pg_backend_config.get(group, "")


def finished_work(result: object) -> Any:
    """For a c10d operator to return."""
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor is being recorded as a CUDA graph, and so is not being done."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def largest_magnitudes(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One number for each tensor, NaN if it holds one, in a few kernels for all of them."""
    return torch.stack(torch._foreach_norm(tensors, float("inf")))
