"""What c10d's operators take, and small questions about groups, DDP and autograd's engine."""

import functools
import itertools
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from ddp_notebook._internals import names

# Operator: its torch.distributed name, and the argument whose size must be the same on every rank.
C10D_OPERATORS = {
    "allreduce_": ("all_reduce", "tensors"),
    "allreduce_coalesced_": ("all_reduce", "tensors"),
    "broadcast_": ("broadcast", "tensors"),
    "reduce_": ("reduce", "tensors"),
    "allgather_": ("all_gather", "input_tensors"),
    "_allgather_base_": ("all_gather", "input_tensor"),
    "allgather_coalesced_": ("all_gather", "input_list"),
    "allgather_into_tensor_coalesced_": ("all_gather", "inputs"),
    "gather_": ("gather", "input_tensors"),
    "gather_into_tensor_": ("gather", "input_tensor"),
    "scatter_": ("scatter", "output_tensors"),
    "reduce_scatter_": ("reduce_scatter", "input_tensors"),
    "_reduce_scatter_base_": ("reduce_scatter", "input_tensor"),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", "inputs"),
    "alltoall_": ("all_to_all", "input_tensors"),
    "alltoall_base_": ("all_to_all", "input"),
    "barrier": ("barrier", ""),
    "monitored_barrier_": ("monitored_barrier", ""),
    "send": ("send", "tensors"),
    "recv_": ("recv", "tensors"),
    "recv_any_source_": ("recv", "tensors"),
}


def cpu_backend(group: dist.ProcessGroup) -> Any:
    return names.GROUP_BACKEND.value(group, torch.device("cpu"))


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def reduction_name(boxed: Any) -> str:
    """SUM, MAX and so on. Empty where it cannot be read."""
    try:
        return _reduction_name(boxed.op())
    except AttributeError:  # on torch 2.6 it has no methods, but torch.distributed's function still holds its options
        callers = itertools.islice(traceback.walk_stack(sys._getframe()), 20)
        caller = next((frame for frame, _ in callers if frame.f_globals is vars(distributed_c10d)), None)
        reduction = getattr(caller.f_locals.get("opts"), "reduceOp", None) if caller else None
        return "" if reduction is None else str(reduction.op.name)


@functools.cache
def _reduction_name(number: int) -> str:
    return dist.ReduceOp.RedOpType(number).name


def is_traced(tensor: torch.Tensor) -> bool:
    """A compiler's stand-in: a collective on it never reaches a peer."""
    return tensor.is_meta or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def abort_groups() -> None:
    """Frees a rank whose GPU waits in NCCL."""
    if hasattr(distributed_c10d, "ProcessGroupNCCL"):  # pretend NCCL has none
        names.ABORT_GROUPS.value()


def forget_groups() -> None:
    """What `destroy_process_group` does, without a word to any peer."""
    world = names.GROUP_TABLES.value
    names.SET_DEFAULT_GROUP.value(None)
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"):
        getattr(world, table).clear()
    world.pg_coalesce_state.clear()
    names.UNREGISTER_GROUPS.value()
    world.group_count = 0


def runs_the_engine(frame: FrameType) -> bool:
    """Whether this frame hands over to autograd's engine. It is then the innermost one when DDP's reducer calls."""
    is_named_so = frame.f_code.co_name in (names.RUN_BACKWARD.attribute, "backward")
    return is_named_so and str(frame.f_globals.get("__name__")).startswith("torch.autograd")


def backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return int(names.GRAPH_TASK_ID.value())


def in_backward() -> bool:
    return bool(names.GRAPH_TASK_ID.value() != -1)


def after_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in order when the graph is done, and one may queue another."""
    names.QUEUE_CALLBACK.value(callback)


def gradient_node(parameter: torch.Tensor) -> Any:
    """The autograd node that DDP hooks. Hooks on it leave no trace on the parameter."""
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(parameter).node


def ignored_names(module: torch.nn.Module) -> frozenset[str]:
    return frozenset(names.DDP_IGNORED.of(module))


def let_go_of_gradients(ddp: Any) -> None:
    """Its hooks would otherwise go on firing beside those of a new wrapper."""
    names.DDP_REMOVE_HOOKS.value(ddp)
