"""`collective-mismatch`: ranks that disagree on a collective, wait in a ring, or wait for one that has left."""

from collections.abc import Mapping
from dataclasses import replace

from ddp_notebook._diagnose.faults import wording
from ddp_notebook._diagnose.faults.base import Fault, Inquiry, Replay, Role
from ddp_notebook._diagnose.state import ledger, waiting
from ddp_notebook._diagnose.state.desync import Desync
from ddp_notebook._diagnose.state.history import History
from ddp_notebook._findings import Finding, Location, name_ranks, spans
from ddp_notebook._protocol.channels import CallId, Channel
from ddp_notebook._protocol.events import Called, Event, Frequent
from ddp_notebook._protocol.terms import Terms

_OPTIONS = {"root", "reduction"}  # the terms that the description of the tensors does not show
_AGREE = "    dist.all_reduce(stop, op=dist.ReduceOp.MAX)"
_ORIGINS = {
    "gradients": "DDP averages gradients in backward",
    "buffers": "DDP syncs buffers in forward",
    "setup": "DDP's constructor",
    "buckets": "DDP regroups its buckets in forward",
    "join": "Join stands in for a step",
    "shards": "FSDP gathers the weights of {}",
    "sharded gradients": "FSDP averages the gradients of {}",
    "state": "for a state dict or a checkpoint",
    "tensor": "a DTensor is gathered or reduced",
}


class Steered(Frequent, tag="Steered", frozen=True):
    """A callback of the user's has told its Trainer to stop, save, evaluate or log."""

    flag: str
    site: int
    step: int


class SyncedLog(Event, tag="SyncedLog", frozen=True):
    """The code has asked its framework, for the first time, to reduce this metric over the ranks."""

    name: str
    site: int


class CollectiveMismatch(Fault):
    role = Role.LAST_RESORT
    hears = (Steered, SyncedLog)
    replays = {
        "collective-mismatch": Replay(r"Timeout \(|closed by peer|reset by peer|EnforceNotMet", shows_its_line=True)
    }

    def __init__(self, history: History) -> None:
        super().__init__(history)
        self._steered: dict[str, dict[int, Steered]] = {}  # each rank's last, for each flag
        self._synced: dict[str, dict[int, int]] = {}  # each rank's site, for each metric

    def hear(self, rank: int, event: Steered | SyncedLog) -> None:
        if isinstance(event, SyncedLog):
            self._synced.setdefault(event.name, {})[rank] = event.site
        elif not self.history.is_frozen:
            self._steered.setdefault(event.flag, {})[rank] = event

    def find(self, inquiry: Inquiry) -> list[Finding]:
        if (found := inquiry.desync) is None:
            return []
        finding = _explain(self.history, found)
        return [self._with_its_log(finding, found) or self._with_its_callback(finding)]

    def _with_its_log(self, finding: Finding, found: Desync) -> Finding | None:
        for name, sites in self._synced.items():
            is_its = any(call.library for rank, call in found.calls.items() if rank in sites)
            if is_its and len(sites) < len(self.history.ranks):
                frames = self.history.ranks[min(sites)].at(sites[min(sites)])
                return replace(
                    finding,
                    message=f"{finding.message}\n{name!r} is logged with sync_dist on {name_ranks(sites)} alone"
                    f"{wording.at(frames)}.{wording.quote(frames)}",
                    fix="Log it on every rank, or pass rank_zero_only=True in place of sync_dist=True.",
                    ranks=tuple(sorted(sites)),
                    locations=(*frames[:1], *finding.locations),
                )
        return None

    def _with_its_callback(self, finding: Finding) -> Finding:
        records = self.history.ranks
        for flag, by_rank in self._steered.items():
            last = max(event.step for event in by_rank.values())
            ranks = sorted(rank for rank, event in by_rank.items() if event.step == last)
            if len(ranks) < len(records) and last >= records[ranks[0]].timings.steps:
                frames = records[ranks[0]].at(by_rank[ranks[0]].site)
                return replace(
                    finding,
                    message=f"{finding.message}\nA callback set {flag} on {name_ranks(ranks)} alone"
                    f"{wording.at(frames)}.{wording.quote(frames)}",
                    fix=f"Set control.{flag} on every rank: each has a Trainer of its own. Take the line out of the "
                    "branch on the rank. Where only one rank can know, pass its answer on first, with "
                    "torch.distributed.broadcast_object_list.",
                    ranks=tuple(ranks),
                    locations=wording.locations([frames, finding.locations]),
                )
        return finding


