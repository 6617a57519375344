"""CUDA meshes. DTensor does its work in Python but inside operations, where there are no GPUs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import wrapt
from torch.distributed.device_mesh import DeviceMesh

from ddp_notebook._internals import wrapping
from ddp_notebook._pretend_gpus import operations
from ddp_notebook._pretend_gpus.ranks import generators
from ddp_notebook._pretend_gpus.ranks.mode import Pretence


def install(mode: Pretence) -> None:
    def device_type(mesh: Any) -> str:
        asked: str = mesh._device_type
        return mode.devices.real.type if asked == "cuda" and not mode.is_believed else asked

    def believing() -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if mode.is_believed else mode

    def build(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        with believing():
            original(*args, **kwargs)

    @contextlib.contextmanager
    def region(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        """torch's own tracker gives each shard its offset, and replicas the same one."""
        is_inside = not mode.is_believed
        with contextlib.ExitStack() as tracking:
            with believing():
                tracking.enter_context(original(*args, **kwargs))
            if is_inside and not mode.devices.are_real:
                generators.defaults[mode.devices.current].lend()
            try:
                yield
            finally:
                with believing():
                    tracking.close()

    def track_random_numbers(module: Any) -> None:
        wrapping.wrap((module.OffsetBasedRNGTracker, "__init__"), build)
        wrapping.wrap((module.OffsetBasedRNGTracker, "_distribute_region"), region)

    def admit_the_tracker(module: Any) -> None:
        wrapping.wrap((module, "is_rng_supported_mesh"), lambda ask, mesh: mesh._device_type == "cuda" or ask(mesh))

    # torch 2.6 has a plain attribute, and so sets it.
    DeviceMesh.device_type = property(device_type, lambda mesh, kind: setattr(mesh, "_device_type", kind))  # type: ignore[assignment,method-assign]
    wrapt.register_post_import_hook(track_random_numbers, "torch.distributed.tensor._random")
    wrapt.register_post_import_hook(admit_the_tracker, "torch.distributed.tensor._dispatch")
    if not mode.devices.are_real:
        mode.variants.append({"scaled_dot_product_attention": _attend}.get)


def _attend(run: Any, func: Any, gpu: int | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """DTensor knows how to split only CUDA's attention kernels. Rows and heads are independent of each other."""
    sharded = list(operations.tensors_in([args, list(kwargs.values())]))
    first: Any = sharded[0]
    if not hasattr(first, "placements"):
        return run(func, gpu, args, kwargs)
    from torch.distributed.tensor import DTensor, Replicate

    mesh = first.device_mesh
    layout = [each if each.is_shard() and each.dim < first.dim() - 2 else Replicate() for each in first.placements]

    def shard(tensor: Any) -> Any:
        """A mask that is broadcast over rows or heads stays whole."""
        if not isinstance(tensor, DTensor):
            return tensor
        is_full = tensor.dim() == first.dim()
        own = [each if is_full and tensor.size(getattr(each, "dim", 0)) > 1 else Replicate() for each in layout]
        return tensor.redistribute(mesh, own).to_local()

    result = run(func, gpu, *operations.with_tensors((args, kwargs), shard)).contiguous()
    whole = torch.empty(*first.shape[:-1], result.size(-1), device="meta")
    return DTensor.from_local(result, mesh, layout, shape=whole.shape, stride=whole.stride())
