"""`wrong-device`: a rank that uses a peer's GPU, or gives a CPU tensor to what takes only a GPU's."""

import re
from typing import Literal

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Collecting, Fault, Inquiry, Replay, Role
from ddp_notebook._findings import Finding, Location, Severity, count, name_ranks
from ddp_notebook._protocol.events import Event, Failure

How = Literal["default", "named", "loaded"]

_ON_THE_CPU = (
    r"No backend type associated with device type cpu|Tensors must be CUDA and dense|NCCL requires CUDA tensors"
)
_MIXED = (
    r"Duplicate GPU detected|Expected all tensors to be on the same device|and weight type .* should be the same"
    r"|Tensor found on device cuda:\d+ but backend constrained|indices should be either on cpu or on the same device"
    r"|NCCL is bound to device|Expected tensor on cuda:\d+ but found|Multiple Ranks are using the same GPU"
)
_NCCL = "NCCL, which takes only a GPU's"
_OWN_GPU = '    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))'
WHY: dict[How, tuple[str, str]] = {
    "default": (
        'A bare "cuda" means the current GPU, which is the first until the process chooses another.',
        "Choose the rank's GPU before anything touches CUDA:\n"
        '    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))\nUnder mp.spawn, give it the rank.',
    ),
    "named": (
        "The line names that GPU, whichever rank runs it.",
        f"Name the rank's own GPU instead, and make it current:\n{_OWN_GPU}\n    torch.cuda.set_device(device)",
    ),
    "loaded": (
        "A saved tensor goes back to the GPU that it was saved from, so that GPU holds a copy for every rank.",
        'Say where the file is to go:\n    torch.load(path, map_location="cpu")',
    ),
}


class PutOnGpu(Event, tag="Landed", frozen=True):
    """The first tensor that a rank put on a GPU in this way."""

    gpu: int  # as the rank numbers it
    identity: str  # alike on every rank, whichever GPUs each one sees
    how: How
    is_local_ranks: bool
    site: int


class LeftBehind(Event, tag="LeftBehind", frozen=True):
    """Where the CPU tensor was made that an operation is about to refuse."""

    origin: Location


class GlobalRankAsGpu(Event, tag="GlobalRankAsGpu", frozen=True):
    """The exception that follows is about the GPU with the rank's number, which its machine does not have."""

    gpus: int


def _is_nccls(failure: Failure) -> bool:
    """Each release words its refusal of two ranks on one GPU anew."""
    return failure.type.endswith("DistBackendError")


