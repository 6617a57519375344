"""Reads versions, devices, limits and variables."""

import contextlib
import importlib.metadata
import multiprocessing
import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

import psutil

from ddp_notebook._frameworks import PACKAGES

DISTRIBUTED_VARIABLE = re.compile(
    r"(NCCL|GLOO|TORCH|PYTORCH|TORCHELASTIC|CUDA|CUBLAS|MASTER|ACCELERATE|PL|LT)_\w+"
    r"|(LOCAL_|GROUP_|NODE_)?(RANK|WORLD_SIZE)|(OMP|MKL)_NUM_THREADS|TOKENIZERS_PARALLELISM"
    r"|SLURM_(NTASKS|NTASKS_PER_NODE|NNODES|PROCID|LOCALID)"
)
_SECRET_VARIABLE = re.compile(r"TOKEN(?!IZER)|KEY|SECRET|PASS|CREDENTIAL")
_LIBRARIES = (*PACKAGES.values(), "deepspeed", "torchvision", "numpy")
_NOTEBOOK = ("ipython", "ipykernel", "ipywidgets", "jupyterlab", "ddp-notebook")
_SECONDS_FOR_NVIDIA_SMI = 10


@dataclass(frozen=True)
class Gpu:
    name: str
    memory: str
    driver: str


@dataclass(frozen=True)
class Facts:
    torch: str
    cuda: str  # the version that torch was built with; empty for a CPU build
    cuda_initialised: bool
    nccl: str
    backends: tuple[str, ...]
    gpus: tuple[Gpu, ...]
    cores: int
    start_method: str
    sharing_strategy: str
    descriptors: tuple[int, int] | None  # the soft and hard limits
    shared_memory: tuple[int, int] | None  # free and total bytes
    variables: Mapping[str, str]
    interfaces: tuple[str, ...]
    imported: frozenset[str]


def gather() -> Facts:
    import torch
    import torch.distributed as dist

    backends = tuple(
        name for name in ("gloo", "nccl", "mpi") if dist.is_available() and dist.is_backend_available(name)
    )
    return Facts(
        torch=str(torch.__version__),
        cuda=torch.version.cuda or "",
        cuda_initialised=torch.cuda.is_initialized(),
        nccl=".".join(map(str, torch.cuda.nccl.version())) if "nccl" in backends else "",
        backends=backends,
        gpus=_gpus(),
        cores=len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1,
        # Asking without allow_none would fix the method, and the user's set_start_method would then raise.
        start_method=multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0],
        sharing_strategy=torch.multiprocessing.get_sharing_strategy(),
        descriptors=_descriptors(),
        shared_memory=_shared_memory(),
        variables={name: _shown(name) for name in sorted(os.environ) if DISTRIBUTED_VARIABLE.fullmatch(name)},
        interfaces=tuple(psutil.net_if_addrs()),
        imported=frozenset(sys.modules),
    )


def rows(facts: Facts) -> tuple[tuple[str, str], ...]:
    state = "initialised" if facts.cuda_initialised else "not initialised"
    gpus = "; ".join(f"{index}: {gpu.name}, {gpu.memory}" for index, gpu in enumerate(facts.gpus))
    shared = "{} free of {}".format(*map(size, facts.shared_memory)) if facts.shared_memory else "none"
    limits = ["unlimited" if limit < 0 else str(limit) for limit in facts.descriptors or ()]
    return (
        ("Python", platform.python_version()),
        ("Platform", platform.platform()),
        ("torch", facts.torch),
        ("CUDA", f"{facts.cuda}, {state} in this process" if facts.cuda else "not in this build of torch"),
        ("NCCL", facts.nccl or "not in this build of torch"),
        ("Backends", ", ".join(facts.backends) or "none"),
        ("GPUs", f"{gpus} (driver {facts.gpus[0].driver})" if gpus else "none found by nvidia-smi"),
        ("CPU", f"{facts.cores} cores, {size(psutil.virtual_memory().total)} of memory"),
        *((name, version) for name in _LIBRARIES + _NOTEBOOK if (version := installed(name))),
        ("Start method", facts.start_method),
        ("Sharing strategy", facts.sharing_strategy),
        ("Descriptor limit", "{} (hard limit {})".format(*limits) if limits else "none"),
        ("/dev/shm", shared),
        *(
            [(name, value or "(empty)") for name, value in facts.variables.items()]
            or [("Distributed variables", "none set")]
        ),
    )


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return ""


def _shown(name: str) -> str:
    """The table is made to be pasted in public."""
    if _SECRET_VARIABLE.search(name):
        return "(hidden)"
    home = os.path.expanduser("~").rstrip(os.sep)
    return re.sub(re.escape(home) + r"(?![\w.-])", "~", os.environ[name]) if home else os.environ[name]


def _gpus() -> tuple[Gpu, ...]:
    """Torch would initialise CUDA to name them, after which this process could no longer fork workers."""
    command = ["nvidia-smi", "--query-gpu=name,memory.total,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(command, capture_output=True, text=True, timeout=_SECONDS_FOR_NVIDIA_SMI, check=True)
    except (OSError, subprocess.SubprocessError):
        return ()
    fields = (line.rsplit(", ", 2) for line in listed.stdout.splitlines())
    return tuple(Gpu(*row) for row in fields if len(row) == 3)


def _descriptors() -> tuple[int, int] | None:
    with contextlib.suppress(ImportError):
        import resource

        return resource.getrlimit(resource.RLIMIT_NOFILE)
    return None


def _shared_memory() -> tuple[int, int] | None:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return usage.free, usage.total
    return None
