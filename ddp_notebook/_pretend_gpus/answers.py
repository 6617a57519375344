"""What `torch.cuda` and `torch.accelerator` say of pretend GPUs."""

import dataclasses
import logging
import sys
from typing import Any, NoReturn

import psutil
import torch

from ddp_notebook._internals import names, patching
from ddp_notebook._internals.lookup import Name
from ddp_notebook._pretend_gpus import marks
from ddp_notebook._pretend_gpus.gaps import NeedsRealCuda
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.stand_ins import nothing


@dataclasses.dataclass(frozen=True)
class PretendProperties:
    """An A100's, but for its name and memory."""

    total_memory: int
    uuid: str
    name: str = "Pretend GPU"
    gcnArchName = name
    major, minor, multi_processor_count, warp_size = 8, 0, 108, 32
    max_threads_per_multi_processor, max_threads_per_block, regs_per_multiprocessor = 2048, 1024, 65536
    shared_memory_per_block, shared_memory_per_block_optin, shared_memory_per_multiprocessor = 49152, 166912, 167936
    L2_cache_size, clock_rate, memory_clock_rate, memory_bus_width = 40 * 2**20, 1_410_000, 1_215_000, 5120
    is_integrated = is_multi_gpu_board = pci_bus_id = pci_device_id = pci_domain_id = 0


def modules() -> tuple[Any, ...]:
    paths = ("cuda", "cuda.memory", "cuda.random", "cuda.streams", "cuda.graphs", "accelerator", "accelerator.memory")
    return tuple(filter(None, (sys.modules.get(f"torch.{name}") for name in paths)))


def replace_private(name: Name, value: object) -> None:
    """Also in those of `modules` that have imported it."""
    patching.replace(name, value)
    patching.replace_in(modules(), **{name.attribute: value})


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
        device_index=lambda device: torch.cuda.device(-1 if device is None else device),
    )
    for name in (names.CHOOSE_DEVICE, names.EXCHANGE_DEVICE):
        patching.replace(name, devices.choose)
    patching.replace((torch.cuda.device, "__init__"), name_device)
    patching.replace_in((torch.distributed, torch.distributed.distributed_c10d), is_nccl_available=lambda: True)


def install(mode: Pretence) -> None:
    """The rest, where there is no GPU at all."""
    devices, cuda = mode.devices, torch.device("cuda")
    total = psutil.virtual_memory().total

    def properties(device: Any = None) -> Any:
        index = devices.require(devices.index_of(device))
        return PretendProperties(total, f"pretend-{devices.names()[index]}")

    def now(device: Any = None) -> int:
        return marks.allocated[devices.index_of(device)]

    def most(device: Any = None) -> int:
        return marks.peak[devices.index_of(device)]

    def reset_peak(device: Any = None) -> None:
        marks.peak[devices.index_of(device)] = now(device)

    def statistics(device: Any = None) -> dict[str, int]:
        known = {f"{name}.all.{when}": read(device) for name in sizes for when, read in moments.items()}
        return _Zeros(known | {"num_alloc_retries": 0, "num_ooms": 0})

    sizes = [f"{kind}_bytes" for kind in ("allocated", "reserved", "active", "requested")]
    moments = {"current": now, "peak": most}
    patching.replace_in(
        modules(),
        init=devices.start,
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
        memory_stats_as_nested_dict=lambda device=None: {
            name: {"all": {when: read(device) for when, read in moments.items()}} for name in sizes
        },
        get_per_process_memory_fraction=lambda device=None: 1.0,
        memory_summary=lambda device=None, abbreviated=False: f"Pretend GPU: {now(device):,} bytes in tensors",
        memory_snapshot=lambda *_, **__: [],
        **dict.fromkeys(("host_memory_stats", "host_memory_stats_as_nested_dict"), _Zeros),
        **dict.fromkeys(("reset_peak_host_memory_stats", "reset_accumulated_host_memory_stats"), nothing),
        get_sync_debug_mode=lambda: 0,
        get_allocator_backend=lambda: "native",
        **dict.fromkeys(("utilization", "memory_usage", "temperature", "power_draw", "clock_rate"), lambda *_, **__: 0),
        **dict.fromkeys(("empty_cache", "empty_host_cache", "ipc_collect", "reset_accumulated_memory_stats"), nothing),
        **dict.fromkeys(("set_per_process_memory_fraction", "set_sync_debug_mode"), nothing),
        **dict.fromkeys(("CUDAGraph", "graph"), _CudaGraph),
        graph_pool_handle=lambda: (0, 1),
        make_graphed_callables=lambda callables, *_, **__: callables,
    )
    patching.replace_in(
        (torch.cuda.nvtx,), **dict.fromkeys(("range_push", "range_pop", "range_start", "range_end", "mark"), nothing)
    )
    patching.replace_in((torch.cuda.profiler,), start=nothing, stop=nothing)
    patching.replace_in((torch.cuda.nccl,), version=lambda: (2, 21, 5))
    patching.replace_in((torch.backends.cuda,), is_built=lambda: True)
    patching.replace((torch.backends.cudnn, "is_acceptable"), lambda tensor: False)
    patching.replace_in((torch.version,), cuda=torch.version.cuda or "12.4")
    logging.getLogger("torch.utils.flop_counter").addFilter(lambda record: "triton not found" not in record.msg)
    replace_private(names.CUDA_START, devices.start)
    patching.replace(names.CUDA_HAS_STARTED, True)  # only then does checkpointing keep the generators' states
    patching.replace(names.ACCELERATOR, lambda check=False: cuda)
    patching.replace(names.CLEAR_WORKSPACES, nothing, create=True)
    for name in names.IDLE_WITHOUT_CUDA:
        replace_private(name, nothing)


class _Zeros(dict[str, int]):
    def __missing__(self, key: str) -> int:
        return 0


class _CudaGraph:
    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise NeedsRealCuda("a CUDA graph can only be captured on a real GPU")