class WrongDevice(Collecting[PutOnGpu | LeftBehind | GlobalRankAsGpu]):
    role = Role.CAUSE
    hears = (PutOnGpu, LeftBehind, GlobalRankAsGpu)
    replays = {"wrong-device": Replay(f"{_ON_THE_CPU}|{_MIXED}|invalid device ordinal|in _get_stream")}

    def go_on_from(self, earlier: "WrongDevice", *, was_told: bool) -> None:
        if not earlier.strays():
            self.heard = [[event for event in heard if isinstance(event, PutOnGpu)] for heard in earlier.heard]

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if beyond := self._by_global_rank():
            inquiry.explained |= set(beyond.ranks)
            return [beyond]
        failures = {
            rank: record.failure
            for rank, record in enumerate(self.history.ranks)
            if record.failure
            and (_is_nccls(record.failure) or re.search(f"{_ON_THE_CPU}|{_MIXED}", record.failure.message))
        }
        on_cpu = {
            rank: failure
            for rank, failure in failures.items()
            if re.search(r"\bcpu\b|(be|requires) CUDA", failure.message) and not _is_nccls(failure)
        }
        if on_cpu:
            inquiry.explained |= set(on_cpu)
            failure = next(iter(on_cpu.values()))
            ranks = [other for other, each in on_cpu.items() if each.frames == failure.frames]
            taker = _NCCL if re.search(_ON_THE_CPU, failure.message) else "an operation on a GPU"
            return [self._left_on_the_cpu(ranks, taker, failure.frames[::-1], failure.traceback)]
        calls = inquiry.desync.calls if inquiry.desync and inquiry.desync.is_certain else {}
        if {"cpu", "cuda"} <= {call.device for call in calls.values()}:
            ranks = sorted(rank for rank, call in calls.items() if call.device == "cpu")
            taker = f"{calls[ranks[0]].operation}, where its peers gave a GPU's"
            return [self._left_on_the_cpu(ranks, taker, self.history.ranks[ranks[0]].at(calls[ranks[0]].site))]
        mixing = [rank for rank, failure in failures.items() if re.search(_MIXED, failure.message)]
        strays = self.strays() or {rank: away for rank in mixing if (away := self._away_from_home(rank))}
        if not failures or not strays:
            return []
        inquiry.explained |= set(failures)
        return [self.about(strays, "error", next(failures[rank] for rank in (*strays, *failures) if rank in failures))]

    def strays(self) -> dict[int, PutOnGpu]:
        """By rank, its first placement on a GPU that a peer has the better claim to."""
        placements = [self._placements(rank) for rank in range(len(self.heard))]
        claims: dict[str, list[tuple[bool, bool, int]]] = {}
        for rank, own in enumerate(placements):
            has_others = len({each.identity for each in own}) > 1
            for each in own:
                claims.setdefault(each.identity, []).append((not each.is_local_ranks, has_others, rank))
        # A spare GPU that all of its users have beside their own, as for a teacher model, is shared on purpose.
        owners = {gpu: best[2] for gpu, users in claims.items() if not all((best := min(users))[:2])}
        firsts = (
            (rank, next((each for each in own if owners.get(each.identity, rank) != rank), None))
            for rank, own in enumerate(placements)
        )
        return {rank: first for rank, first in firsts if first}

    def about(self, strays: dict[int, PutOnGpu], severity: Severity, failure: Failure | None = None) -> Finding:
        rank, first = next(iter(strays.items()))
        ranks = [other for other, placed in strays.items() if placed.how == first.how]
        frames, (why, fix) = self.history.ranks[rank].at(first.site), WHY[first.how]
        verb = ("loads", "load") if first.how == "loaded" else ("puts", "put")
        message = (
            f"{wording.sentence(wording.subject(ranks, *verb))} tensors on cuda:{first.gpu}, another rank's GPU"
            f"{',' * bool(frames)}{wording.at(frames)}.{wording.quote(frames)}\n{why}"
        )
        raised = failure.frames[::-1] if failure else ()
        if failure:
            lines = failure.message.splitlines() or [""]
            said = next((line for line in lines if re.search(_MIXED, line)), lines[-1])
            message += f"\nThat ends{wording.at(raised)} in {failure.type}: {said}"
        return Finding(
            "wrong-device",
            severity,
            message,
            fix,
            ranks=tuple(ranks),
            locations=wording.locations([frames, raised]),
            traceback=failure.traceback if failure else "",
        )

    def _by_global_rank(self) -> Finding | None:
        heard = {rank: e for rank, events in enumerate(self.heard) for e in events if isinstance(e, GlobalRankAsGpu)}
        failures = {rank: failure for rank in heard if (failure := self.history.ranks[rank].failure)}
        if not failures:
            return None
        rank, failure = next(iter(failures.items()))
        frames = failure.frames[::-1]
        return Finding(
            "wrong-device",
            "error",
            f"Rank {rank} asks for cuda:{rank}{wording.at(frames)}, and its machine has "
            f"{count(heard[rank].gpus, 'GPU')}.{wording.quote(frames)}\n"
            "A rank's number counts on across the machines, while each machine numbers its GPUs from 0.",
            f"Choose the GPU by the local rank, in set_device, .to() and DDP's device_ids alike:\n{_OWN_GPU}",
            ranks=tuple(failures),
            locations=wording.locations([frames]),
            traceback=failure.traceback,
        )

    def _placements(self, rank: int) -> list[PutOnGpu]:
        return [event for event in self.heard[rank] if isinstance(event, PutOnGpu)]

    def _away_from_home(self, rank: int) -> PutOnGpu | None:
        """For when the GPU's own rank never got as far as using it."""
        return next((placed for placed in self._placements(rank) if not placed.is_local_ranks), None)

    def _left_on_the_cpu(
        self, ranks: list[int], taker: str, frames: tuple[Location, ...], traceback: str = ""
    ) -> Finding:
        origin = [event.origin for event in self.heard[ranks[0]] if isinstance(event, LeftBehind)][-1:]
        made = (
            f"\nIt was made{wording.at(origin)}:{wording.quote(origin)}" if origin not in ([], list(frames[:1])) else ""
        )
        return Finding(
            "wrong-device",
            "error",
            wording.sentence(f"{name_ranks(ranks)} gave a CPU tensor to {taker}{',' * bool(frames)}")
            + f"{wording.at(frames)}.{wording.quote(frames)}{made}",
            "Make the tensor on the rank's GPU with device=torch.cuda.current_device(), or move it there with .cuda().",
            ranks=tuple(ranks),
            locations=wording.locations([origin, frames]),
            traceback=traceback,
        )


class StrayTensors(Fault):
    """The same, where nothing has raised."""

    yields_to = (WrongDevice,)

    def find(self, inquiry: Inquiry) -> list[Finding]:
        placements = inquiry.state_of(WrongDevice)
        return [placements.about(strays, "warning")] if (strays := placements.strays()) else []
