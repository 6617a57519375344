"""A CUDA kernel for each of ATen's CPU kernels, with CUDA's rules about devices, waiting and failing."""

import contextlib
import ctypes

import torch

from simcuda import native, runtime, stream
from simcuda.tensors import CPU_KEYS, listed, mapped, on_host, relabel

_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex", "is_set_to", "set_"}
_READS = {
    *("_local_scalar_dense", "nonzero", "masked_select", "equal"),
    *("_unique2", "unique_dim", "unique_consecutive", "bincount"),
}
_TAKE_CPU_TENSORS = {"index", "_index_put_impl_", "_ctc_loss"}
_library = torch.library.Library("aten", "IMPL")
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key


def install():
    for full in torch._C._dispatch_get_all_op_names():
        is_wanted = full.startswith("aten::") and _has_kernel(full, "CPU") and "_fused_sdp_choice" not in full
        if is_wanted and not _has_kernel(full, "CUDA") and not _has_kernel(full, "CompositeImplicitAutograd"):
            _register(full)
    _library.impl("copy_", _copy, "CUDA")
    _library.impl("record_stream", lambda *_: None, "CUDA")
    _library.impl("_fused_sdp_choice", lambda *_, **__: 0, "CUDA")
    _library.impl("convolution_overrideable", lambda *_: None, "CUDA")
    for full in ("aten::convolution", "aten::convolution_backward", "aten::native_group_norm_backward"):
        if not _has_kernel(full, "CUDA"):
            _register(full)
    _library.impl("is_pinned", lambda *_, **__: True, "CPU")  # DDP's reducer asserts it


def _register(full):
    name, _, overload = full.removeprefix("aten::").partition(".")
    _library.impl(full, _Kernel(getattr(getattr(torch.ops.aten, name), overload or "default"), name), "CUDA")


@contextlib.contextmanager
def _below_autograd():
    with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
        yield


class _Kernel:
    def __init__(self, op, name):
        self.op, self.name, schema = op, name, op._schema
        self.names = [argument.name for argument in schema.arguments]
        self.written = [each.name for each in schema.arguments if each.alias_info and each.alias_info.is_write]
        self.only_writes = self.written and all(result.alias_info for result in schema.returns)

    def __call__(self, /, *args, **kwargs):
        if self.name in _VIEWS:
            return self.op.redispatch(CPU_KEYS, *args, **kwargs)
        if stream.is_failure_seen:
            stream.raise_if_failed()
        with _below_autograd():
            return _resize(*args[:2]) if self.name == "resize_" else self._launch(args, kwargs)

    def _launch(self, args, kwargs):
        tensors = listed((args, list(kwargs.values())))
        index = self._index(tensors, kwargs.get("device"))
        if self.name in _READS:
            stream.synchronize()
        twins = {id(tensor): on_host(tensor) for tensor in tensors}
        given = dict(zip(self.names, args, strict=False)) | kwargs
        outputs = listed([given.get(name) for name in self.written])
        args = mapped(lambda tensor: twins[id(tensor)], args)
        kwargs = {
            name: "cpu" if name == "device" else mapped(lambda tensor: twins[id(tensor)], value)
            for name, value in kwargs.items()
        }
        if stream.queue and self.only_writes and all(output.numel() for output in outputs):
            stream.enqueue(lambda: self.op(*args, **kwargs))
            return None if not self.op._schema.returns else outputs[0] if len(outputs) == 1 else tuple(outputs)
        if stream.queue and self.written:
            stream.synchronize()
        result = self._compute(args, kwargs, is_late=bool(stream.queue and tensors))
        for output in outputs:
            twin = twins[id(output)]
            if twin.shape != output.shape or twin.data_ptr() != output.data_ptr():
                _point(output, relabel(twin, index), twin.storage_offset(), twin.shape, twin.stride())
        back = {id(twins[id(output)]): output for output in outputs}
        return mapped(lambda tensor: back[id(tensor)] if id(tensor) in back else relabel(tensor, index), result)

    def _index(self, tensors, device):
        places = {
            each.device for each in tensors if each.is_cuda or (each.dim() and self.name not in _TAKE_CPU_TENSORS)
        }
        if len(places) > 1:
            found = " and ".join(sorted(map(str, places))[-2:])
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, {found}!"
            )
        device = device or next(iter(places))
        index = -1 if device.type == "cpu" else native.sim_get() if device.index is None else device.index
        if index >= runtime.count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return index

    def _compute(self, args, kwargs, *, is_late):
        """Behind a collective, the first run gives only the shapes, and the values come from a second."""
        try:
            result = self.op(*args, **kwargs)
        except (IndexError, RuntimeError) as error:
            if "out of" not in str(error) or self.written:
                raise
            if not is_late:  # a kernel's assert is sticky, and is seen only at a later read
                stream.failed_kernel = error
            harmless = mapped(lambda tensor: tensor if tensor.is_floating_point() else torch.zeros_like(tensor), args)
            result = self.op(*harmless, **kwargs)

        def fill():
            for early, late in zip(listed(result), listed(self.op(*args, **kwargs)), strict=True):
                early.copy_(late)

        if is_late:
            stream.enqueue(fill)
        return result


def _point(tensor, source, *layout):
    torch.ops.aten.set_.source_Storage_storage_offset.redispatch(CPU_KEYS, tensor, source.untyped_storage(), *layout)


def _resize(tensor, shape):
    strides, offset = torch.empty(shape, device="meta").stride(), tensor.storage_offset()
    needed = offset + torch.Size(shape).numel() if all(shape) else 0
    if needed * tensor.element_size() <= tensor.untyped_storage().nbytes():
        return torch.ops.aten.as_strided_.default(tensor, shape, strides, offset)
    if tensor.numel():
        stream.synchronize()
    room, old = torch.empty(needed, dtype=tensor.dtype), on_host(tensor).untyped_storage()
    ctypes.memmove(room.data_ptr(), old.data_ptr(), old.nbytes())
    _point(tensor, relabel(room, tensor.device.index), offset, shape, strides)
    return tensor


def _copy(target, source, non_blocking=False):
    with _below_autograd():
        into, values = on_host(target), on_host(source)
        if not target.is_cuda:
            stream.synchronize()
        if stream.queue and target.is_cuda:
            values = values if source.is_cuda else values.clone()
            stream.enqueue(lambda: into.copy_(values))
        else:
            into.copy_(values)
    return target
