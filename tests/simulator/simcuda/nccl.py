"""NCCL, as a second gloo that torch's own `init_process_group` builds and the stream feeds."""

import warnings

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from simcuda import stream
from simcuda.tensors import CPU_KEYS, listed, mapped, on_host

_library = torch.library.Library("c10d", "IMPL")
_shutdown = dist.ProcessGroup.shutdown
_backends = []  # kept alive, so that each keeps its Python class and its id
_communicators = set()
_twins = {}


class ProcessGroupNCCL(dist.ProcessGroupGloo):
    class Options:
        _timeout = None

    def __init__(self, store, rank, size, options):
        super().__init__(store, rank, size, timeout=options._timeout)
        self.shared = store
        _backends.append(self)

    def _group_start(self):
        """torch calls it only to abort."""
        stream.aborted.set()

    def _group_end(self):
        pass


def install():
    c10d.ProcessGroupNCCL = dist.ProcessGroupNCCL = ProcessGroupNCCL
    c10d._NCCL_AVAILABLE = True
    torch.cuda.nccl.version = lambda: (2, 0, 0)
    dist.ProcessGroup.shutdown = _shut_down
    dist.Logger.set_runtime_stats_and_log = lambda self: None  # DDP's reducer has no timer for this device
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about replacing a kernel
        for full in torch._C._dispatch_get_all_op_names():
            if full.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(full, "CUDA"):
                _library.impl(full, _Collective(full.removeprefix("c10d::")), "CUDA")


class _Collective:
    def __init__(self, name):
        self.name, self.op = name, getattr(torch.ops.c10d, name).default
        arguments = self.op._schema.arguments
        self.names = [argument.name for argument in arguments]
        self.defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}

    def __call__(self, *args):
        given = self.defaults | dict(zip(self.names, args, strict=False))
        group = dist.ProcessGroup.unbox(given["process_group"])
        backend = group._get_backend(torch.device("cuda"))
        given |= {"process_group": _twin(group, backend).boxed(), "tag": 0}  # NCCL ignores tags
        hosted = [mapped(on_host, given[name]) for name in self.names]
        if not isinstance(backend, ProcessGroupNCCL):
            return self._with_gloo(args, hosted)
        tensors = listed(args)
        self._require_what_nccl_takes(tensors)
        _connect(backend, tensors[0].device.index, given.get("dst", given.get("src")))
        stream.enqueue(lambda: self._carry_out(hosted))
        if self.name == "barrier":
            stream.synchronize()
        work = torch.ops.sim.no_work.default() if given.get("async_op") is False else _done(listed(args[0]))
        return work if len(self.op._schema.returns) == 1 else (args[0], work)

    def _with_gloo(self, args, hosted):
        """Its Work blocks the host, on a GPU too."""
        if self.name in ("send", "recv_"):
            raise RuntimeError("gloo cannot send a CUDA tensor: writev: Bad address")
        if "gather" in self.name and "coalesced" in self.name:
            raise RuntimeError("gloo's coalesced gathers crash on CUDA tensors (pytorch issue 152645)")
        result = self.op.redispatch(CPU_KEYS, *hosted)
        return (args[0], result[-1]) if isinstance(result, tuple) else result

    def _require_what_nccl_takes(self, tensors):
        if not all(tensor.is_cuda for tensor in tensors):
            raise ValueError("Tensors must be CUDA and dense")
        if self.name != "barrier" and not all(map(torch.ops.aten.is_non_overlapping_and_dense, tensors)):
            raise ValueError("Tensors must be contiguous")
        if self.name in ("recv_any_source_", "monitored_barrier_"):
            raise RuntimeError(f"ProcessGroupNCCL does not support {self.name}")

    def _carry_out(self, hosted):
        result = self.op.redispatch(CPU_KEYS, *hosted)
        dist.Work.unbox(result[-1] if isinstance(result, tuple) else result).wait()


def _done(tensors):
    future = torch.futures.Future()
    future.set_result(tensors)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def _twin(group, backend):
    """A group that sends CPU tensors to this backend."""
    if id(backend) not in _twins:
        twin = _twins[id(backend)] = dist.ProcessGroup(group.rank(), group.size())
        twin._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
        _backends.append(backend)
    return _twins[id(backend)]


def _connect(backend, index, peer):
    """A communicator is made at its first use, which blocks the host until the peers do the same."""
    ranks = list(range(backend.size())) if peer is None else sorted((backend.rank(), peer))
    key = f"{'all' if peer is None else 'pair'}{ranks}"
    if (id(backend), key) not in _communicators:
        backend.shared.set(f"{key}/{backend.rank()}", str(index))
        if len({backend.shared.get(f"{key}/{rank}") for rank in ranks}) < len(ranks):
            raise dist.DistBackendError("NCCL error: invalid usage\nDuplicate GPU detected")
        _communicators.add((id(backend), key))


def _shut_down(group):
    """ncclCommFinalize waits for queued work, and ncclCommDestroy for the machine's peers (pytorch PR 141510)."""
    backend = group._get_backend(torch.device("cuda"))
    if any(owner == id(backend) for owner, _ in _communicators):
        stream.synchronize()
        backend.shared.set(f"bye/{backend.rank()}", "")
        backend.shared.wait([f"bye/{rank}" for rank in range(backend.size())])
    _shutdown(group)
