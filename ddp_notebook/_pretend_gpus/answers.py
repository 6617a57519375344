"""What `torch.cuda` and `torch.accelerator` say of pretend GPUs."""

import logging
import sys
import types
from typing import Any, NoReturn

import psutil
import torch

from ddp_notebook._internals import patching
from ddp_notebook._pretend_gpus import marks
from ddp_notebook._pretend_gpus.gaps import NeedsRealCuda
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.operations import LEGACY_TYPES
from ddp_notebook._pretend_gpus.stand_ins import nothing, wrap


def modules() -> tuple[Any, ...]:
    paths = ("cuda", "cuda.memory", "cuda.random", "cuda.streams", "cuda.graphs", "accelerator", "accelerator.memory")
    return tuple(filter(None, (sys.modules.get(f"torch.{name}") for name in paths)))


def choose_devices(mode: Pretence) -> None:
    """The part that also holds where a real GPU stands behind them."""
    devices = mode.devices

    def current_device() -> int:
        # Triton hands the number to the driver itself.
        if devices.are_real and (not mode.is_believed or sys._getframe(1).f_globals["__name__"].startswith("triton")):
            return devices.real.index
        devices.start()
        return devices.current

    def set_device(device: Any) -> None:
        devices.choose(devices.index_of(device))

    def name_device(context: Any, device: Any) -> None:
        context.idx, context.prev_idx = devices.index_of(device), -1

    patching.replace_in(
        (torch.cuda, torch.accelerator),
        is_available=lambda: devices.count() > 0,
        device_count=devices.count,
        **dict.fromkeys(("current_device", "current_device_index", "current_device_idx"), current_device),
        **dict.fromkeys(("set_device", "set_device_index", "set_device_idx"), set_device),
        **dict.fromkeys(("_exchange_device", "_maybe_exchange_device"), devices.choose),
        device_index=lambda device: torch.cuda.device(-1 if device is None else device),
    )
    patching.replace((torch.cuda.device, "__init__"), name_device)
    patching.replace_in((torch.distributed, torch.distributed.distributed_c10d), is_nccl_available=lambda: True)


def install(mode: Pretence) -> None:
    """The rest, where there is no GPU at all."""
    devices, cuda = mode.devices, torch.device("cuda")
    total = psutil.virtual_memory().total

    def properties(device: Any = None) -> Any:
        index = devices.require(devices.index_of(device))
        return types.SimpleNamespace(
            name="Pretend GPU",
            major=8,
            minor=0,
            total_memory=total,
            multi_processor_count=1,
            max_threads_per_multi_processor=2048,
            warp_size=32,
            is_integrated=0,
            is_multi_gpu_board=0,
            gcnArchName="Pretend GPU",
            uuid=f"pretend-{devices.names()[index]}",
        )

    def now(device: Any = None) -> int:
        return marks.allocated[devices.index_of(device)]

    def most(device: Any = None) -> int:
        return marks.peak[devices.index_of(device)]

    def reset_peak(device: Any = None) -> None:
        marks.peak[devices.index_of(device)] = now(device)

    def statistics(device: Any = None) -> dict[str, int]:
        kinds = ("allocated", "reserved", "active", "requested")
        sizes = {f"{kind}_bytes.all.{when}": read(device) for kind in kinds for when, read in moments.items()}
        return _Zeros(sizes | {"num_alloc_retries": 0, "num_ooms": 0})

    moments = {"current": now, "peak": most}
    patching.replace_in(
        modules(),
        **dict.fromkeys(("init", "_lazy_init"), devices.start),
        is_initialized=lambda: devices.is_started,
        synchronize=lambda device=None: devices.start(),
        current_accelerator=lambda check_available=False: cuda,
        get_device_properties=properties,
        get_arch_list=lambda: ["sm_80"],
        **dict.fromkeys(("is_bf16_supported", "is_tf32_supported", "can_device_access_peer"), lambda *_, **__: True),
        is_current_stream_capturing=lambda: False,
        **dict.fromkeys(("memory_allocated", "memory_reserved", "memory_cached", "device_memory_used"), now),
        **dict.fromkeys(("max_memory_allocated", "max_memory_reserved", "max_memory_cached"), most),
        **dict.fromkeys(
            ("reset_peak_memory_stats", "reset_max_memory_allocated", "reset_max_memory_cached"), reset_peak
        ),
        **dict.fromkeys(("mem_get_info", "get_memory_info"), lambda device=None: (total - now(device), total)),
        memory_stats=statistics,
        memory_summary=lambda device=None, abbreviated=False: f"Pretend GPU: {now(device):,} bytes in tensors",
        memory_snapshot=lambda *_, **__: [],
        get_allocator_backend=lambda: "native",
        **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), lambda *_, **__: 0),
        **dict.fromkeys(("empty_cache", "empty_host_cache", "ipc_collect", "reset_accumulated_memory_stats"), nothing),
        **dict.fromkeys(("set_per_process_memory_fraction", "set_sync_debug_mode", "_sleep"), nothing),
        **dict.fromkeys(("_record_memory_history", "_dump_snapshot", "_set_allocator_settings"), nothing),
        **dict.fromkeys(("CUDAGraph", "graph", "graph_pool_handle", "make_graphed_callables"), _Graph),
    )
    patching.replace_in((torch.cuda.nvtx,), **dict.fromkeys(("range_push", "range_pop", "mark"), nothing))
    patching.replace_in((torch.cuda.profiler,), start=nothing, stop=nothing)
    patching.replace_in((torch.cuda.nccl,), version=lambda: (2, 21, 5))
    patching.replace_in((torch.backends.cuda,), is_built=lambda: True)
    patching.replace((torch.backends.cudnn, "is_acceptable"), lambda tensor: False)
    patching.replace_in((torch.version,), cuda=torch.version.cuda or "12.4")
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not found" not in record.msg)
    patching.replace_in((torch._C,), _get_accelerator=lambda check=False: cuda)
    patching.replace((torch._C, "_cuda_clearCublasWorkspaces"), nothing, create=True)
    for name in LEGACY_TYPES:
        patching.replace(
            (torch.cuda, f"{name}Tensor"), _Legacy(f"{name}Tensor", (), {"__module__": "torch.cuda"}), create=True
        )
    wrap((torch, "set_default_tensor_type"), _set_default_tensor_type)


class _Zeros(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return 0


class _Graph:
    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NeedsRealCuda("a CUDA graph can only be captured on a real GPU")


class _Legacy(type):
    """Of `torch.cuda.FloatTensor` and its kin."""

    def __call__(cls, *args: Any, device: Any = None, **kwargs: Any) -> Any:
        return getattr(torch, cls.__name__)(*args, **kwargs).cuda(device)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.type() == f"torch.cuda.{cls.__name__}"


def _set_default_tensor_type(original: Any, kind: Any) -> None:
    name = kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"
    original(name.replace(".cuda.", "."))
    torch.set_default_device("cuda" if ".cuda." in name else None)
