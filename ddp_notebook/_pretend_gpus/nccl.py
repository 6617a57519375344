"""Pretend NCCL: gloo, held to NCCL's rules. Unlike NCCL, it makes the caller wait."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._code import frames
from ddp_notebook._internals import names, operators, patching, torch_cuda, torch_distributed
from ddp_notebook._pretend_gpus import gloo, marks
from ddp_notebook._pretend_gpus.devices import CPU
from ddp_notebook._pretend_gpus.gaps import NeedsRealCuda
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._pretend_gpus.stand_ins import wrap

# By operator, the arguments that NCCL reads or writes in place. It flattens lists into a buffer of its own.
_CONTIGUOUS = {
    **dict.fromkeys(("allreduce_", "reduce_", "broadcast_"), ("tensors",)),
    "allgather_": ("input_tensors",),
    **dict.fromkeys(("_allgather_base_", "gather_into_tensor_"), ("input_tensor", "output_tensor")),
    "reduce_scatter_": ("output_tensors",),
    "alltoall_": ("input_tensors", "output_tensors"),
    "alltoall_base_": ("input", "output"),
}
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_UNREDUCIBLE = (torch.int16, torch.uint16, torch.uint32, torch.uint64)


class ProcessGroupNCCL:
    """For a build of torch that has no NCCL."""

    NCCLConfig = SimpleNamespace

    class Options:
        def __init__(self, is_high_priority_stream: bool = False) -> None:
            self.is_high_priority_stream, self.config = is_high_priority_stream, SimpleNamespace()


class _Group:
    def __init__(self, store: dist.Store, *, takes_cpu: bool, is_new: bool) -> None:
        self.store, self.takes_cpu = dist.PrefixStore("pretend", store), takes_cpu
        self.is_new = is_new  # it follows the rules of torch 2.15's backend
        self.bound: int | None = None  # the one GPU that it takes tensors from
        self.claimed: set[int] = set()


class Nccl:
    def __init__(self, mode: Pretence) -> None:
        self.mode = mode
        self._groups: dict[str, _Group] = {}
        self._messages = gloo.Messages()
        gloo.hear_of_factors()
        self._is_bound = False  # the default group has a device
        c10d = dist.distributed_c10d  # a build without NCCL has neither its default timeout nor its class
        patching.replace_in((c10d,), default_pg_nccl_timeout=c10d.default_pg_nccl_timeout or dist.default_pg_timeout)
        for module in (dist, c10d) if not hasattr(dist, "ProcessGroupNCCL") else ():
            patching.replace((module, "ProcessGroupNCCL"), ProcessGroupNCCL, create=True)
        wrap(names.START_COALESCING, self._on_start_coalescing)
        wrap(names.END_COALESCING, self._on_end_coalescing)
        wrap((c10d, "split_group"), self._on_split)
        wrap(names.NEW_GROUP, self._on_new_group)
        wrap(names.OBJECTS_DEVICE, self._objects_device)
        wrap((dist.ProcessGroup, "barrier"), self._on_barrier)
        if hasattr(dist.ProcessGroup, "shutdown"):  # not in torch 2.6
            wrap((dist.ProcessGroup, "shutdown"), self._on_shutdown)
        for name in (names.VERIFY_MODEL, names.BROADCAST_MODEL):  # they pass copies that Python never sees
            wrap(name, self._on_model)
        for operator in operators.collectives():
            operators.intercept(operator, functools.partial(self._on_operator, operator))

    def leave(self) -> None:
        """The rank is ending, so no peer's `destroy_process_group` need wait for it."""
        for group in self._groups.values():
            if group.claimed:
                group.store.set(f"left {os.environ['RANK']}", "")

    def _on_new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        asked, device = call.arguments["backend"], call.arguments.pop("device_id", None)
        backends = torch_cuda.backends_of(asked)
        if not backends.get("cuda", "").startswith("nccl"):
            return original(*call.args, **call.kwargs)
        call.arguments.update(backend=dist.Backend("gloo"), backend_options=None)
        made, store = original(*call.args, **call.kwargs)
        if isinstance(made, dist.ProcessGroup):
            torch_cuda.rename_backend(made, asked)
            known = _Group(store, takes_cpu="cpu" in backends, is_new=torch_cuda.is_new_nccl(backends["cuda"]))
            self._groups[made.group_name] = known
            self._is_bound |= device is not None or known.is_new
            if device is not None:
                known.bound = device.index
                self.mode.on_arrival(device.index, "named")
                self._claim(made, device.index)
            elif known.is_new and frames.users():  # the trial's ready group must leave CUDA for the code to start
                self._claim(made, self._bound_gpu(known))
        return made, store

    def _bound_gpu(self, group: _Group) -> int:
        """The new backend goes by the local rank, whichever GPU is current."""
        if group.bound is None:
            self.mode.devices.start()
            group.bound = int(os.environ.get("LOCAL_RANK", os.environ["RANK"])) % self.mode.devices.count()
        return group.bound

    def _on_split(
        self, original: Any, parent_pg: Any = None, split_ranks: Any = None, timeout: Any = None, *_: Any, **__: Any
    ) -> Any:
        parent = parent_pg or dist.group.WORLD
        if not split_ranks or not self._is_bound:
            return original(parent_pg, split_ranks)  # which refuses
        members, is_part = dist.get_process_group_ranks(parent), parent is not dist.group.WORLD
        splits = [[members[rank] for rank in ranks] for ranks in split_ranks]
        made = [dist.new_group(ranks, timeout, dist.get_backend(parent), None, is_part) for ranks in splits]
        return next((group for group in made if isinstance(group, dist.ProcessGroup)), None)

    def _on_start_coalescing(self, original: Callable[..., None], group: Any, *args: Any, **kwargs: Any) -> None:
        if group.group_name not in self._groups:
            return original(group, *args, **kwargs)
        self._messages.batch = []
        return None

    def _on_end_coalescing(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        if group.group_name not in self._groups:
            return original(group, *args, **kwargs)
        works, self._messages.batch = self._messages.batch or [], None
        for work in works:
            work.wait()
        return torch_cuda.finished_work([])

    def _objects_device(self, original: Callable[..., str], group: Any = None) -> str:
        known = self._groups.get(getattr(group or dist.group.WORLD, "group_name", ""))
        return "cuda" if known and not known.takes_cpu else original(group)

    def _on_barrier(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("opts", args[0] if args else None)
        if isinstance(options, dist.BarrierOptions):
            if options.device_ids and (known := self._groups.get(group.group_name)) and not known.is_new:
                self.mode.on_arrival(self.mode.devices.require(options.device_ids[0]), "named")
                self._claim(group, options.device_ids[0])
            options.device, options.device_ids = CPU, []
        return original(group, *args, **kwargs)

    def _on_shutdown(self, original: Callable[..., None], group: dist.ProcessGroup) -> None:
        known = self._groups.pop(group.group_name, None)
        if known and known.claimed:
            known.store.set(f"left {os.environ['RANK']}", "")
            members = dist.get_process_group_ranks(group)  # now, since a stop makes torch forget the group
            # It polls, since a wait inside the store would not hear the signal that stops a rank.
            while not all(self._is_gone(known, rank) for rank in members):
                time.sleep(0.01)
        original(group)

    @staticmethod
    def _is_gone(group: _Group, rank: int) -> bool:
        return group.store.check([f"left {rank}"]) or not group.store.check([f"used by {rank}"])

    def _on_model(self, original: Callable[..., Any], group: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(group, "group_name", "") in self._groups:
            with torch_cuda.without_modes():
                self._admit(group, tensors[:1])
        return original(group, tensors, *args, **kwargs)

    def _on_operator(self, operator: str, arguments: dict[str, Any], proceed: Callable[..., Any]) -> Any:
        group = torch_distributed.unbox_group(arguments["process_group"])
        with torch_cuda.without_modes():
            if "barrier" in operator or group.group_name not in self._groups:
                return proceed()
            if not self._admit(group, tensors := list(tensors_in(list(arguments.values())))):
                return proceed()
            _refuse_as_nccl_does(operator, arguments, tensors, is_new=self._groups[group.group_name].is_new)
            if "tag" in arguments:
                return self._messages.pass_on(operator, arguments, proceed)
            try:
                result = gloo.run(operator, arguments, group, proceed)
            except RuntimeError as error:
                if operator in torch_distributed.C10D_OPERATORS:
                    raise
                raise NeedsRealCuda(f"pretend NCCL cannot do c10d's {operator}") from error
            if self._messages.batch is not None:
                self._messages.batch.append(dist.Work.unbox(result[-1] if isinstance(result, tuple) else result))
            return result

    def _admit(self, group: dist.ProcessGroup, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether NCCL would take these, rather than the gloo beside it."""
        known = [mark for mark in map(marks.of, tensors) if mark is not None]
        gpu = next((mark.gpu for mark in known if mark.gpu is not None), None)
        if any(mark.gpu is None for mark in known):
            if gpu is None and self._groups[group.group_name].takes_cpu:
                return False
            refusal = RuntimeError("No backend type associated with device type cpu")
            raise self.mode.refuse(refusal if gpu is None else ValueError("Tensors must be CUDA and dense"), tensors)
        if gpu is not None:
            self._claim(group, gpu)
        return gpu is not None or not self._groups[group.group_name].takes_cpu

    def _claim(self, group: dist.ProcessGroup, gpu: int) -> None:
        known, me = self._groups[group.group_name], os.environ["RANK"]
        if gpu in known.claimed:
            return
        if known.is_new and gpu != self._bound_gpu(known):
            raise RuntimeError(
                f"ProcessGroupNCCL is bound to device cuda:{known.bound} but an operation was issued on cuda:{gpu}"
            )
        if known.bound not in (None, gpu):
            raise dist.DistBackendError(
                f"Tensor found on device cuda:{gpu} but backend constrained to cuda:{known.bound}"
            )
        known.store.set(f"used by {me}", "")
        name = f"{os.environ.get('GROUP_RANK', 0)} {self.mode.devices.names()[gpu]} {len(known.claimed)}"
        if (owner := known.store.compare_set(f"gpu {name}", "", me).decode()) != me:
            raise dist.DistBackendError(
                f"NCCL error: invalid usage\nDuplicate GPU detected: rank {me} and rank {owner} are both on cuda:{gpu}"
            )
        known.claimed.add(gpu)


def _refuse_as_nccl_does(
    operator: str, arguments: dict[str, Any], tensors: list[torch.Tensor], *, is_new: bool
) -> None:
    if operator == "recv_any_source_":
        raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
    if any(tensor.is_sparse for tensor in tensors):
        raise ValueError("NCCL takes only dense tensors. Turn off sparse gradients, or use gloo.")
    first = tensors[0]
    if (
        "tag" in arguments
        and not first.permute(sorted(range(first.dim()), key=first.stride, reverse=True)).is_contiguous()
    ):
        raise ValueError("Tensors for P2P must be non-overlapping and dense")
    in_place = ("tensors",) if is_new and "tag" in arguments else _CONTIGUOUS.get(operator, ())
    for tensor in tensors_in([arguments[name] for name in in_place]):
        if not any(tensor.is_contiguous(memory_format=each) for each in _FORMATS):
            raise ValueError("Tensors must be contiguous")
    if "reduce_op" in arguments:
        reduction, dtype = torch_distributed.reduction_name(arguments["reduce_op"]), first.dtype
        if reduction in ("BAND", "BOR", "BXOR"):
            raise ValueError(f"Cannot use ReduceOp.{reduction} with NCCL")
        needs_fractions = reduction == "PREMUL_SUM" and not dtype.is_floating_point
        if dtype in _UNREDUCIBLE or needs_fractions or (reduction, dtype) == ("AVG", torch.bool):
            raise TypeError(f"NCCL cannot reduce {dtype} with ReduceOp.{reduction}")
