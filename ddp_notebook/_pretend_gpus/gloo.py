"""What NCCL does and gloo refuses, done with what gloo has."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ddp_notebook._internals import torch_cuda, torch_distributed
from ddp_notebook._pretend_gpus.stand_ins import wrap


def run(operator: str, arguments: dict[str, Any], group: dist.ProcessGroup, proceed: Callable[..., Any]) -> Any:
    """NCCL counts elements, where gloo compares shapes. It also takes the mean of integers."""
    if operator in ("_allgather_base_", "_reduce_scatter_base_"):
        output = arguments["output_tensor"]
        if output.is_contiguous():
            flat = {"output_tensor": output.view(-1), "input_tensor": arguments["input_tensor"].reshape(-1)}
            return output, proceed(**flat)[1]
    elif operator == "allgather_":
        (outputs,), (mine,) = arguments["output_tensors"], arguments["input_tensors"]
        if any(output.shape != mine.shape for output in outputs) and len(outputs) == group.size():
            return [outputs], _exchange(group, outputs, [mine] * len(outputs))
    elif operator == "alltoall_":
        return arguments["output_tensors"], _exchange(group, arguments["output_tensors"], arguments["input_tensors"])
    elif operator == "allreduce_" and _is_a_mean_of_integers(arguments):
        (tensor,) = arguments["tensors"]
        torch_distributed.cpu_backend(group).allreduce([total := tensor.to("cpu", copy=True)]).wait()
        tensor.copy_(total.div(group.size(), rounding_mode="trunc"))
        return [tensor], torch_cuda.finished_work([tensor])
    return proceed()


def _is_a_mean_of_integers(arguments: dict[str, Any]) -> bool:
    tensor = arguments["tensors"][0]
    is_mean = torch_distributed.reduction_name(arguments["reduce_op"]) == "AVG"
    return is_mean and not tensor.is_floating_point() and not tensor.is_complex()


def _exchange(group: dist.ProcessGroup, outputs: list[torch.Tensor], inputs: list[torch.Tensor]) -> Any:
    expected, sent = [output.numel() for output in outputs], [tensor.numel() for tensor in inputs]
    arriving = inputs[0].new_empty(sum(expected), device="cpu")
    leaving = torch.cat([tensor.detach().reshape(-1) for tensor in inputs]).cpu()
    # The backend's own method passes no operator, so no probe takes it for a second collective.
    torch_distributed.cpu_backend(group).alltoall_base(arriving, leaving, expected, sent).wait()
    for output, piece in zip(outputs, arriving.split(expected), strict=True):
        output.detach().copy_(piece.view(output.shape))
    return torch_cuda.finished_work(outputs)


class Messages:
    """NCCL ignores tags, and pairs sends and receives by their order. gloo cannot send from a real GPU's memory."""

    def __init__(self) -> None:
        self._arriving: weakref.WeakKeyDictionary[object, tuple[torch.Tensor, torch.Tensor]]
        self._arriving = weakref.WeakKeyDictionary()
        self._latest: tuple[torch.Tensor, torch.Tensor] | None = None
        wrap((dist.ProcessGroup, "recv"), self._on_receive)
        wrap((dist.Work, "wait"), self._on_wait)

    def pass_on(self, operator: str, arguments: dict[str, Any], proceed: Callable[..., Any]) -> Any:
        (tensor,) = arguments["tensors"]
        if tensor.is_cpu and tensor.is_contiguous():
            return proceed(tag=0)
        if operator == "send":
            return proceed(tag=0, tensors=[tensor.detach().cpu().contiguous()])
        self._latest = tensor, torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        return proceed(tag=0, tensors=[self._latest[1]])

    def _on_receive(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        work = original(*args, **kwargs)
        if self._latest:
            self._arriving[work], self._latest = self._latest, None
        return work

    def _on_wait(self, original: Callable[..., Any], work: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(work, *args, **kwargs)
        if pair := self._arriving.pop(work, None):
            pair[0].detach().copy_(pair[1])
        return result
