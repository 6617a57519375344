"""Loads what was dumped, and traces each failure back to the object that the copy was to become."""

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

from ddp_notebook._check.child.watch import Unwind
from ddp_notebook._check.survey import fault_from
from ddp_notebook._check.transports import base
from ddp_notebook._check.transports.reducing import PickleReducer
from ddp_notebook._internals import multiprocessing_state

if TYPE_CHECKING:
    _PythonUnpickler: Any = object
else:
    _PythonUnpickler = pickle._Unpickler

# How many stack entries each instruction consumes. None means back to the last mark.
_CREATING = {pickle.REDUCE: 2, pickle.NEWOBJ: 2, pickle.NEWOBJ_EX: 3, pickle.FROZENSET: None}
_FILLING = {pickle.BUILD: 1, pickle.APPEND: 1, pickle.SETITEM: 2}
_FILLING_FROM_MARK = dict.fromkeys((pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS))


class Payload:
    def __init__(self) -> None:
        self.file = io.BytesIO()
        self.swapped: dict[int, Any] = {}
        self.memo: Any = None


def load(transport: PickleReducer, payload: Payload) -> bool:
    """True if something failed. It is then swapped out, and what failed after it deserves another run."""
    multiprocessing_state.set_arriving(True)
    transport.leave_process_state()
    unpickler = _Tracer(transport, payload)
    transport.survey.keep.append(unpickler)
    with contextlib.suppress(_Cascade):
        unpickler.load()
    return unpickler.first is not None


class _Cascade(Unwind):
    """A different failure after the first, which may only be its consequence."""


def _append(unpickler: Any) -> None:
    target, item = unpickler.stack[-2], unpickler.stack.pop()
    if extend := getattr(target, "extend", None):
        extend([item])
    else:
        target.append(item)


def _build(unpickler: Any) -> None:
    target, state = unpickler.stack[-2:]
    attributes, slots = state if isinstance(state, tuple) and len(state) == 2 else (state, {})
    if not (isinstance(attributes, dict | None) and isinstance(slots, dict)) and not hasattr(target, "__setstate__"):
        raise pickle.UnpicklingError("state is not a dictionary")
    _PythonUnpickler.dispatch[pickle.BUILD[0]](unpickler)


# Where the C unpickler, which really does the loading, differs from the Python one.
_AS_IN_C = {pickle.APPEND: _append, pickle.BUILD: _build}


def _traced(code: bytes, consumed: int | None) -> Callable[["_Tracer"], None]:
    instruction = _AS_IN_C.get(code) or _PythonUnpickler.dispatch[code[0]]
    creates = code in _CREATING

    def run(self: "_Tracer") -> None:
        stack = self.metastack[-1] if consumed is None else self.stack
        height = len(stack) - (consumed or 0)
        operands = self.stack[-(consumed or 0) :]
        try:
            outer = self.watch.enter()
            try:
                instruction(self)
            finally:
                self.watch.leave(outer)
        except Unwind:
            raise
        except BaseException as error:
            if self.stack is not stack:
                self.pop_mark()
            del stack[height:]
            self.recover(error, creates, operands)

    return run


class _Tracer(_PythonUnpickler):  # type: ignore[misc]
    """Pickle's Python unpickler, whose stack and memo can be seen when an instruction fails."""

    dispatch: ClassVar[dict[int, Any]] = _PythonUnpickler.dispatch | {
        code[0]: _traced(code, consumed) for code, consumed in (_CREATING | _FILLING | _FILLING_FROM_MARK).items()
    }

    def __init__(self, transport: PickleReducer, payload: Payload) -> None:
        super().__init__(io.BytesIO(payload.file.getvalue()))
        self.watch = transport.watch
        self.first: tuple[type, type] | None = None
        self._transport, self._payload = transport, payload
        self._originals: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}
        self._indexed = 0

    def persistent_load(self, key: tuple[Any, ...]) -> Any:
        self._transport.survey.keep.append(key)
        return base.stand_in(self._payload.swapped[key[0]])

    def recover(self, error: BaseException, creates: bool, operands: list[Any]) -> None:
        """Blame the original, and put it where its copy should be."""
        transport = self._transport
        self._originals = self._originals or dict(self._payload.memo.copy().values())
        for number in range(self._indexed, len(self.memo)):
            self._numbers[id(self.memo[number])] = number
        self._indexed = len(self.memo)
        if not creates:
            number = self._numbers.get(id(self.stack[-1]), -1)
        elif self._sets_state(operands):
            number = self._numbers[id(operands[1][0])]
        else:
            number = len(self.memo)  # a new object is remembered next
        original = self._originals.get(number)
        if creates:
            self.append(original)
        visit = transport.visits.get(id(original))
        if self.first not in (None, (type(original), type(error))):
            raise _Cascade
        if visit is None or (visit.swapped and self.first is None):
            transport.survey.overall.append(fault_from(error, "load"))
            raise _Cascade
        self.first = type(original), type(error)
        transport.survey.blame(visit, error, "load")

    def _sets_state(self, operands: list[Any]) -> bool:
        """Whether this call is a reduce value's sixth item, applied to a copy and its state."""
        arguments = operands[-1] if len(operands) == 2 else None
        if type(arguments) is not tuple or len(arguments) != 2 or id(arguments[0]) not in self._numbers:
            return False
        visit = self._transport.visits.get(id(self._originals.get(self._numbers[id(arguments[0])])))
        return bool(visit and visit.reduction and visit.reduction.sets_state_with(operands[0]))
