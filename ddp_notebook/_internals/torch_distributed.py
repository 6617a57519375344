"""The private names behind the probes: c10d's operators, DDP's forward, autograd's callbacks, loaders' iterators."""

import functools
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

from ddp_notebook._internals.wrapping import Seam

Observer = Callable[[dict[str, Any], Callable[..., Any]], Any]

GROUP_CONSTRUCTOR: Seam = (distributed_c10d, "_new_process_group_helper")
BEFORE_FORWARD: Seam = (DistributedDataParallel, "_pre_forward")
BUFFERS: Seam = (DistributedDataParallel, "_distributed_broadcast_coalesced")  # it waits in C++
NEXT_BATCH: Seam = (dataloader._BaseDataLoaderIter, "__next__")
NEXT_INDICES: Seam = (dataloader._BaseDataLoaderIter, "_next_index")
FETCH: Seam = (fetch._MapDatasetFetcher, "fetch")

# DDP's functions that make collectives of their own, and what each is for.
DDP_FUNCTIONS: dict[str, Literal["setup", "buffers", "buckets"]] = {
    "__init__": "setup",
    "_sync_buffers": "buffers",
    "_pre_forward": "buckets",
}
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
# ProcessGroup's methods that return a Work. Which of them exist depends on the version.
GROUP_METHODS = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "gather", "scatter", "barrier"),
    *("allgather", "_allgather_base", "all_gather_single", "allgather_coalesced", "allgather_into_tensor_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single", "reduce_scatter_tensor_coalesced"),
    *("alltoall", "alltoall_base", "all_to_all_single", "send", "recv", "recv_anysource"),
)
_observers: dict[str, list[Observer]] = {}


def intercept(name: str, observer: Observer) -> bool:
    """Route the c10d operator `name` through `observer(arguments, proceed)`. False if torch has no such operator.

    `proceed` takes changed arguments by name. A later observer is called first.

    Every collective passes through these operators, those that DDP makes from C++ too. No tensor
    carries the BackendSelect key and c10d leaves it free, so this displaces no kernel.
    """
    if (found := c10d_operator(name)) is None:
        return False
    operator, names = found
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    observers = _observers.setdefault(name, [])
    observers.append(observer)

    def proceed(keys: Any, arguments: dict[str, Any], left: int, **changed: Any) -> Any:
        if changed:  # they may lie on another device
            return _as_changed(operator, arguments | changed)
        if left:
            return observers[left - 1](arguments, functools.partial(proceed, keys, arguments, left - 1))
        return operator.redispatch(keys & below, *arguments.values())

    def kernel(keys: Any, *args: Any) -> Any:
        return proceed(keys, dict(zip(names, args, strict=False)), len(observers))

    if len(observers) == 1:
        _library().impl(name, untraced_callback(kernel), "BackendSelect", with_keyset=True)
    return True


def _as_changed(operator: Any, arguments: dict[str, Any]) -> Any:
    first = next(iter(arguments.values()))
    is_cuda = (first[0] if isinstance(first, list) else first).is_cuda
    key = torch._C.DispatchKey.CUDA if is_cuda else torch._C.DispatchKey.CPU
    return operator.redispatch(torch._C.DispatchKeySet(key), *arguments.values())


def cpu_backend(group: dist.ProcessGroup) -> Any:
    return group._get_backend(torch.device("cpu"))


@functools.cache
def c10d_operator(name: str) -> tuple[Any, list[str]] | None:
    """The operator and its arguments' names."""
    operator = getattr(getattr(torch.ops.c10d, name, None), "default", None)
    return None if operator is None else (operator, [argument.name for argument in operator._schema.arguments])


@functools.cache
def _library() -> torch.library.Library:
    """A registration lasts as long as its Library."""
    return torch.library.Library("c10d", "IMPL")


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps torch.compile from compiling a probe along with the user's code."""
    return torch.compiler.disable(function)  # type: ignore[no-any-return]


