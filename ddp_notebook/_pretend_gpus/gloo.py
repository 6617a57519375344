"""What NCCL does and gloo refuses, done with what gloo has."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._internals import names, patching, torch_cuda, torch_distributed
from ddp_notebook._pretend_gpus.gaps import NeedsRealCuda
from ddp_notebook._pretend_gpus.operations import tensors_in, with_tensors
from ddp_notebook._pretend_gpus.stand_ins import wrap

_TYPES = {
    torch.double,
    torch.float,
    torch.half,
    torch.bfloat16,
    torch.long,
    torch.int,
    torch.int8,
    torch.uint8,
    torch.bool,
}
_factors: list[Any] = []  # of the PREMUL_SUM under way, which its operator is not told


def hear_of_factors() -> None:
    def reduce(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = [getattr(value, "reduceOp", value) for value in (*args, *kwargs.values())]
        reductions: list[Any] = [value for value in given if type(value) is dist.ReduceOp]
        _factors[:] = [each.__getstate__()[1] for each in reductions if each == dist.ReduceOp.PREMUL_SUM]
        try:
            return original(*args, **kwargs)
        finally:
            _factors.clear()

    for name in [name for name in vars(dist.ProcessGroup) if "reduce" in name and not name.endswith("__")]:
        wrap((dist.ProcessGroup, name), reduce)


def run(operator: str, arguments: dict[str, Any], group: dist.ProcessGroup, proceed: Callable[..., Any]) -> Any:
    """NCCL moves bytes and counts elements, where gloo knows few types and compares shapes."""
    held = [value for value in arguments.values() if isinstance(value, (torch.Tensor, list)) and _holds_tensors(value)]
    outputs, inputs = list(tensors_in(held[0])), list(tensors_in(held[-1]))
    if "reduce_op" in arguments and _is_beyond_gloo(operator, arguments, outputs, inputs):
        work = _reduce(operator, arguments, group, outputs, inputs)
    elif operator == "alltoall_":
        work = _exchange(group, outputs, inputs)
    elif operator == "gather_into_tensor_":
        work = _gather(group, outputs[0], inputs[0], arguments["root_rank"])
    elif operator == "allgather_" and len(outputs) == group.size() and any(t.shape != inputs[0].shape for t in outputs):
        work = _exchange(group, outputs, inputs * group.size())
    elif operator == "allgather_into_tensor_coalesced_" and not all(map(_suits_coalescing, inputs)):
        for output, mine in zip(outputs, inputs, strict=True):
            work = _exchange(group, list(output.view(group.size(), -1)), [mine] * group.size())
    else:
        is_flat = operator in ("_allgather_base_", "_reduce_scatter_base_") and outputs[0].is_contiguous()
        if not is_flat and all(t.dtype in _TYPES and not t.requires_grad for t in (*outputs, *inputs)):
            return proceed()
        change = (lambda tensor: _plain(tensor).reshape(-1)) if is_flat else _plain
        return proceed(**with_tensors(arguments, change))
    return (held[0], work.boxed()) if torch_cuda.returns_its_tensors(operator) else work.boxed()


def _holds_tensors(value: torch.Tensor | list[Any]) -> bool:
    return next(tensors_in(value), None) is not None


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    """gloo's threads would record their copies for autograd."""
    return tensor.detach() if tensor.dtype in _TYPES else torch.atleast_1d(tensor.detach()).view(torch.uint8)


def _suits_coalescing(tensor: torch.Tensor) -> bool:
    """gloo's coalesced gathers crash on a real GPU's tensors (pytorch#152645)."""
    return tensor.is_cpu and tensor.dtype in _TYPES


def _is_beyond_gloo(
    operator: str, arguments: dict[str, Any], outputs: list[torch.Tensor], inputs: list[torch.Tensor]
) -> bool:
    reduction = torch_distributed.reduction_name(arguments["reduce_op"])
    if reduction == "PREMUL_SUM" or any(tensor.dtype not in _TYPES for tensor in inputs):
        return True
    if reduction == "AVG" and not inputs[0].is_floating_point():
        return True
    if "coalesced" in operator:
        return not inputs[0].is_cpu
    is_uneven = any(tensor.shape != outputs[0].shape for tensor in inputs)
    wants_a_future = bool(reduction) and arguments.get("async_op", True)  # gloo's reduce-scatter has none
    return "scatter" in operator and (wants_a_future or (operator == "reduce_scatter_" and is_uneven))


