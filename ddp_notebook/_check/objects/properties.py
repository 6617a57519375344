"""Public properties that only hand out a stored object, such as `trainer.lightning_module`.

They make the paths that users know. Any other property might write a file or open a connection,
so one runs only if its code, and all the code that it reaches, just reads.
"""

import dis
import functools
import sys
import types
from collections.abc import Iterator
from typing import Any

from ddp_notebook._check.objects import anatomy

_READERS = frozenset({"len", "isinstance", "hasattr", "getattr"})
_EFFECTS = (
    "STORE_ATTR",
    "STORE_SUBSCR",
    "STORE_GLOBAL",
    "DELETE_",
    "IMPORT_",
    "JUMP_BACKWARD",
    "JUMP_ABSOLUTE",
    "FOR_",
)


class _DoesMore(BaseException):
    pass


def shortcuts(obj: object) -> Iterator[anatomy.Part]:
    kind: type = type(obj)
    own = anatomy.namespace(obj)
    for name, getter, stored in _getters(kind):
        step = anatomy.attribute(name)._replace(cost=anatomy.attribute(name).cost + 0.01)
        if stored:
            yield from [(step, own[stored])] if stored in own else []
            continue
        earlier = sys.getprofile()
        if earlier is not None and not callable(earlier):  # a native profiler, which could not be put back
            return
        sys.setprofile(_guard)
        try:
            value = getter(obj)
        except (_DoesMore, Exception):  # then it makes no path
            continue
        finally:
            sys.setprofile(earlier)
        yield step, value


@functools.cache
def _getters(kind: type) -> list[tuple[str, Any, str]]:
    found = {name: value for base in reversed(kind.__mro__) for name, value in vars(base).items()}
    getters = {name: value.fget for name, value in found.items() if type(value) is property and name[:1] != "_"}
    return [
        (name, getter, stored)
        for name, getter in sorted(getters.items())
        if type(getter) is types.FunctionType
        and ((stored := _made_once(getter.__code__)) or _only_reads(getter.__code__))
    ]


def _made_once(code: types.CodeType) -> str:
    """The attribute of a getter that reads `if not hasattr(self, "_x"): ...` and then `return self._x`."""
    steps = list(dis.get_instructions(code))
    jump = next((position for position, step in enumerate(steps) if "JUMP" in step.opname), None)
    if jump is None or not steps[jump].opname.endswith("IF_TRUE") or not code.co_argcount:
        return ""
    landing = [step for step in steps if step.offset >= steps[jump].argval]
    asked, given = (
        [step.argval for step in part if step.opname.startswith("LOAD_")] for part in (steps[:jump], landing)
    )
    is_plain = len(landing) == 3 and given[:1] == [code.co_varnames[0]] and asked == ["hasattr", *given]
    return str(given[-1]) if is_plain else ""


@functools.cache
def _only_reads(code: types.CodeType) -> bool:
    return len(code.co_code) < 400 and not any(
        step.opname.startswith(_EFFECTS) or (step.opname == "LOAD_GLOBAL" and step.argval not in _READERS)
        for step in dis.get_instructions(code)
    )


def _guard(frame: types.FrameType, event: str, function: Any) -> None:
    if event == "call" and not _only_reads(frame.f_code):
        raise _DoesMore
    if event == "c_call" and function is not sys.setprofile and function.__name__ not in _READERS:
        raise _DoesMore
