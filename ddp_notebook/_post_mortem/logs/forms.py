"""The messages of torch, NCCL, launchers, Slurm and the kernel, and what each of them tells."""

import collections
import re
import signal
from collections.abc import Callable
from dataclasses import dataclass, field

from ddp_notebook._findings import Location
from ddp_notebook._post_mortem.job import MOST_RANKS
from ddp_notebook._post_mortem.logs import endings
from ddp_notebook._post_mortem.logs.tracebacks import PrintedError, TracebackReader

NATIVE = "a C++ exception"
_LONGEST_QUOTE = 200
# As strsignal words them, for srun and for shells.
_SIGNALS = {
    "Killed": signal.SIGKILL,
    "Out Of Memory": signal.SIGKILL,
    "Terminated": signal.SIGTERM,
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating point": signal.SIGFPE,
    "Floating-point": signal.SIGFPE,
}
_SIGNAL = "|".join(_SIGNALS)
_GROUP = r"\[PG (?:ID \d+ PG GUID )?(\w{1,64}) ?(?:\(([^()]*)\))? Rank (\d{1,5})\]"


@dataclass(eq=False)
class Printer:
    """The lines of one file that share a label, or that torch gave one rank."""

    file: int
    label: str
    rank: int | None
    tail: collections.deque[tuple[int, str]]
    tracebacks: TracebackReader
    lines: int = 0
    ranks: set[int] = field(default_factory=set)  # that have printed under this label
    entry: "ReportedExit | None" = None  # of torchrun's summary, while it is being read
    host: str = ""


@dataclass
class WatchdogTimeout:
    position: int
    number: int
    operation: str = ""
    elements: tuple[int, int] | None = None  # in and out
    group: str | None = None  # torch's name for it, once a later line has given it
    is_own: bool = True  # and not a peer's, which made this rank say where it was
    frames: list[Location] = field(default_factory=list)  # innermost first


@dataclass(eq=False)
class ReportedExit:
    printer: Printer
    position: int
    line: str
    code: int | None
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # of srun, which is a rank unless it is a launcher
    pid: int | None = None
    host: str = ""


@dataclass
class LogFacts:
    position: int = 0  # of the line that is being read
    printers: dict[tuple[int, str, int | None], Printer] = field(default_factory=dict)
    timeouts: dict[tuple[Printer, int], WatchdogTimeout] = field(default_factory=dict)  # by rank in the group
    timed_out: set[int] = field(default_factory=set)  # ranks of which no more than that is said
    asked: set[int] = field(default_factory=set)  # ranks that have begun to say where they are
    idle: set[int] = field(default_factory=set)  # ranks that heard of a timeout, with nothing of their own pending
    exits: collections.deque[ReportedExit] = field(default_factory=lambda: collections.deque(maxlen=2 * MOST_RANKS))
    signalled: set[int] = field(default_factory=set)  # the processes that a launcher told to end
    enders: dict[endings.Ender, tuple[Printer, int, str]] = field(default_factory=dict)
    native: dict[tuple[Printer, int | None], PrintedError] = field(default_factory=dict)
    assertion: str = ""  # the first that failed in a CUDA kernel
    ray_ranks: dict[int, int] = field(default_factory=dict)  # by process
    size: int = 0
    script: str = ""
    is_thinned: bool = False  # Ray has left out lines that several ranks printed alike
    stack_of: WatchdogTimeout | None = None

    def end(self, ender: endings.Ender, printer: Printer, found: re.Match[str]) -> None:
        self.enders.setdefault(ender, (printer, self.position, _quote(found)))

    def exit(self, printer: Printer, found: re.Match[str], code: int | None) -> ReportedExit:
        self.exits.append(ReportedExit(printer, self.position, _quote(found), code))
        return self.exits[-1]


Reader = Callable[[LogFacts, Printer, re.Match[str]], None]
# By cue, which is text that a block of the log must hold for the pattern to be tried on its lines.
FORMS: dict[str, list[tuple[re.Pattern[str], Reader]]] = collections.defaultdict(list)


def _form(cue: str, pattern: str) -> Callable[[Reader], Reader]:
    def register(reader: Reader) -> Reader:
        FORMS[cue].append((re.compile(pattern), reader))
        return reader

    return register


def _quote(found: re.Match[str]) -> str:
    return found.string[found.start() :][:_LONGEST_QUOTE].strip()


def code_of(signal_words: str) -> int:
    return -_SIGNALS[signal_words]


# ProcessGroupNCCL.cpp. Its "Rank" is one within the group.


