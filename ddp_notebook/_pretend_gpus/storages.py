"""Ways onto and off a GPU that no function mode sees: files, loaders, storages, wrappers and the default device."""

from collections.abc import Callable
from typing import Any

import torch

from ddp_notebook._internals import names, torch_cuda
from ddp_notebook._pretend_gpus import marks, operations
from ddp_notebook._pretend_gpus.devices import named
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import wrap


def install(mode: Pretence) -> None:
    devices, move = mode.devices, names.STORAGE_MOVE.value

    def location(storage: Any) -> str | None:
        """A file says which GPU it came from, so that loading it without `map_location` goes wrong as it would."""
        gpu = getattr(getattr(storage, marks.ATTRIBUTE, None), "gpu", None)
        return None if gpu is None else f"cuda:{gpu}"

    def restore(storage: Any, saved_on: str) -> Any:
        if not saved_on.startswith("cuda"):
            return None
        gpu = devices.place_of(torch.device(saved_on)) or 0
        mode.on_arrival(gpu, "loaded")
        return put(storage, gpu)

    def put(storage: Any, gpu: int) -> Any:
        with torch_cuda.without_modes():
            moved = move(storage, devices.real, False) if devices.are_real else storage
        marks.put(moved, marks.OnGpu(gpu))
        return moved

    def to(original: Callable[..., Any], storage: Any, device: Any, non_blocking: bool = False) -> Any:
        if (gpu := devices.place_of(named(device))) is None:
            return original(storage, device, non_blocking)
        mode.on_arrival(gpu, "named")
        return put(storage if devices.are_real else storage.clone(), gpu)

    def from_memory(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        marks.pass_on(tensor := original(*args, **kwargs), marks.OnCpu(mode.origin()))
        return tensor

    def from_outside(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What the notebook, a file or a loader gives is on the CPU, unless it has said that it is elsewhere."""
        given = original(*args, **kwargs)
        marks.pass_on(list(operations.tensors_in(given)), marks.OnCpu())
        return given

    def by_default(original: Any, context: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """The mode of `set_default_device` lies below ours, and so is also asked from inside operations."""
        if context.device.type != "cuda" or mode.is_believed:
            return original(context, func, types, args, kwargs)
        if torch_cuda.takes_the_default_device(func) and (kwargs or {}).get("device") is None:
            kwargs = (kwargs or {}) | {"device": devices.real}
        return func(*args, **(kwargs or {}))

    def make_wrapper(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A wrapper's class states its device to C++."""
        if kwargs.get("device") is not None and named(kwargs["device"]).type == "cuda":
            kwargs["device"] = devices.real
        return original(*args, **kwargs)

    torch.serialization.register_package(torch_cuda.BEFORE_TORCHS_OWN, location, restore)
    wrap(names.STORAGE_MOVE, to)
    for name in ("from_numpy", "frombuffer"):
        wrap((torch, name), from_memory)
    if not devices.are_real:  # a real GPU refuses a CPU tensor by itself
        wrap(names.REBUILD, from_outside)
        wrap(names.NEXT_BATCH, from_outside)
    wrap(names.MAKE_WRAPPER, make_wrapper)
    wrap((names.DEVICE_MODE.value, "__torch_function__"), by_default)
