"""Chooses the devices and the backend for a trial, and says why."""

from dataclasses import dataclass

from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import count
from ddp_notebook._trial.options import Options

# A rank's own pages after a DDP step on a tiny model; the rest it shares with the template.
_RANK_BYTES = 100 * 2**20
_GIB = 2**30


@dataclass(frozen=True)
class Placement:
    nprocs: int  # on each node
    device: str
    backend: str
    reason: str
    is_rehearsed: bool = False


def place(options: Options, *, gpus: int, nccl: bool) -> Placement:
    """`gpus` is the least that any node has."""
    if options.device == "cuda" and not gpus:
        where = "on every node" if options.nodes else "here"
        raise WrongCall(f'device="cuda" needs a GPU, and torch finds none {where}. Use device="cpu" or "auto".')
    nprocs = 1 if options.strategy == "single" else int(options.nprocs or max(gpus, 2))
    if options.device == "cpu" or not gpus:
        device, why = "cpu", "as asked" if options.device == "cpu" else "since there is no GPU"
        where = f"on the CPU, {why}"
    else:
        device, where = "cuda", f"on {count(min(gpus, nprocs), 'GPU')}"
    if options.strategy == "single":
        return Placement(1, device, "gloo", f"one process {where}")
    replicas = count(nprocs, "replica")
    if options.strategy == "dp":
        if device == "cuda" and gpus >= nprocs:
            return Placement(nprocs, device, "gloo", f"nn.DataParallel with {replicas} {where}")
        where = where if device == "cpu" else "on one GPU, since there are too few for the real thing"
        return Placement(nprocs, device, "gloo", f"a rehearsal of nn.DataParallel with {replicas} {where}", True)
    ranks = count(nprocs, "rank") + (f" on each of {count(len(options.nodes), 'node')}," if options.nodes else "")
    if device == "cpu":
        return Placement(nprocs, device, "gloo", f"{ranks} with gloo {where}")
    if gpus >= nprocs and nccl:
        return Placement(nprocs, device, "nccl", f"{ranks} with NCCL, since each has a GPU of its own")
    why = "NCCL refuses ranks that share a GPU" if nccl else "this torch has no NCCL"
    return Placement(nprocs, device, "gloo", f"{ranks} with gloo {where}, since {why}")


def require_memory(processes: int, copied_bytes: int, available: int) -> None:
    """`copied_bytes` is the part of the payload that ranks do not share."""
    each = _RANK_BYTES + copied_bytes
    if processes * each > available:
        fit = available // each
        raise WrongCall(
            f"{count(processes, 'rank')} would need at least {processes * each / _GIB:.1f} GiB of memory, and "
            f"{available / _GIB:.1f} GiB is free. "
            + (f"Use nprocs={fit} or fewer." if fit else "Free some memory, or build large objects inside the ranks.")
        )
