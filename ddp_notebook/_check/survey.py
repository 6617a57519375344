"""What one transport met in an object, and what went wrong where."""

import dataclasses
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from ddp_notebook._check.child.watch import KnownAccident, NeedsCopies, Watch
from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.objects.anatomy import PathStep
from ddp_notebook._code import sources
from ddp_notebook._findings import Location

Stage = Literal["dump", "load"]
_LONGEST_ERROR = 400
_PLAIN_MISTAKES = ("TypeError", "AttributeError", "NameError", "KeyError", "NotImplementedError", "RecursionError")


@dataclass(frozen=True, slots=True)
class SendFault:
    """Why one object does not go through.

    `cause` is "raises" or "name" for an error that a serializer raised, at the object or at looking
    up its name; every other cause is the `kind` of the finding that it leads to.
    """

    cause: str
    error: str
    stage: Stage = "dump"
    detail: str = ""
    function: str = ""  # the Python function that raised, if it was not the serializer's own
    location: Location | None = None  # the user's line on the way there


@dataclass(slots=True)
class Visit:
    obj: Any  # held, so that its id stays its own
    parts: Sequence[Any] | None = None  # what is sent in its place; None for a container, whose items are
    kept: list[int] | None = None  # in a large container, the positions that hold more than plain values
    fault: SendFault | None = None
    swapped: bool = False  # only its parts travel, and the object itself stands in for its copy
    reduction: Any = None
    changed: tuple[str, ...] = ()  # attributes that serializing it removed or rebound

    def contents(self) -> Sequence[Any]:
        return anatomy.contents(self.obj, self.kept) if self.parts is None else self.parts

    def fail(self, fault: SendFault) -> None:
        self.fault, self.swapped = self.fault or fault, True


class Survey:
    def __init__(self, root: object, watch: Watch) -> None:
        self.root, self.watch = root, watch
        self.visits: dict[int, Visit] = {}
        self.entries: list[tuple[PathStep, Any]] | None = None  # what is sent, where that is not the root itself
        self.shortcuts: list[tuple[PathStep, Any]] = []  # other ways to name things from the root
        self.overall: list[SendFault] = []  # faults of the whole, or of the process
        self.exceeded_limits: list[
            tuple[SendFault, int, dict[int, int]]
        ] = []  # with the room there is, and each use by id
        self.notes: list[str] = []
        self.keep: list[Any] = []  # copies, whose __del__ must never run

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def blame(self, visit: Visit, error: BaseException, stage: Stage = "dump", cause: str = "raises") -> None:
        self.keep.append(error)  # its frames may hold a half-built copy
        if isinstance(error, KnownAccident):
            visit.fail(SendFault(error.accident.cause, error.accident.description, stage))
        elif self.watch.isolated and _comes_from_forking(error):
            visit.swapped = True
            self.note("Code that uses the GPU while it is serialized was not run: the check's process cannot use CUDA.")
        else:
            visit.fail(self._allowing_for_the_sandbox(fault_from(error, stage, cause)))

    def _allowing_for_the_sandbox(self, fault: SendFault) -> SendFault:
        inheritance = self.watch.inheritance
        if inheritance is None or not fault.function:
            return fault
        if inheritance.has_read_only:
            raise NeedsCopies
        is_cut_off = inheritance.has_spoken() and not fault.error.startswith(_PLAIN_MISTAKES)
        return dataclasses.replace(fault, cause="cut-off") if is_cut_off else fault


def fault_from(error: BaseException, stage: Stage = "dump", cause: str = "raises") -> SendFault:
    function, place = "", None
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        is_hidden = "__tracebackhide__" in code.co_varnames  # as are a fix cell's helpers, which only pass a call on
        if is_hidden or sources.is_ours(code.co_filename) or frame.f_globals.get("__name__") in _SERIALIZERS:
            continue
        function = function or code.co_name
        if sources.is_users(code.co_filename):
            place = code.co_filename, line, code.co_name
    return SendFault(cause, describe(error), stage, function=function, location=place and sources.locate(*place))


_SERIALIZERS = ("pickle", "copy", "copyreg", "yaml.representer", "cloudpickle.cloudpickle")


def describe(error: BaseException) -> str:
    try:
        text = " ".join(str(error)[: 4 * _LONGEST_ERROR].split())
    except Exception:
        text = "(its message cannot be printed)"
    if len(text) > _LONGEST_ERROR:
        text = text[:_LONGEST_ERROR] + "..."
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def _comes_from_forking(error: BaseException) -> bool:
    if not isinstance(error, RuntimeError):
        return False
    text = describe(error)
    return "in forked subprocess" in text or "CUDA error: initialization error" in text