def untraced_callback(function: Callable[..., Any]) -> Callable[..., Any]:
    """`untraced` for a plain function that C++ calls many times a step: its code is marked, so calls cost no more."""
    try:
        from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    except ImportError:  # torch 2.6
        return untraced(function)
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def untraced_hook(function: Callable[..., None], on_left_out: Callable[[], None]) -> Callable[..., None]:
    """`untraced` breaks the caller's graph, which fails under `fullgraph=True`. There the hook is left out instead."""
    disabled = untraced(function)
    try:
        from torch._dynamo.eval_frame import skip_code
        from torch._dynamo.symbolic_convert import InstructionTranslator
    except ImportError:
        return disabled

    @torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
    def is_left_out() -> bool:
        tracer = InstructionTranslator.current_tx()
        forbids_breaks = bool(tracer.one_graph or getattr(tracer, "error_on_graph_break", False))
        if forbids_breaks:
            on_left_out()
        return forbids_breaks

    def hook(*args: Any) -> None:
        if not (torch.compiler.is_dynamo_compiling() and is_left_out()):
            disabled(*args)

    skip_code(hook.__code__)  # so that it is only ever traced as a part of its caller
    return hook


def unbox_group(boxed: Any) -> dist.ProcessGroup:
    return dist.ProcessGroup.unbox(boxed)


def reduction_name(boxed: Any) -> str:
    """SUM, MAX and so on; empty on a torch whose boxed ReduceOp has no methods."""
    return _reduction_name(boxed.op()) if boxed._has_method("op") else ""


@functools.cache
def _reduction_name(number: int) -> str:
    return dist.ReduceOp.RedOpType(number).name


def is_traced(tensor: torch.Tensor) -> bool:
    """A compiler's stand-in: a collective on it never reaches a peer."""
    return tensor.is_meta or type(tensor).__name__ in ("FakeTensor", "FunctionalTensor")


def abort_groups() -> None:
    """Frees a rank whose GPU waits in NCCL."""
    if hasattr(distributed_c10d, "ProcessGroupNCCL"):  # pretend NCCL has none
        distributed_c10d._abort_process_group()


def forget_groups() -> None:
    """What `destroy_process_group` does, without a word to any peer."""
    world = distributed_c10d._world
    distributed_c10d._update_default_pg(None)
    for table in ("pg_map", "pg_names", "pg_group_ranks", "pg_backend_config", "pg_to_tag", "tags_to_pg"):
        getattr(world, table).clear()
    world.pg_coalesce_state.clear()
    distributed_c10d._unregister_all_process_groups()
    world.group_count = 0


def is_profiling() -> bool:
    return getattr(torch.autograd.profiler, "_is_profiler_enabled", False)


def record_operators(enabled: bool) -> None:
    """Whether the profiler sees this thread's operators."""
    torch.autograd._enable_record_function(enabled)


def runs_the_engine(frame: FrameType) -> bool:
    """Whether this frame hands over to autograd's engine. It is then the innermost one when DDP's reducer calls."""
    is_named_so = frame.f_code.co_name in ("_engine_run_backward", "backward")
    return is_named_so and str(frame.f_globals.get("__name__")).startswith("torch.autograd")


def steps_under_way(stack: Iterable[FrameType]) -> int:
    """How many optimizers' `step`s are running, one inside the other."""
    return sum(
        frame.f_code.co_name == "wrapper" and frame.f_globals.get("__name__") == "torch.optim.optimizer"
        for frame in stack
    )


def backward_pass() -> int:
    """The number of the backward pass that this thread is in, or -1."""
    return int(torch._C._current_graph_task_id())


def in_backward() -> bool:
    return backward_pass() != -1


def after_backward(callback: Callable[[], None]) -> None:
    """Callbacks run in order when the graph is done, and one may queue another."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def gradient_node(parameter: torch.Tensor) -> Any:
    """The autograd node that DDP hooks. Hooks on it leave no trace on the parameter."""
    with torch.enable_grad():
        return torch.autograd.graph.get_gradient_edge(parameter).node


def ignored_names(module: torch.nn.Module) -> frozenset[str]:
    return frozenset(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def let_go_of_gradients(ddp: Any) -> None:
    """Its hooks would otherwise go on firing beside those of a new wrapper."""
    ddp._remove_autograd_hooks()


def is_joining(ddp: Any) -> bool:
    return bool(ddp._join_config.enable)


def reduces_on_its_own_terms(ddp: Any) -> bool:
    """Whether DDP does not wait for exactly one gradient for each parameter."""
    return bool(ddp.find_unused_parameters or ddp.static_graph or getattr(ddp, "_delay_all_reduce_params", None))


def reduces_in_python(ddp: Any) -> bool:
    """As it does for compiled autograd, which traces DDP's forward and every gradient hook."""
    return bool(getattr(ddp, "_use_python_reducer", False))


def comm_hook_names(ddp: Any) -> Iterator[str]:
    return (getattr(hook, "__name__", "") for hook, _ in getattr(ddp, "_comm_hooks", ()))


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values()
