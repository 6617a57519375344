"""The least time that a step's arithmetic and traffic could take, and the waste that shows."""

from ddp_notebook._estimate import hardware
from ddp_notebook._estimate.hardware import GpuModel
from ddp_notebook._findings import count
from ddp_notebook._results.estimate import Bound, gib
from ddp_notebook._results.usage import Exchange, Usage, Waste

_PRECISIONS = {"float16": "16 bits", "tf32": "TF32", "float32": "float32"}
_MOST_EXCHANGES, _LEAST_SHARE = 8, 0.001
_WASTE = {
    "reductions": "Gradients are all-reduced in {count} backward passes of each step{at}, where the last would do. Run "
    "the others under model.no_sync().",
    "shard reductions": "Gradients are reduce-scattered in {count} backward passes of each step{at}. With no_sync, or "
    "set_requires_gradient_sync(False), only the last would, but each GPU would then hold whole gradients.",
    "waits": "The CPU waits for the GPU {count} times in each step{at}, to read a value as .item() does. Keep such "
    "values in tensors, and read them once.",
    "small collectives": "Each step makes {count} small collectives, most of them{at}, and each pays the network's "
    "latency. Join the tensors into one, or shard larger units.",
}


def bounds(usage: Usage, gpu: GpuModel | None) -> tuple[Bound, ...]:
    gpu = gpu or hardware.USUAL
    name = gpu.speeds_of or gpu.name
    arithmetic = [
        Bound(f"arithmetic in {words}", _teraflop(done), done / rate / 1e12, f"{name}, {rate:g} TFLOP/s")
        for (precision, words), rate in zip(_PRECISIONS.items(), gpu.teraflops, strict=True)
        if (done := usage.operations.get(precision))
    ]
    least = sum(each.carried for each in usage.exchanges) * _LEAST_SHARE
    traffic = [_of_traffic(each, gpu) for each in usage.exchanges if each.carried >= least]
    return (*arithmetic, *traffic[:_MOST_EXCHANGES])


def waste(found: Waste) -> str:
    return _WASTE[found.kind].format(count=f"{found.count:,}", at=f" at {found.location}" if found.location else "")


def _teraflop(operations: int) -> str:
    return f"{operations / 1e12:{',.0f' if operations >= 1e14 else '.3g'}} TFLOP"


def _of_traffic(exchange: Exchange, gpu: GpuModel) -> Bound:
    """Across machines, the ranks of one can share the work, each through its own adapter."""
    inside = exchange.ranks / exchange.nodes
    seconds, link = 0.0, ""
    if inside > 1:
        share = (1 - 1 / inside) / (1 - 1 / exchange.ranks)
        seconds = exchange.carried * share / gpu.gigabytes_a_second / 1e9
        link = f"{gpu.link}, {gpu.gigabytes_a_second:g} GB/s"
    if exchange.nodes > 1:
        share = (1 - 1 / exchange.nodes) / (1 - 1 / exchange.ranks) / inside
        across = exchange.carried * share / hardware.NETWORK
        seconds, link = max((seconds, link), (across, f"network, {hardware.NETWORK / 1e9:g} GB/s a GPU"))
    amount = f"{gib(exchange.given)} in {count(exchange.calls, 'call')}"
    return Bound(f"{exchange.operation} among {exchange.ranks:,} ranks", amount, seconds, link)