def _explain(history: History, found: Desync) -> Finding:
    disputed = _disputed_terms(found)
    rows = {rank: _row(history, rank, found, disputed) for rank in found.calls}
    if found.how == "left":
        odd = list(found.left)
        some = next(iter(found.calls.values()))
        quits = {rank: each for rank in odd if (each := history.ranks[rank].quit(found.call_id[0]))}
        headline = (
            f"{wording.sentence(name_ranks(odd))} {'went on to destroy the group' if quits else 'finished'}, while "
            f"{wording.subject(list(found.calls), 'still waits', 'still wait')} in {some.operation} "
            f"({_position(found.call_id)})"
        )
        rows |= dict.fromkeys(odd, ("finished", "", "", ""))
        for rank, each in quits.items():
            rows[rank] = "destroy_process_group", *wording.line_cells(history.ranks[rank].at(each.site)), ""
    else:
        views = {rank: _view(call, found) for rank, call in found.calls.items()}
        odd = _odd_ranks(found, views)
        headline = _headline(found, odd)
    stacks = [_frames(history, rank, found) for rank in (*odd, *found.calls)]
    return Finding(
        "collective-mismatch",
        "error",
        f"{headline}\n\n{wording.table(rows)}{_last_agreed(history, found)}",
        fix_for(found, disputed),
        ranks=tuple(odd),
        locations=wording.locations(stacks),
    )


def _odd_ranks(found: Desync, views: Mapping[int, tuple[object, ...]]) -> list[int]:
    if found.how == "clash" and (pair := ledger.miscounted(found.calls)):
        return sorted(set(pair))
    return wording.odd_ranks(views)


def _view(call: Called, found: Desync) -> tuple[object, ...]:
    if found.how == "ring":
        return call.primitive, call.channel if call.channel.kind != "pair" else None
    module = call.subject if call.origin in ledger.BY_FSDP else ""
    return ledger.terms(call), call.shape if len(call.shape) > 1 else (), module


def _headline(found: Desync, odd: list[int]) -> str:
    others = sorted(set(found.calls) - set(odd))
    if found.how == "ring":
        if others:
            return f"Deadlock: {name_ranks(odd)} and {name_ranks(others)} wait for each other"
        return f"Deadlock: {name_ranks(odd)} wait for each other" if len(odd) > 1 else f"Deadlock on {name_ranks(odd)}"
    word = "Deadlock" if len({ledger.terms(call)[0] for call in found.calls.values()}) > 1 else "Mismatch"
    who = f"{wording.subject(odd, 'disagrees', 'disagree')} with {name_ranks(others)}" if others else None
    return f"{word} at {_position(found.call_id)}: {who or name_ranks(odd) + ' disagree'}"


def _position(call_id: CallId) -> str:
    channel, number = call_id
    if channel.kind == "pair":
        return "message {} from rank {} to rank {}".format(number, *channel.ends)
    name = wording.group_name(channel)
    if channel.kind == "new_group":
        return f"the making of a group of ranks {spans(channel.members)}"
    return f"collective {number} of the {'default group' if name == 'default' else f'group of {name}'}"


def _disputed_terms(found: Desync) -> set[str] | None:
    """None unless the ranks made one kind of collective, and so can only differ in these fields of its terms."""
    if found.how != "clash" or len({ledger.terms(call)[0] for call in found.calls.values()}) > 1:
        return None
    every = {call.terms for call in found.calls.values()}
    return {name for name in Terms.__struct_fields__ if len({getattr(terms, name) for terms in every}) > 1}


def _row(history: History, rank: int, found: Desync, disputed: set[str] | None) -> tuple[str, ...]:
    call = found.calls[rank]
    details = [call.operation, call.tensors]
    if call.channel.kind == "pair":
        source, destination = call.channel.ends
        details.append(f"to rank {destination}" if rank == source else f"from rank {source}")
    elif call.primitive == "new_group" or (found.how == "ring" and not _is_implied(call.channel)):
        details.append(f"of ranks {spans(call.channel.members)}")
    elif disputed is not None:
        details.append(Terms(**{name: getattr(call.terms, name) for name in disputed & _OPTIONS}).text)
        details += [f"sends {list(call.sends)}, expects {list(call.receives)}"] if call.sends else []
    made_by = f"in {call.library}" if call.library else ""
    remark = _ORIGINS.get(call.origin, "").format(call.subject) or (
        f"for {call.subject!r}" if call.subject else made_by
    )
    return " ".join(filter(None, details)), *wording.line_cells(history.ranks[rank].at(call.site)), remark


def _is_implied(channel: Channel) -> bool:
    return channel.kind == "any" or (channel.kind == "group" and channel.group is None)


def _last_agreed(history: History, found: Desync) -> str:
    """The branch on which the ranks differ lies after this line."""
    rank, call = min(found.calls.items())
    before = waiting.call_at(history, rank, (call.channel, call.number - 1))
    if before is None or history.ledger.absent((before.channel, before.number)):
        return ""
    return f"\n\nThey were last together in {before.operation}{wording.at(history.ranks[rank].at(before.site))}."