def _reduce(
    operator: str,
    arguments: dict[str, Any],
    group: dist.ProcessGroup,
    outputs: list[torch.Tensor],
    inputs: list[torch.Tensor],
) -> Any:
    """One all-reduce of everything, of which each rank keeps its part."""
    reduction, rank = torch_distributed.reduction_name(arguments["reduce_op"]), group.rank()
    is_premultiplied = reduction == "PREMUL_SUM"
    if not reduction or (is_premultiplied and not _factors):
        raise NeedsRealCuda("this version of torch does not tell how such a collective is to reduce")
    is_split = "scatter" in operator and operator != "reduce_scatter_"
    if is_split and any(a.numel() * group.size() != b.numel() for a, b in zip(outputs, inputs, strict=True)):
        raise ValueError("input tensor must be the same size as output size times world size")
    flat = [tensor.detach().reshape(-1).cpu() for tensor in inputs]
    total = torch.cat([tensor if tensor.dtype in _TYPES else tensor.float() for tensor in flat])
    if is_premultiplied:
        total *= float(_factors[-1])
    options = dist.AllreduceOptions()
    options.reduceOp = getattr(dist.ReduceOp, "SUM" if is_premultiplied or reduction == "AVG" else reduction)

    def keep(summed: torch.futures.Future[object]) -> list[torch.Tensor]:
        summed.wait()
        if reduction == "AVG":
            total.div_(group.size(), rounding_mode=None if total.is_floating_point() else "trunc")
        parts = total.split([len(tensor) for tensor in flat])
        if "scatter" in operator:
            parts = tuple(part.view(group.size(), -1)[rank] for part in parts) if is_split else parts[rank : rank + 1]
        for output, part in zip(outputs, parts, strict=True) if arguments.get("root_rank", rank) == rank else ():
            output.data.copy_(part.view(output.shape))
        return outputs

    # The backend's own methods pass no operator, so no probe takes them for a second collective.
    summed = torch_distributed.cpu_backend(group).allreduce([total], options).get_future()
    if outputs[0].is_cpu:
        return names.WORK_FROM_FUTURE.value(summed.then(keep))
    return torch_cuda.finished_work(keep(summed))  # on this thread's stream


def _gather(group: dist.ProcessGroup, whole: torch.Tensor, mine: torch.Tensor, root: int) -> Any:
    nothing, size = mine.new_empty(0), group.size()
    if group.rank() == root and whole.numel() != size * mine.numel():
        raise ValueError("output tensor size must be equal to world_size times input tensor size")
    parts = list(whole.view(size, -1)) if group.rank() == root else [nothing] * size
    return _exchange(group, parts, [mine if rank == root else nothing for rank in range(size)])


def _exchange(group: dist.ProcessGroup, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
    expected, sent = [output.nbytes for output in outputs], [tensor.nbytes for tensor in inputs]
    arriving = torch.empty(sum(expected), dtype=torch.uint8, device="cpu")
    leaving = torch.cat([tensor.detach().contiguous().view(-1).view(torch.uint8) for tensor in inputs]).cpu()
    torch_distributed.cpu_backend(group).alltoall_base(arriving, leaving, expected, sent).wait()
    for output, piece in zip(outputs, arriving.split(expected), strict=True):
        output.data.copy_(piece.view(output.dtype).view(output.shape))
    return torch_cuda.finished_work(outputs)


class Messages:
    """NCCL ignores tags, and works off what two ranks send each other in its order, unless it comes in one batch.

    gloo cannot send from a real GPU's memory, gives a message no future, and hangs when one is waited for twice.
    """

    def __init__(self) -> None:
        self.batch: list[Any] | None = None
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None  # its memory, and where gloo has it
        self._open: weakref.WeakKeyDictionary[object, tuple[torch.Tensor, torch.Tensor]] = weakref.WeakKeyDictionary()
        self._done: weakref.WeakKeyDictionary[object, torch.Tensor] = weakref.WeakKeyDictionary()
        self._queues: dict[tuple[str, int], tuple[str, list[Any]]] = {}
        for direction in ("send", "recv"):
            wrap((dist.ProcessGroup, direction), lambda *args, way=direction, **kw: self._on_message(way, *args, **kw))
        wrap((dist.Work, "wait"), self._on_wait)
        wrap((dist.Work, "get_future"), self._on_future)
        patching.wrap((dist.distributed_c10d, "batch_isend_irecv"), self._on_batch)

    def pass_on(self, operator: str, arguments: dict[str, Any], proceed: Callable[..., Any]) -> Any:
        (tensor,) = arguments["tensors"]
        memory = tensor.detach().as_strided([tensor.numel()], [1])
        self._latest = (tensor if memory.is_cpu else memory), (staged := memory.cpu())
        return proceed(tag=0, tensors=[staged])

    def _on_batch(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        outer, self.batch = self.batch, []
        try:
            return original(*args, **kwargs)
        finally:
            self.batch = outer

    def _on_message(self, way: str, original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
        key = group.group_name, args[1] if args[1:] else kwargs.get("dstRank", kwargs.get("srcRank", 0))
        earlier_way, earlier = self._queues.get(key, (way, []))
        earlier = [work for work in earlier if work in self._open]
        while earlier and earlier_way != way and self.batch is None:
            earlier.pop(0).wait()
        work = original(group, *args, **kwargs)
        if self._latest:
            self._open[work], self._latest = self._latest, None
            if self.batch is None:
                self._queues[key] = way, [*earlier, work]
            else:
                self.batch.append(work)
        return work

    def _on_wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        if work in self._done:
            return True
        result = original(work, *args, **kwargs)
        if pair := self._open.pop(work, None):
            self._done[work], staged = pair
            with torch_cuda.without_modes():
                if not pair[0].is_cpu:
                    pair[0].data.copy_(staged)
        return result

    def _on_future(self, original: Callable[..., Any], work: Any) -> Any:
        if work not in self._open and work not in self._done:
            return original(work)
        work.wait()
        return torch_cuda.finished_work([self._done[work]]).get_future()
