"""What the check knows of how torch stores and serializes tensors. Only the checkpoint part imports torch."""

import io
import sys
from typing import Any

from ddp_notebook._internals import names

_REGISTRIES = tuple(name.attribute for name in (names.OWN_MODULES, names.OWN_PARAMETERS, names.OWN_BUFFERS))


def _torch() -> Any:
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "nn") else None


def use_one_thread() -> None:
    """In a forked child, the first parallel operation would wait for the parent's threads for ever."""
    if torch := _torch():
        torch.set_num_threads(1)


def module_registries(obj: object, attributes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The dictionaries in which a module keeps what looks like its attributes."""
    if "_modules" not in attributes or not (torch := _torch()) or not issubclass(type(obj), torch.nn.Module):
        return {}
    return {name: attributes[name] for name in _REGISTRIES if isinstance(attributes.get(name), dict)}


def is_tensor(obj: object) -> bool:
    return (torch := _torch()) is not None and issubclass(type(obj), torch.Tensor)


def is_storage(obj: object) -> bool:
    return (torch := _torch()) is not None and issubclass(type(obj), (torch.UntypedStorage, torch.TypedStorage))


def is_dense(obj: Any) -> bool:
    """Whether this is an ordinary tensor or parameter: one storage, a shape, and no class of its own."""
    return (
        (torch := _torch()) is not None
        and type(obj) in (torch.Tensor, torch.nn.Parameter)
        and obj.layout is torch.strided
        and not (obj.is_quantized or obj.is_nested or obj.is_meta)
        and names.HAS_STORAGE.value(obj)
    )


def facts(tensor: Any) -> tuple[tuple[int, ...] | None, str, str, bool]:
    """Shape, dtype, device type, and whether it is the result of a recorded operation. No subclass code runs."""
    torch = _torch()
    with names.WITHOUT_SUBCLASSES.value():
        shape = None if tensor.is_nested else tuple(torch.Tensor.size(tensor))
        return shape, str(tensor.dtype).removeprefix("torch."), tensor.device.type, not tensor.is_leaf


def views_a_leaf(tensor: Any) -> bool:
    """Whether it is a parameter's own memory in another shape, as `weight.t()` is."""
    base = getattr(tensor, "_base", None)
    return base is not None and base.is_leaf and base.dtype == tensor.dtype


def revision(tensor: Any) -> tuple[bool, int]:
    """Differs once a tensor has been frozen, or written in place."""
    with names.WITHOUT_SUBCLASSES.value():
        return tensor.requires_grad, 0 if tensor.is_inference() else getattr(tensor, "_version", 0)


def untyped(storage: Any) -> Any:
    inner = names.UNTYPED_STORAGE.of(storage) if isinstance(storage, _torch().TypedStorage) else storage
    return storage.untyped() if inner is None else inner


def storage_of(obj: Any) -> Any:
    """The untyped storage behind a storage or a strided tensor; None for anything else."""
    if is_storage(obj):
        return untyped(obj)
    if not is_tensor(obj):
        return None
    torch = _torch()
    with names.WITHOUT_SUBCLASSES.value():
        if obj.layout is not torch.strided or obj.is_meta or not names.HAS_STORAGE.value(obj):
            return None
        return torch.Tensor.untyped_storage(obj)


def identity(storage: Any) -> int:
    return int(names.STORAGE_ADDRESS.of(storage) or id(storage))


def weak_reference(storage: Any) -> Any:
    """An object whose `expired()` says whether the storage has been freed."""
    from torch.multiprocessing.reductions import StorageWeakRef

    return StorageWeakRef(storage)


def shares_by_descriptor() -> bool:
    return bool(_torch().multiprocessing.get_sharing_strategy() == "file_descriptor")


def shared_descriptor(storage: Any) -> int | None:
    """The descriptor that spawn would pass for a storage that is already mapped; None if it would make one."""
    if not storage.is_shared():
        return None
    try:
        return names.SHARED_DESCRIPTOR.value(storage)  # type: ignore[no-any-return]
    except RuntimeError:  # shared by file name
        return None


def private_copy(obj: Any, limit: int) -> Any:
    """`obj`, unless writing to it would reach other processes. Above `limit` bytes, values are not kept."""
    storage = storage_of(obj)
    if storage is None or storage.device.type != "cpu" or not storage.is_shared():
        return obj
    torch = _torch()
    fresh = storage.clone() if storage.nbytes() <= limit else torch.UntypedStorage(storage.nbytes())
    if is_tensor(obj):
        view = torch.empty(0, dtype=obj.dtype).set_(fresh, obj.storage_offset(), obj.shape, obj.stride())
        return torch.nn.Parameter(view, obj.requires_grad) if type(obj) is torch.nn.Parameter else view
    return fresh if obj is storage else torch.TypedStorage(wrap_storage=fresh, dtype=obj.dtype, _internal=True)


def sample_of(obj: Any) -> Any:
    """A few bytes on the CPU, of the same class and dtype as a dense tensor or a storage."""
    torch = _torch()
    if is_tensor(obj):
        return torch.empty(1, dtype=obj.dtype, device="cpu")
    storage = torch.UntypedStorage(16)
    return storage if untyped(obj) is obj else torch.TypedStorage(wrap_storage=storage, dtype=obj.dtype, _internal=True)


def save_and_load(obj: object) -> None:
    file = io.BytesIO()
    _torch().save(obj, file)
    _torch().load(io.BytesIO(file.getvalue()), weights_only=True)


def forget_process_group() -> Any:
    """Make this process look as if it had joined no group. Keep the result alive: freeing a group waits for threads."""
    world = getattr(sys.modules.get(names.GROUP_TABLES.module), names.GROUP_TABLES.attribute, None)
    group = getattr(world, "default_pg", None)
    if world is not None and group is not None:
        world.default_pg = None
    return group


def cuda_is_initialised() -> bool:
    return (torch := _torch()) is not None and bool(torch.cuda.is_initialized())


def is_bad_cuda_fork() -> bool:
    """In a forked child: whether the parent had touched the CUDA driver, even without initialising torch.cuda."""
    is_marked = (torch := _torch()) is not None and names.IN_BAD_FORK.value()
    return bool(is_marked and torch.cuda.device_count())  # a CUDA build marks it even where there is no GPU to lose


def weights_only_unpickler() -> Any:
    """The class behind `torch.load(weights_only=True)`, or None if this torch keeps it elsewhere."""
    return names.WEIGHTS_UNPICKLER.value


def load_weights_only(payload: bytes, persistent_load: Any) -> Any:
    unpickler = weights_only_unpickler()(io.BytesIO(payload), encoding="utf-8")
    unpickler.persistent_load = persistent_load
    return unpickler.load()