@_form(
    "] Watchdog",
    r"\[Rank (\d{1,5})\] Watchdog caught collective operation timeout(?:: WorkNCCL\((?:SeqNum=(\d{1,18}), )?"
    r"(?:OpType=(\w+),(?: NumelIn=(\d{1,18}), NumelOut=(\d{1,18}),)?)?)?",
)
def _timed_out(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    """A line that is cut or wrapped still shows that much."""
    elements = (int(found[4]), int(found[5])) if found[4] else None
    key = printer, int(found[1])
    earlier = facts.timeouts.get(key)
    if not (earlier and earlier.operation):
        group = earlier.group if earlier and earlier.is_own else None
        facts.timeouts[key] = WatchdogTimeout(facts.position, int(found[2] or 0), found[3] or "", elements, group)


@_form("by watchdog", rf"{_GROUP}.{{0,60}}detected by watchdog at work(?: sequence id)?: (\d{{1,18}})\b.")
@_form("at NCCL work", rf"{_GROUP} Timeout at NCCL work: (\d{{1,18}}),")
@_form("] Watchdog", rf"{_GROUP}.{{0,60}}terminated with exception: \[Rank \d+\] Watchdog caught()")
def _named_its_group(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    timeout = facts.timeouts.setdefault((printer, int(found[3])), WatchdogTimeout(facts.position, int(found[4] or 0)))
    if timeout.group is None or not timeout.is_own:
        timeout.group = "0" if found[2] == "default_pg" else found[1]


@_form("dump signal", r"Rank (\d{1,5})\] Observed flight recorder dump signal")
def _was_asked(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.asked.add(int(found[1]))


@_form(
    "dump signal",
    r"Rank (\d{1,5})\] Received a dump signal (?:due to a collective timeout )?from +(?:rank (\d{1,5}))?.{0,200}"
    r"Last enqueued NCCL work: (-?\d{1,18}), last completed NCCL work: (-?\d{1,18})\.",
)
def _heard_of_a_timeout(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    """Only the default group says this, and it says nothing of the rank's other groups."""
    rank, enqueued, completed = int(found[1]), int(found[3]), max(int(found[4]), 0)
    if found[2] or "this local rank" in found[0]:
        facts.timed_out.add(int(found[2] or rank))
    if enqueued > completed:
        pending = WatchdogTimeout(facts.position, completed + 1, group="0", is_own=False)
        facts.timeouts.setdefault((printer, rank), pending)
    else:
        facts.idle.add(rank)


@_form("] Watchdog", r"Stack trace of the failed collective:|#(\d+) (\S+) from (\S+):(\d{1,9})$")
def _gave_its_stack(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    if not found[1]:
        own = (timeout for (whose, _), timeout in reversed(facts.timeouts.items()) if whose is printer)
        facts.stack_of = next(own, None)
    elif facts.stack_of and found[1] == str(len(facts.stack_of.frames)):
        facts.stack_of.frames.append(Location(found[3], int(found[4]), "", found[2]))


@_form(
    "terminated with exception",
    r"Rank (\d{1,5})\] .{0,40}watchdog thread terminated with exception: (?!.*Watchdog caught)(.+)",
)
@_form("got stuck", r"Rank (\d{1,5})\] (ProcessGroupNCCL's watchdog got stuck for \d+ ?seconds)")
@_form("what():", r"what\(\):()\s+(?!.*[Ww]atchdog)(.+)")
def _threw_in_native_code(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    rank = int(found[1]) if found[1] and printer.rank is None else None
    error = PrintedError(facts.position, type=NATIVE, message=[found[2]], rank=rank)
    facts.native.setdefault((printer, rank), error)


@_form("Assertion `", r"\S*: block: \[[\d, ]+\], thread: \[[\d, ]+\] (Assertion `.*failed)")
def _asserted_on_the_gpu(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.assertion = facts.assertion or found[1][:_LONGEST_QUOTE]


# torchrun and other launchers.


@_form("(local_rank: ", r"host\s+: (\S+)$")
def _listed_a_host(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    printer.host = found[1]


@_form("(local_rank: ", r"rank\s+: (\d{1,5}) \(local_rank: (\d{1,5})\)")
def _listed_a_rank(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    printer.entry = entry = facts.exit(printer, found, None)
    entry.rank, entry.local_rank, entry.host = int(found[1]), int(found[2]), printer.host


@_form("(local_rank: ", r"exitcode\s+: (-?\d{1,3}) \(pid: (\d{1,9})\)")
def _listed_its_exit(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    if printer.entry:
        printer.entry.code, printer.entry.pid = int(found[1]), int(found[2])


@_form("(local_rank: ", r"traceback\s+: Traceback")
def _listed_its_traceback(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    printer.tracebacks.next_rank = printer.entry.rank if printer.entry else None


@_form("(local_rank: ", r"(?<!\S)(\S+\.py) FAILED$")
def _named_the_script(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.script = facts.script or found[1]


@_form(") local_rank: ", r"failed \(exitcode: (-?\d{1,3})\) local_rank: (\d{1,5}) \(pid: (\d{1,9})\)")
def _saw_a_worker_fail(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    reported = facts.exit(printer, found, int(found[1]))
    reported.local_rank, reported.pid = int(found[2]), int(found[3])


@_form("via signal SIG", r"Terminating process (\d{1,9}) via signal")
@_form("closing signal", r"Sending process (\d{1,9}) closing signal")
def _told_a_worker_to_end(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.signalled.add(int(found[1]))


@_form(" terminated with ", r"process (\d{1,5}) terminated with (?:signal (SIG[A-Z]+)|exit code (\d{1,3}))")
def _saw_a_spawned_rank_die(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    code = int(found[3]) if found[3] else -getattr(signal, found[2], signal.SIGKILL)
    facts.exit(printer, found, code).local_rank = int(found[1])


@_form(" terminated with ", r"(?:\[rank: (\d{1,5})\] )?Child process with PID \d+ terminated with code (-?\d{1,3})")
@_form("exits with return code", r"()exits with return code = (-?\d{1,3})")
def _saw_a_child_exit(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.exit(printer, found, int(found[2])).rank = int(found[1]) if found[1] else None


@_form("exited on signal", r"process rank (\d{1,5}) with PID \d+ on node \S+ exited on signal (\d\d?)")
def _saw_an_mpi_rank_die(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.exit(printer, found, -int(found[2])).rank = int(found[1])


@_form(": line ", rf"line \d+: +(\d{{1,9}}) ({_SIGNAL})")
def _saw_a_command_die(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.exit(printer, found, code_of(found[2])).pid = int(found[1])


@_form("got signal", r"Process \d+ got signal: \d+")
@_form("death signal", r"Received \S+ death signal")
def _was_signalled(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.end(endings.SIGNALLED, printer, found)


@_form("nranks ", r"rank \d+ nranks (\d{1,5})()")
@_form("peer ranks", r"is connected to (\d{1,5}) peer (ranks)")
@_form("MEMBER: ", r"MEMBER: \d+/(\d{1,5})()")
@_form("clients joined", r"\d+/(\d{1,5}) clients joined()")
@_form("orld_size", r"\bworld_size['\"]? ?[=:] ?(\d{1,5})\b()")
@_form("WORLD_SIZE", r"\bWORLD_SIZE['\"]? ?[=:] ?(\d{1,5})\b()")
def _gave_the_size(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.size = max(facts.size, int(found[1]) + bool(found[2]))


# Slurm, the kernel, Kubernetes and Ray.


@_form("srun: error", rf"srun: error: (\S+): tasks? ([\d,-]+): (?:Exited with exit code (\d{{1,3}})|({_SIGNAL}))")
def _saw_tasks_end(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    if found[4] == "Out Of Memory":
        facts.end(endings.OOM_KILLER, printer, found)
    for first, last in re.findall(r"\b(\d{1,5})(?:-(\d{1,5}))?\b", found[2]):
        for task in range(int(first), int(last or first) + 1)[:1024]:  # of one machine
            reported = facts.exit(printer, found, int(found[3]) if found[3] else code_of(found[4]))
            reported.task, reported.host = task, found[1]


@_form(" CANCELLED AT ", r"\*\*\* (?:JOB|STEP) .{0,100}CANCELLED AT \S+(?: DUE (?:TO|to) (\w+))?")
def _was_cancelled(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    reasons = {"TIME": endings.TIME_LIMIT, "NODE": endings.NODE_FAILURE}
    reasons |= dict.fromkeys(("PREEMPTION", "JOB"), endings.PREEMPTION)
    facts.end(reasons.get(found[1], endings.CANCELLED), printer, found)


@_form("srun: error", r"srun: error: Node failure on")
def _lost_a_node(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.end(endings.NODE_FAILURE, printer, found)


@_form("kill event", r"Detected \d+ oom[-_]kill event")
@_form("emory limit", r"(?:Job|Step) \S+ exceeded (?:virtual )?memory limit|Exceeded (?:job|step) memory limit")
@_form("OOMKilled", r"(?:[Rr]eason\"?: +\"?|\s)OOMKilled\b(?!\"?: false)")
@_form("killed due to", r"\S+ (?:was |were )?killed due to (?:memory pressure|the node running low on memory)")
@_form("emory: Kill", r"(?:Out|Memory cgroup out) of memory: Kill(?:ed)? process \d+ \((?:python|pt_|ray::|torchrun)")
def _ran_out_of_memory(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.end(endings.OOM_KILLER, printer, found)


@_form("world_rank=", r"pid=(\d{1,9})\) world_rank=(\d{1,5})")
def _placed_a_ray_worker(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.ray_ranks[int(found[1])] = int(found[2])


@_form("] Watchdog", r"Watchdog caught.*\[repeated \d+x across cluster\]")
@_form("Timed out waiting", r"Timed out waiting.*\[repeated \d+x across cluster\]")
def _left_out_repeats(facts: LogFacts, printer: Printer, found: re.Match[str]) -> None:
    facts.is_thinned = True


# A program may print these in every step, so they are read only where a block is read anyway.
WEAK_CUES = frozenset(cue for cue, forms in FORMS.items() if any(reader is _gave_the_size for _, reader in forms))