def _frames(history: History, rank: int, found: Desync) -> tuple[Location, ...]:
    record = history.ranks[rank]
    call = found.calls.get(rank) or (record.recent[-1] if record.recent else None)
    return record.at(call.site) if call else ()


def fix_for(found: Desync, disputed: set[str] | None) -> str:
    calls = list(found.calls.values())
    primitives, origins = {call.primitive for call in calls}, {call.origin for call in calls}
    if "new_group" in primitives:
        return "Call new_group on every rank, members or not, with the same ranks and in the same order."
    if found.how != "clash" and primitives <= {"send", "recv"}:
        if found.how == "left":
            return "Give every send a recv with the same tag on its peer, before that peer returns."
        return (
            "A blocking send or recv returns only when its peer makes the other half. Under NCCL an isend also holds "
            "up what follows it. Start both halves together:\n"
            "    halves = [dist.P2POp(dist.isend, outgoing, right), dist.P2POp(dist.irecv, incoming, left)]\n"
            "    for work in dist.batch_isend_irecv(halves):\n        work.wait()"
        )
    if sharded := _fix_for_shards(calls, found.how == "left"):
        return sharded
    libraries = {call.library for call in calls}
    if disputed is not None and len(origins) == len(libraries) == 1:
        return _fix_for_terms(calls[0], disputed)
    if any(libraries):
        return (
            "A framework's methods make collectives of their own, as evaluate, save_checkpoint and log(sync_dist=True) "
            "do. Call them on every rank, outside any branch on the rank; the framework lets only one rank write. Give "
            "every rank the same number of batches, and let callbacks decide together when to stop:\n" + _AGREE
        )
    if "buffers" in origins and "gradients" not in origins:
        return (
            "Every rank must run forward through the DDP wrapper equally often. To evaluate on one rank alone, "
            "call model.module(batch); if ranks have different numbers of batches, even them out."
        )
    if origins & {"gradients", "buckets"}:
        return (
            "Every rank must take the same number of steps, with the same collectives between them. Keep collectives "
            "out of one-rank branches, and decide together when to stop or skip:\n"
            f"{_AGREE}\n"
            "For uneven data, use a DistributedSampler, or train inside `with model.join():`."
        )
    return (
        "Every rank of a group must make the same collectives in the same order. Move the call out of the branch "
        "or loop that only some ranks take, and keep only the printing or saving inside it."
    )


def _fix_for_shards(calls: list[Called], has_left: bool) -> str:
    origins = {call.origin for call in calls}
    modules = sorted({call.subject for call in calls if call.origin in ledger.BY_FSDP})
    if "state" in origins:
        return (
            "Every rank holds a part of the state dict, so every rank must ask for it, save it or load it, outside any "
            "branch on the rank. Keep only torch.save of a full state dict inside `if rank == 0`."
        )
    if modules and not has_left and origins.issubset(ledger.BY_FSDP):
        if len(modules) == len(origins) == 1:
            return (
                f"The ranks disagree on the parameters of {modules[0]}, or on which of them got a gradient. Build it "
                "alike on every rank, and use the same parameters in every rank's pass."
            )
        return (
            f"Some ranks skipped a sharded module that others ran, or ran it more often: they are at "
            f"{' and at '.join(modules)}. Every rank must run the same sharded modules in the same order, forward and "
            "backward. A rank with nothing for one can run it on a dummy input, and add its output times 0."
        )
    if modules:
        return (
            "A sharded model needs every rank for each pass, also under no_grad. Evaluate and generate on all ranks, "
            f"give them the same number of batches, and decide together when to stop or skip:\n{_AGREE}"
        )
    if "tensor" in origins:
        return (
            "Using a DTensor can be a collective, as full_tensor(), clip_grad_norm_ and a tensor-parallel layer are. "
            "Do so on every rank of its mesh, on inputs of one shape, and keep only the printing inside a branch."
        )
    return ""


def _fix_for_terms(call: Called, disputed: set[str]) -> str:
    if disputed & _OPTIONS:
        return "Pass the same src, dst and op on every rank."
    if "dtypes" in disputed:
        return "Give the tensor the same dtype on every rank, as in torch.tensor(values, dtype=torch.float32)."
    if call.sends:
        return "What a rank sends to a peer must be what that peer expects. Exchange the sizes first."
    if call.origin != "user":
        return "Ranks are running different DDP models here. Run the same models in the same order on every rank."
    return (
        "Give the tensor the same shape on every rank: agree on the largest size and pad to it, or send Python "
        "objects, whose sizes may differ:\n    dist.all_gather_object(results, mine)"
    )
