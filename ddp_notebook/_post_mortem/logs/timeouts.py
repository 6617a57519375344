"""The timeouts of NCCL's watchdog, as the collectives in which ranks waited."""

from collections.abc import Mapping

from ddp_notebook._diagnose.faults.left_waiting import Waited
from ddp_notebook._findings import Finding, count, name_ranks
from ddp_notebook._post_mortem import stacks
from ddp_notebook._post_mortem.job import MOST_RANKS, OutsideJob
from ddp_notebook._post_mortem.logs.forms import LogFacts, WatchdogTimeout
from ddp_notebook._post_mortem.logs.identities import Identities
from ddp_notebook._protocol.channels import Channel, runs_of
from ddp_notebook._protocol.events import Called
from ddp_notebook._protocol.terms import Terms

_DEFAULT_GROUP = "0"
_OF_ONE_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")


def by_rank(facts: LogFacts, who: Identities) -> dict[int, WatchdogTimeout]:
    """A process says it again as it aborts, with only its rank in the group. Before torch 2.2 that is all it says."""
    named = {
        (in_group, each.number) for (printer, in_group), each in facts.timeouts.items() if printer.rank is not None
    }
    found: dict[int, WatchdogTimeout] = {}
    # A rank whose rank in the group is its own is in the default group, or in a copy of it that a peer has named.
    groups = {
        each.number: each.group for (own, rank), each in facts.timeouts.items() if own.rank == rank and each.group
    }
    for (printer, in_group), timeout in sorted(facts.timeouts.items(), key=lambda item: not item[1].is_own):
        if printer.rank is not None or (in_group, timeout.number) not in named:
            rank = in_group if (own := who.of_printer(printer)) is None else own
            if timeout.group is None and rank == in_group:
                timeout.group = groups.get(timeout.number, _DEFAULT_GROUP)
            found.setdefault(rank, timeout)
    for rank in facts.timed_out - found.keys():
        found[rank] = WatchdogTimeout(facts.position, 0)
    return found


def least_size(timeouts: Mapping[int, WatchdogTimeout]) -> int:
    """A gather's output is as many times its input as the group has ranks."""
    sized = (each for each in timeouts.values() if stacks.primitive(each.operation) in ("all_gather", "reduce_scatter"))
    sizes = (divmod(max(each.elements), min(each.elements)) for each in sized if each.elements and min(each.elements))
    return max((size for size, rest in sizes if not rest and size <= MOST_RANKS), default=0)


def tell(
    job: OutsideJob, timeouts: Mapping[int, WatchdogTimeout], facts: LogFacts, written_at: float, *, to_ledger: bool
) -> None:
    if timeouts and facts.is_thinned:
        message = (
            f"{name_ranks(timeouts).capitalize()} timed out, and so did others whose lines Ray left out as repeats."
        )
        fix = (
            "So the log cannot show who stayed away. Run the job with RAY_DEDUP_LOGS=0, or load the workers' own logs."
        )
        job.findings.append(Finding("undecided", "warning", message, fix))
        return
    groups = {timeout.group for timeout in timeouts.values()} - {_DEFAULT_GROUP}
    members = {group: runs_of(rank for rank, each in timeouts.items() if each.group == group) for group in groups}
    for rank, timeout in timeouts.items():
        is_default = timeout.group == _DEFAULT_GROUP
        channel = job.world() if is_default else Channel("group", members[timeout.group], timeout.group or "?")
        thread = stacks.thread("main", (stacks.with_source(frame, written_at) for frame in timeout.frames[::-1]))
        name = stacks.primitive(timeout.operation)
        elements = timeout.elements[0] if timeout.elements and name in _OF_ONE_SIZE else None
        tensors = "" if elements is None else f"of {count(elements, 'element')}"
        site, origin = job.site(rank, thread.users), stacks.origin_of(thread.frames)
        call = Called(channel, timeout.number, name, name, site, tensors, Terms(elements=elements), origin=origin)
        # Messages between two ranks are numbered apart from collectives, and a group with no name may be several.
        if to_ledger and timeout.number and timeout.group and name not in ("send", "recv", "coalesced", ""):
            job.add(rank, call)
        job.add(rank, Waited(call, "timed out" if timeout.is_own else "waited"))
