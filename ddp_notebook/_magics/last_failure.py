"""Works out, from the last traceback, what was being sent, by which transport, and what the user calls it."""

import ast
import contextlib
import functools
import io
import itertools
import linecache
import multiprocessing.process
import pickle
import re
import traceback
import types
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from ddp_notebook import _frameworks
from ddp_notebook._check.objects import anatomy
from ddp_notebook._code import sources
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import a
from ddp_notebook._internals import multiprocessing_state
from ddp_notebook._results.report import Report

# The end of a file's path, a function in it, its transport, and the local variable that holds what it sends.
_SENDERS = {
    ("copy.py", "deepcopy"): ("deepcopy", "x"),
    ("yaml/__init__.py", "dump_all"): ("yaml", "documents"),
    ("torch/serialization.py", "save"): ("checkpoint", "obj"),
    ("cloudpickle/cloudpickle.py", "dump"): ("cloudpickle", "obj"),
    ("multiprocessing/popen_spawn_posix.py", "_launch"): ("spawn", "process_obj"),
    ("multiprocessing/popen_forkserver.py", "_launch"): ("spawn", "process_obj"),
    ("multiprocessing/reduction.py", "dumps"): ("pickle", "obj"),
    ("torch/distributed/distributed_c10d.py", "_object_to_tensor"): ("pickle", "obj"),
    ("pickle.py", "dump"): ("pickle", "obj"),
}
_QUOTED_FRAME = re.compile(r'File "(.+)", line \d+, in (\w+)')  # as a launcher quotes its child's traceback
_MOST_SUSPECTS, _MOST_PARTS = 8, 200
_ABSENT = object()
_NO_ARGUMENTS = ()  # there is only one, so its identity says nothing


class Suspect(NamedTuple):
    obj: object
    name: str
    transport: str
    was_sent: bool  # and not just mentioned on the way


class _Sending(NamedTuple):
    transport: str
    sent: Any = _ABSENT


def suspects(error: BaseException | None, names: dict[str, Any]) -> list[Suspect]:
    """The likeliest first."""
    if error is None:
        raise WrongCall("Nothing has failed yet. Name the object to check, as in: %ddp_check trainer")
    for each in _chain(error):
        stack = list(traceback.walk_tb(each.__traceback__))
        if sending := _sending(each, stack):
            whole = [*traceback.walk_tb(error.__traceback__), *(stack if each is not error else ())]
            named = sorted(_named(sending.sent, whole, names), key=lambda each: not is_held(each[0], each[1], names))
            found = (
                Suspect(obj, name, transport, was_sent)
                for obj, name, was_sent in named
                for transport in _transports(obj, sending)
            )
            if listed := list(itertools.islice(found, _MOST_SUSPECTS)):
                return listed
    raise WrongCall(
        f"The last error, {a(type(error).__name__)}, does not show an object being sent. "
        "Name the object to check, as in: %ddp_check trainer"
    )


def look_up(name: str, names: dict[str, Any], otherwise: object) -> object:
    """What a suspect's name means in the notebook now."""
    value = _evaluated(ast.parse(name, mode="eval").body, names, names)
    return otherwise if value is _ABSENT else value


def is_held(obj: object, name: str, names: dict[str, Any]) -> bool:
    """False for what only the failed call had a name for, such as its `self`."""
    return look_up(name, names, _ABSENT) is obj


def statement(error: BaseException) -> str:
    """The cell's own statement that failed, from its first line to its last."""
    for frame, line in traceback.walk_tb(error.__traceback__):
        if sources.cell_name(file := frame.f_code.co_filename):
            tree = ast.parse(sources.shell().transform_cell("".join(linecache.getlines(file))))
            return next((ast.unparse(node) for node in tree.body if line <= (node.end_lineno or 0)), "")
    return ""


def explains(report: Report, error: BaseException) -> bool:
    told = "\n".join(f"{type(each).__name__}: {each}" for each in _chain(error))
    return any(text.partition(": ")[2] in told for finding in report.findings for text in finding.errors)


def _chain(error: BaseException) -> list[BaseException]:
    found = [error]
    while (cause := found[-1].__cause__ or found[-1].__context__) and cause not in found:
        found.append(cause)
    return found


def _sender(file: str, function: str) -> tuple[str, str] | None:
    found = (entry for (end, name), entry in _SENDERS.items() if name == function and f"/{file}".endswith(f"/{end}"))
    return None if sources.is_users(file) else next(found, None)


