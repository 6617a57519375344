"""CUDA meshes. DTensor does its work in Python but inside operations, where there are no GPUs."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from ddp_notebook._internals import names, patching
from ddp_notebook._pretend_gpus import generators, operations
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import wrap


def install(mode: Pretence) -> None:
    def device_type(mesh: Any) -> str:
        asked: str = names.MESH_DEVICE_TYPE.of(mesh)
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
                generators.defaults[mode.devices.current].seed_the_cpu()
            try:
                yield
            finally:
                with believing():
                    tracking.close()

    # torch 2.6 has a plain attribute, and so sets it.
    kind = property(device_type, lambda mesh, kind: setattr(mesh, names.MESH_DEVICE_TYPE.attribute, kind))
    patching.replace((DeviceMesh, "device_type"), kind, create=True)
    wrap(names.RANDOM_TRACKER, build)
    wrap(names.RANDOM_REGION, region)
    wrap(names.MESH_HAS_GENERATORS, lambda ask, mesh: names.MESH_DEVICE_TYPE.of(mesh) == "cuda" or ask(mesh))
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
