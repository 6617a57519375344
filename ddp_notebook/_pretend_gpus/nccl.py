"""Pretend NCCL: gloo, held to NCCL's rules. Unlike NCCL, it makes the caller wait."""

import functools
import inspect
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._internals import names, operators, patching, torch_cuda, torch_distributed
from ddp_notebook._pretend_gpus import gloo, marks
from ddp_notebook._pretend_gpus.devices import CPU
from ddp_notebook._pretend_gpus.mode import Pretence
from ddp_notebook._pretend_gpus.operations import tensors_in
from ddp_notebook._pretend_gpus.stand_ins import wrap

# By operator, the arguments that NCCL reads or writes in place. It flattens lists into a buffer of its own.
_CONTIGUOUS = {
    **dict.fromkeys(("allreduce_", "reduce_", "broadcast_"), ("tensors",)),
    "allgather_": ("input_tensors",),
    "_allgather_base_": ("input_tensor", "output_tensor"),
    "alltoall_base_": ("input", "output"),
}
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class _Group:
    def __init__(self, store: dist.Store, *, takes_cpu: bool) -> None:
        self.store, self.takes_cpu = dist.PrefixStore("pretend", store), takes_cpu
        self.claimed: set[int] = set()


class Nccl:
    def __init__(self, mode: Pretence) -> None:
        self.mode = mode
        self._groups: dict[str, _Group] = {}
        self._messages = gloo.Messages()
        c10d = dist.distributed_c10d  # a build without NCCL has neither its default timeout nor its class
        patching.replace_in((c10d,), default_pg_nccl_timeout=c10d.default_pg_nccl_timeout or dist.default_pg_timeout)
        vars(c10d).setdefault("ProcessGroupNCCL", type("ProcessGroupNCCL", (), {}))
        wrap(names.NEW_GROUP, self._on_new_group)
        wrap(names.OBJECTS_DEVICE, self._objects_device)
        wrap((dist.ProcessGroup, "barrier"), self._on_barrier)
        if hasattr(dist.ProcessGroup, "shutdown"):  # not in torch 2.6
            wrap((dist.ProcessGroup, "shutdown"), self._on_shutdown)
        for name in (names.VERIFY_MODEL, names.BROADCAST_MODEL):  # they pass copies that Python never sees
            wrap(name, self._on_model)
        for operator in torch_distributed.C10D_OPERATORS:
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
        if backends.get("cuda") != "nccl":
            return original(*call.args, **call.kwargs)
        call.arguments.update(backend=dist.Backend("gloo"), backend_options=None)
        made, store = original(*call.args, **call.kwargs)
        if isinstance(made, dist.ProcessGroup):
            torch_cuda.rename_backend(made, asked)
            self._groups[made.group_name] = _Group(store, takes_cpu="cpu" in backends)
            if device is not None:
                self.mode.on_landing(device.index, "named")
                self._claim(made, device.index)
        return made, store

    def _objects_device(self, original: Callable[..., str], group: Any = None) -> str:
        known = self._groups.get(getattr(group or dist.group.WORLD, "group_name", ""))
        return "cuda" if known and not known.takes_cpu else original(group)

    def _on_barrier(self, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        options = kwargs.get("opts", args[0] if args else None)
        if isinstance(options, dist.BarrierOptions):
            if options.device_ids and group.group_name in self._groups:
                self.mode.on_landing(self.mode.devices.require(options.device_ids[0]), "named")
                self._claim(group, options.device_ids[0])
            options.device, options.device_ids = CPU, []
        return original(group, *args, **kwargs)

    def _on_shutdown(self, original: Callable[..., None], group: dist.ProcessGroup) -> None:
        known = self._groups.pop(group.group_name, None)
        if known and known.claimed:
            known.store.set(f"left {os.environ['RANK']}", "")
            # It polls, since a wait inside the store would not hear the signal that stops a rank.
            while not all(self._is_gone(known, rank) for rank in dist.get_process_group_ranks(group)):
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
            if not self._admit(group, list(tensors_in(list(arguments.values())))):
                return proceed()
            if operator == "recv_any_source_":
                raise RuntimeError("ProcessGroupNCCL does not support recvAnysource")
            for tensor in tensors_in([arguments[name] for name in _CONTIGUOUS.get(operator, ())]):
                if tensor.is_sparse:
                    raise ValueError("NCCL takes only dense tensors. Turn off sparse gradients, or use gloo.")
                if not any(tensor.is_contiguous(memory_format=each) for each in _FORMATS):
                    raise ValueError("Tensors must be contiguous")
            if "tag" in arguments:
                return self._messages.pass_on(operator, arguments, proceed)
            return gloo.run(operator, arguments, group, proceed)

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
        known.store.set(f"used by {me}", "")
        name = f"{os.environ.get('GROUP_RANK', 0)} {self.mode.devices.names()[gpu]} {len(known.claimed)}"
        if (owner := known.store.compare_set(f"gpu {name}", "", me).decode()) != me:
            raise dist.DistBackendError(
                f"NCCL error: invalid usage\nDuplicate GPU detected: rank {me} and rank {owner} are both on cuda:{gpu}"
            )
        known.claimed.add(gpu)
