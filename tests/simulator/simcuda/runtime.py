"""`torch.cuda`, with its rules about fork, and what DataParallel needs of it."""

import os
import types

import torch
import torch.nn.parallel.comm

from simcuda import native, stream

has_asked_the_driver = False
_is_bad_fork = False


def install():
    os.register_at_fork(after_in_child=_after_fork)
    vars(torch._C).update(
        _cuda_getDeviceCount=_ask_the_driver,
        _cuda_setDevice=_set_device,
        _cuda_getDevice=lambda: native.sim_get(),
        _accelerator_getDeviceIndex=_current,
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_clearCublasWorkspaces=_idle(),
        _cuda_emptyCache=_idle(),
        _scatter=_scatter,
        _gather=_gather,
        _broadcast_coalesced=_broadcast,
    )
    vars(torch.cuda).update(
        _lazy_init=_start,
        _is_in_bad_fork=lambda: _is_bad_fork,
        _device_count_nvml=(lambda: -1) if "SIM_MIG" in os.environ else count,  # NVML cannot count such GPUs
        _exchange_device=_exchange,
        _maybe_exchange_device=_exchange,
        synchronize=stream.synchronize,
        get_device_properties=_properties,
        is_current_stream_capturing=lambda: stream.is_capturing,
        is_bf16_supported=lambda *_, **__: True,
        **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
        **{name: _idle() for name in ("set_stream", "empty_cache", "reset_peak_memory_stats")},
        **{f"{peak}memory_{kind}": lambda *_: 0 for peak in ("", "max_") for kind in ("reserved", "allocated")},
        CUDAGraph=_Graph,
    )
    for module in (torch.cuda, torch.cuda.random):
        vars(module).update(
            _lazy_call=_idle(),
            set_rng_state=_idle(),
            get_rng_state=lambda device=None: torch.zeros(16, dtype=torch.uint8),
            get_rng_state_all=lambda: [],  # noqa: PIE807
        )
    torch.storage._to = _move_storage
    torch.nn.parallel.comm.reduce_add_coalesced = _reduce


def count():
    present, visible = int(os.environ["SIM_GPUS"]), os.environ.get("CUDA_VISIBLE_DEVICES")
    return present if visible is None else min(present, len([name for name in visible.split(",") if name]))


def _idle():
    """Dynamo refuses one function under two of torch's names."""
    return lambda *_, **__: None


def _ask_the_driver():
    global has_asked_the_driver
    has_asked_the_driver = True
    return count()


def _start():
    if _is_bad_fork:
        raise RuntimeError(
            "Cannot re-initialize CUDA in forked subprocess. To use CUDA with multiprocessing, you must use the "
            "'spawn' start method"
        )
    if not _ask_the_driver():
        raise RuntimeError("No CUDA GPUs are available")
    torch.cuda._initialized = True


def _after_fork():
    global _is_bad_fork
    _is_bad_fork, torch.cuda._initialized = has_asked_the_driver, False
    stream.queue.clear()


def _current():
    _start()
    return native.sim_get()


def _set_device(index):
    if index >= 0:
        _start()
        if index >= count():
            error = torch.AcceleratorError("CUDA error: invalid device ordinal")
            error.error_code = 101
            raise error
        native.sim_set(index)


def _exchange(index):
    before = native.sim_get()
    _set_device(index)
    return before


def _properties(device=None):
    _start()
    return types.SimpleNamespace(name="Simulated GPU", major=8, minor=0, total_memory=2**34, multi_processor_count=40)


class _Stream:
    wait_stream = wait_event = record_event = record = wait = _idle()

    def __init__(self, device=None, **_):
        self.device = torch.device("cuda", native.sim_get())

    def synchronize(self):
        stream.synchronize()


class _Graph:
    """Unlike CUDA's, it does the work while it captures, and none when it is replayed."""

    def capture_begin(self):
        stream.is_capturing = True

    def capture_end(self):
        stream.is_capturing = False

    def replay(self):
        pass


def _move_storage(storage, device, non_blocking=False):
    _start()
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).to(device).untyped_storage()


def _scatter(tensor, devices, sizes, dim, streams):
    chunks = tensor.chunk(len(devices), dim) if sizes is None else tensor.split(sizes, dim)
    return [chunk.to(f"cuda:{index}") for chunk, index in zip(chunks, devices, strict=False)]


def _gather(tensors, dim, index):
    return torch.cat([tensor.to("cpu" if index == -1 else f"cuda:{index}") for tensor in tensors], dim)


def _broadcast(tensors, devices, size):
    return [[tensor.detach().to(f"cuda:{index}") for tensor in tensors] for index in devices]


def _reduce(rows, index=None, size=0):
    return tuple(sum(tensor.to(f"cuda:{index}") for tensor in column) for column in zip(*rows, strict=True))
