"""Chooses the devices and the backend for a trial, and says why."""

from dataclasses import dataclass

from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import count
from ddp_notebook._protocol.wire import Gpus
from ddp_notebook._trial.options import Options

# A rank's own pages after a DDP step on a tiny model; the rest it shares with the template.
_RANK_BYTES = 100 * 2**20
_GIB = 2**30
_NO_ROOM = "Free some memory, or build large objects inside the ranks."


_UNSHOWN = "They cannot show speed, running out of GPU memory, the rounding of CUDA's kernels or NCCL's own failures."
_CAVEATS = {
    "pretend": f"The GPUs were pretend: every tensor was on the CPU, and gloo stood in for NCCL. {_UNSHOWN}",
    "shared": "Each rank's own GPU was pretend: ranks shared the real ones, and gloo stood in for NCCL. That cannot "
    "show speed, the memory that a rank would have alone, or NCCL's own failures.",
}
_PLAYED = (
    "This machine played every node, so they had one disk and one host name. That cannot show a file that is missing "
    "on another machine, or trouble with the network."
)


@dataclass(frozen=True)
class Placement:
    nprocs: int  # on each node
    gpus: Gpus
    backend: str
    reason: str
    is_rehearsed: bool = False
    played_nodes: int = 1

    @property
    def device(self) -> str:
        return {"pretend": "pretend", "shared": "cuda", "real": "cuda"}.get(self.gpus, "cpu")

    @property
    def caveats(self) -> tuple[str, ...]:
        of_gpus = (_CAVEATS[self.gpus],) if self.gpus in _CAVEATS and not self.is_rehearsed else ()
        return of_gpus + (_PLAYED,) * (self.played_nodes > 1)


def place(options: Options, *, gpus: int, nccl: bool) -> Placement:
    """`gpus` is the least that any node has."""
    if options.device == "cuda" and not gpus:
        where = "on every node" if options.nodes else "here"
        raise WrongCall(f'device="cuda" needs a GPU, and torch finds none {where}. Use device="auto" or "pretend".')
    nprocs = 1 if options.strategy == "single" else int(options.nprocs or max(gpus, 2))
    kind, where = _gpus(options, gpus, nprocs)
    if options.strategy == "single":
        return Placement(1, kind, "gloo", f"one process {where}")
    if options.strategy == "dp":
        return _for_data_parallel(nprocs, kind, gpus, where)
    if (played := options.played_nodes) > 1:
        ranks = f"{count(nprocs, 'rank')} on each of {played} pretend nodes,"
        if kind in ("none", "on demand"):
            return Placement(nprocs, kind, "gloo", f"{ranks} with gloo {where}", played_nodes=played)
        if kind == "real":
            kind, where = "shared", f"and a pretend GPU each, on {count(min(gpus, nprocs * played), 'GPU')}"
        return Placement(nprocs, kind, "nccl", f"{ranks} with pretend NCCL {where}", played_nodes=played)
    ranks = count(nprocs, "rank") + (f" on each of {count(len(options.nodes), 'node')}," if options.nodes else "")
    if kind == "pretend":
        return Placement(nprocs, kind, "nccl", f"{ranks} with pretend NCCL {where}")
    if kind != "real":
        return Placement(nprocs, kind, "gloo", f"{ranks} with gloo {where}")
    if gpus >= nprocs and nccl:
        return Placement(nprocs, kind, "nccl", f"{ranks} with NCCL, since each has a GPU of its own")
    why = "NCCL refuses ranks that share a GPU" if nccl else "this torch has no NCCL"
    return Placement(
        nprocs, "shared", "nccl", f"{ranks} with pretend NCCL and a pretend GPU each, {where}, since {why}"
    )


def _gpus(options: Options, gpus: int, nprocs: int) -> tuple[Gpus, str]:
    if options.device == "pretend":
        why = "since the code asks for CUDA and there is no GPU" if options.is_demanded else "as asked"
        return "pretend", f"on {count(nprocs * options.played_nodes, 'pretend GPU')}, {why}"
    if options.device == "cpu":
        return "none", "on the CPU, as asked"
    return (
        ("real", f"on {count(min(gpus, nprocs), 'GPU')}")
        if gpus
        else ("on demand", "on the CPU, since there is no GPU")
    )


def _for_data_parallel(nprocs: int, kind: Gpus, gpus: int, where: str) -> Placement:
    replicas = f"nn.DataParallel with {count(nprocs, 'replica')}"
    if kind != "real":
        return Placement(nprocs, kind, "gloo", f"a rehearsal of {replicas} {where}", True)
    if gpus >= nprocs:
        return Placement(nprocs, kind, "gloo", f"{replicas} {where}")
    reason = f"a rehearsal of {replicas} on one GPU, since there are too few for the real thing"
    return Placement(nprocs, "shared", "gloo", reason, True)


def require_memory(processes: int, copied_bytes: int, available: int, played_nodes: int = 1) -> None:
    """`copied_bytes` is the part of the payload that ranks do not share."""
    each = _RANK_BYTES + copied_bytes
    if processes * each > available:
        fit = available // each // played_nodes
        raise WrongCall(
            f"{count(processes, 'rank')} would need at least {processes * each / _GIB:.1f} GiB of memory, and "
            f"{available / _GIB:.1f} GiB is free. "
            + (f"Use nprocs={fit} or fewer." if fit else "Use a smaller nnodes." if available > each else _NO_ROOM)
        )
