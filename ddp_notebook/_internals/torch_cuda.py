"""What is private about devices: the stack of function modes, CUDA's start, and the registry of groups."""

import contextlib
import functools
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ddp_notebook._internals import names, operators, patching

BEFORE_TORCHS_OWN = 5  # a priority among the ways to load a storage


def has_modes() -> bool:
    return bool(names.HAS_MODES.value())


def without_modes() -> contextlib.AbstractContextManager[Any]:
    return names.WITHOUT_MODES.value()  # type: ignore[no-any-return]


def make_current(index: int) -> None:
    """Unlike `set_device`, it takes no memory on that GPU for a context."""
    names.EXCHANGE_DEVICE.read()(index)


def hear_choices(on_choice: Callable[[], None]) -> None:
    """Of code that chooses its GPU."""

    def choose(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        on_choice()
        original(*args, **kwargs)

    for owner, name in (
        (torch.cuda, "set_device"),
        *((torch.accelerator, f"set_device_{n}") for n in ("index", "idx")),
    ):
        if hasattr(owner, name):
            patching.wrap((owner, name), choose, finish=torch.compiler.disable)


def hear_questions(on_question: Callable[[], None]) -> None:
    """Of code that asks whether there are GPUs. torch.compile takes the answers for constants, and does not tell."""

    def asking(original: Callable[[], object]) -> Callable[[], object]:
        @functools.wraps(original)
        def ask() -> object:
            if not torch.compiler.is_compiling():
                on_question()
            return original()

        let_scripts_call(ask, original)
        return ask

    for module in (torch.cuda, torch.accelerator):
        for name in ("is_available", "device_count"):
            patching.replace((module, name), asking(getattr(module, name)))


def hear_of_loads(on_load: Callable[[int], None]) -> None:
    """Of each storage that unpickling puts on a GPU. With no `map_location`, that is the one it was saved from."""

    def restore(storage: object, saved_on: str) -> None:
        if saved_on.startswith("cuda:"):
            on_load(int(saved_on[5:]))

    torch.serialization.register_package(BEFORE_TORCHS_OWN, lambda storage: None, restore)


def is_spoiled_by_fork() -> bool:
    """Whether this process was forked from one that had started CUDA, and so cannot use it."""
    return bool(names.IN_BAD_FORK.read()())


def raw_stream(index: int) -> int:
    """The current stream's handle, which is 0 for the default one."""
    return int(names.RAW_STREAM.value(index))


def is_entered(mode: object) -> bool:
    """False inside an operation that the mode is handling, and in a thread that never entered it."""
    return has_modes() and any(each is mode for each in names.MODE_STACK.value())


def enter(mode: Any) -> None:
    """For this thread, with no end."""
    mode.__enter__()


def leave(mode: object) -> None:
    """Takes a mode off this thread's stack, wherever in it the mode is."""
    entered = names.MODE_STACK.value()
    for each in reversed(entered):
        torch.overrides.TorchFunctionMode.__exit__(each, None, None, None)
    for each in entered:
        if each is not mode:
            torch.overrides.TorchFunctionMode.__enter__(each)


def takes_the_default_device(function: object) -> bool:
    return function in names.DEVICE_CONSTRUCTORS.value()


def default_device() -> torch.device | None:
    """What `set_default_device` chose. Its mode lies below all others."""
    modes = names.MODE_STACK.value()
    return next((mode.device for mode in reversed(modes) if isinstance(mode, names.DEVICE_MODE.value)), None)


def parse_to(*args: Any, **kwargs: Any) -> tuple[torch.device | None, torch.dtype | None, Any]:
    """The device, dtype and memory format that `Tensor.to` reads from its arguments."""
    device, dtype, _, memory_format = names.PARSE_TO.value(*args, **kwargs)
    return device, dtype, memory_format


def is_operator(function: object) -> bool:
    """Whether it is one of `torch.ops`."""
    return type(function).__module__ == type(torch.ops).__module__


def has_cpu_kernel(operator: Any) -> bool:
    return bool(names.HAS_KERNEL.value(operator.name(), "CPU"))


def is_declared(name: str) -> bool:
    """Whether torch's C++ has this name in some build. Its type stubs list those of every build."""
    stubs = Path(torch.__file__).with_name("_C").glob("*.pyi")
    return any(re.search(rf"\b{re.escape(name)}\b", stub.read_text()) for stub in stubs)


def memory_of(tensor: torch.Tensor) -> Any:
    """The object that all views of this tensor's data share, or the tensor itself where there is none."""
    try:
        return tensor.untyped_storage()
    except (RuntimeError, ValueError):
        return memory_of(names.UNWRAP.value(tensor)) if names.IS_WRAPPED.value(tensor) else tensor


def inner_tensor(tensor: Any) -> torch.Tensor | None:
    """What a wrapper, such as a DTensor, keeps its values in."""
    held = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return next((inner for name in held if isinstance(inner := getattr(tensor, name), torch.Tensor)), None)


def let_scripts_call(function: object, like: object) -> None:
    """TorchScript knows torch's builtins by their identity, and cannot compile a wrapper around one."""
    if names.FIND_BUILTIN.is_there and (operator := names.FIND_BUILTIN.value(like)):
        names.REGISTER_BUILTIN.value(function, operator)


def backends_of(backend: str) -> dict[str, str]:
    """By device type, what torch would make of this argument of `init_process_group`."""
    return dict(distributed_c10d.BackendConfig(dist.Backend(backend)).get_device_backend_map())


def rename_backend(group: dist.ProcessGroup, backend: str) -> None:
    """Changes what `get_backend` says, and so what new groups ask for."""
    world = names.GROUP_TABLES.value
    world.pg_map[group] = backend, world.pg_map[group][1]
    world.pg_backend_config[group] = str(distributed_c10d.BackendConfig(dist.Backend(backend)))


def uses_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in names.GROUP_TABLES.value.pg_backend_config.get(group, "")


def is_new_nccl(backend: str) -> bool:
    """Whether this name stands for the backend that `"nccl"` is from torch 2.15 on."""
    is_default = torch.__version__ >= "2.15" and os.environ.get("TORCH_DIST_USE_NCCL2") != "0"
    return is_default if backend == "nccl" else backend != "nccl-legacy"


def finished_work(result: object) -> Any:
    future: torch.futures.Future[object] = torch.futures.Future()
    future.set_result(result)
    return names.WORK_FROM_FUTURE.value(future)


def returns_its_tensors(collective: str) -> bool:
    """Before its work, that is."""
    return len(names.OPERATOR_SCHEMA.of(operators.collectives()[collective][0]).returns) > 1


def is_capturing(tensor: torch.Tensor) -> bool:
    """Whether work on this tensor is being recorded as a CUDA graph, and so is not being done."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def largest_magnitudes(tensors: list[torch.Tensor]) -> torch.Tensor:
    """One number for each tensor, NaN if it holds one, in a few kernels for all of them."""
    return torch.stack(names.FOREACH_NORM.value(tensors, float("inf")))