def _sending(error: BaseException, stack: list[tuple[types.FrameType, int]]) -> _Sending | None:
    for frame, line in stack:
        if sender := _sender(frame.f_code.co_filename, frame.f_code.co_name):
            return _Sending(sender[0], frame.f_locals.get(sender[1], _ABSENT))
        if sending := _native_pickle(frame, line):
            return sending
    if sender := next(filter(None, itertools.starmap(_sender, _QUOTED_FRAME.findall(str(error)))), None):
        return _Sending(sender[0])
    if type(error).__name__ == "ProcessExitedException":  # the child could not load what it was given
        starts = (frame.f_locals for frame, _ in stack if frame.f_code.co_name == "start_processes")
        return next((_Sending("spawn", (s["args"], s["fn"])) for s in starts if s["start_method"] != "fork"), None)
    return None


def _native_pickle(frame: types.FrameType, line: int) -> _Sending | None:
    """Pickle's own functions leave no frame, so the line has to tell."""
    for call in (node for node in _expressions(frame, line) if isinstance(node, ast.Call) and node.args):
        callee = _value(call.func, frame)
        is_method = type(callee) is types.BuiltinMethodType and anatomy.is_a(callee.__self__, pickle.Pickler)
        if is_method or callee is pickle.dump or callee is pickle.dumps:
            return _Sending("pickle", _value(call.args[0], frame))
    return None


def _expressions(frame: types.FrameType, line: int) -> Iterator[ast.expr]:
    """Those of the statement that was running, the outermost first."""
    with contextlib.suppress(SyntaxError, ValueError):
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        around = [n for n in ast.walk(tree) if isinstance(n, ast.stmt) and n.lineno <= line <= (n.end_lineno or 0)]
        for statement in (n for n in around if not any(inner in around for inner in ast.iter_child_nodes(n))):
            heads = (part for part in ast.iter_child_nodes(statement) if not isinstance(part, ast.stmt))
            yield from (node for head in heads for node in ast.walk(head) if isinstance(node, ast.expr))


def _value(node: ast.expr, frame: types.FrameType) -> Any:
    return _evaluated(node, frame.f_globals, frame.f_locals)


def _evaluated(node: ast.expr, names: dict[str, Any], local: Mapping[str, Any]) -> Any:
    """Nothing is called a second time."""
    plain = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.Load)
    if all(isinstance(part, plain) for part in ast.walk(node)):
        with contextlib.suppress(Exception):  # a property or a __getitem__ of the user's
            return eval(ast.unparse(node), names, local)
    return _ABSENT


def _named(
    sent: Any, stack: list[tuple[types.FrameType, int]], names: dict[str, Any]
) -> Iterator[tuple[Any, str, bool]]:
    """What was sent, or its parts, by the user's names. Then what the user's lines mention, which may hold it."""
    mentioned = [
        (value, ast.unparse(node))
        for frame, line in stack
        if sources.is_users(frame.f_code.co_filename) and "__tracebackhide__" not in frame.f_code.co_varnames
        for node in _expressions(frame, line)
        if _may_be_sent(value := _value(node, frame))
    ]
    variables = [(value, name) for name, value in names.items() if not name.startswith("_") and _may_be_sent(value)]
    lasting = {id(value): name for value, name in variables}
    spelled = {id(value): name for value, name in reversed(mentioned)}
    known = lasting | {key: name for key, name in spelled.items() if key not in lasting or name in names}
    parts, found = [sent], {}
    for part in itertools.islice(parts, _MOST_PARTS):
        if id(part) in known:
            found[id(part)] = part, known[id(part)], True
        else:
            parts += itertools.islice(_wrapped(part), _MOST_PARTS)
    for value, _ in mentioned:
        if not anatomy.is_a(value, (type, types.FunctionType, types.MethodType, io.IOBase)):  # where it was written to
            found.setdefault(id(value), (value, known[id(value)], False))
    yield from found.values()
    if sent is not _ABSENT and id(sent) not in found and not anatomy.is_a(sent, multiprocessing.process.BaseProcess):
        yield sent, "sent", True


def _may_be_sent(value: Any) -> bool:
    is_tool = anatomy.is_a(value, (types.ModuleType, types.BuiltinFunctionType))
    return value is not _ABSENT and type(value) not in anatomy.ATOMS and not is_tool and value is not _NO_ARGUMENTS


def _wrapped(obj: Any) -> Iterator[Any]:
    """The contents of what a launcher, or the call itself, put around the user's objects."""
    if anatomy.is_a(obj, multiprocessing.process.BaseProcess):
        yield from reversed(multiprocessing_state.passed_to(obj))
    elif type(obj) in (tuple, list) or anatomy.is_a(obj, dict):
        yield from anatomy.columns(obj)[-1]
    elif type(obj) is types.MethodType:
        yield obj.__self__
    elif type(obj) is functools.partial:
        yield from (obj.args, obj.keywords, obj.func)


def _transports(obj: object, sending: _Sending) -> Iterator[str]:
    """`torch.save` fails where pickle does, or on a view. Loading, which "checkpoint" also tries, has not failed."""
    if sending.transport == "checkpoint" and not _frameworks.ask(lambda framework: framework.checkpoint(obj)):
        yield "pickle"
    yield sending.transport
