"""Asks a new interpreter what a forked copy cannot tell: whether loading needs something that was set up at run time.

That costs the imports, so it is asked only where the user's own code runs on loading, or source cannot settle a name.
"""

import collections
import contextlib
import io
import json
import os
import pathlib
import pickle
import subprocess
import sys
import tempfile
import types
from collections.abc import Iterator
from typing import Any

from ddp_notebook._check.child import arrival
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault, Visit
from ddp_notebook._check.transports import base, importability
from ddp_notebook._check.transports.reducing import PickleReducer
from ddp_notebook._code import sources
from ddp_notebook._internals import forking, linux_calls, torch_pickling

_MOST_OF_A_CLASS = 200
_MOST_BYTES = 1 << 27  # of tensors and arrays; beyond that they arrive as zeros
_INSIDE = "DDP_NOTEBOOK_ARRIVAL"  # a module may run a check as it is imported


def ask(transport: PickleReducer) -> None:
    groups = [[visit] for visit in transport.doubtful if not visit.fault]
    by_class: dict[type, list[Visit]] = collections.defaultdict(list)
    for visit in transport.visits.values():
        if visit.reduction and not visit.swapped and _runs_users_code(visit):
            by_class[type(visit.obj)].append(visit)
    groups += [visits[:_MOST_OF_A_CLASS] for visits in by_class.values()]
    script = None if transport.sends_code else importability.main_script()
    if not groups or _INSIDE in os.environ or (script and not importability.has_main_guard(script)):
        return
    parcels = [parcel for group in groups if (parcel := _Parcel(transport, group)).count]
    if not parcels:
        return
    failures = [
        (parcel, position, error)
        for parcel, (position, error) in zip(parcels, _load_elsewhere(transport, parcels, script), strict=False)
        if error and _loads_here(parcel, position + 1)
    ]
    for parcel, position, error in failures:
        visit = parcel.visits[position]
        inner = [each for each, at, same in failures if same == error and id(each.visits[at].obj) in parcel.met]
        if not any(each is not parcel and len(each.met) < len(parcel.met) for each in inner):
            cause, detail = ("run-time-state", "") if visit.reduction else ("not-importable", visit.obj.__module__)
            visit.fail(SendFault(cause if "extension code" not in error else "run-time-state", error, "load", detail))


def _runs_users_code(visit: Visit) -> bool:
    kind: type = type(visit.obj)
    maker: Any = visit.reduction.parts[0] if visit.reduction and visit.reduction.parts else None
    if type(maker) is types.MethodType:
        maker = maker.__func__
    if definitions.is_definition(visit.obj):
        return False
    if type(maker) is types.FunctionType and definitions.is_users(maker):
        return True
    if anatomy.is_a(maker, type) and definitions.users_method(maker, "__init__", "__new__"):
        return True
    return definitions.has_users_loader(kind)


class _Parcel:
    """Some objects, pickled one after another with their real values. What is known not to travel becomes None."""

    def __init__(self, transport: PickleReducer, visits: list[Visit]) -> None:
        self.visits, self.count = visits, 0
        self.met: set[int] = set()
        self._transport, self._room, self._file = transport, _MOST_BYTES, io.BytesIO()
        pickler = transport.real_pickler(self._file, self._stand_in)
        with contextlib.suppress(Exception):  # the survey has judged the dumping
            for visit in visits:
                transport.call(Visit(visit.obj), pickler.dump)
                self.count += 1

    @property
    def content(self) -> bytes:
        return self._file.getvalue()

    def _stand_in(self, obj: Any) -> Any:
        visit = self._transport.visits.get(id(obj))
        if visit is None:
            return None
        is_new = id(obj) not in self.met
        self.met.add(id(obj))
        if visit.fault and definitions.is_definition(obj):
            raise pickle.PicklingError
        if visit.fault or (visit.reduction and definitions.package_of(type(obj)) == "multiprocessing"):
            return ("none",)
        if torch_pickling.is_dense(obj):
            self._room -= torch_pickling.storage_of(obj).nbytes() * is_new
            if self._room < 0 or not obj.is_cpu:
                return "tensor", tuple(obj.shape), obj.dtype, type(obj) is not sys.modules["torch"].Tensor
        elif base.is_numeric_array(obj):
            self._room -= obj.nbytes * is_new
            if self._room < 0:
                return "array", obj.shape, obj.dtype
        return None


def _load_elsewhere(transport: PickleReducer, parcels: list[_Parcel], script: str | None) -> Iterator[tuple[int, str]]:
    """For each parcel, the position of the first object that failed, and its error."""
    folder = tempfile.mkdtemp()
    request = arrival.Request(
        path=None if transport.sends_code else importability.inherited_path(),
        script=script,
        modules=[module for module in transport.modules if module not in sources.MAIN_MODULES],
        parcels=[(parcel.content, parcel.count) for parcel in parcels],
        folder=folder,
    )
    home = str(pathlib.Path(__file__).parents[__name__.count(".")])
    command = [sys.executable, "-B", "-c", arrival.START, home, arrival.__file__]
    with contextlib.suppress(subprocess.TimeoutExpired):
        seconds = max(transport.watch.seconds_left * 0.9, 0)
        subprocess.run(command, input=pickle.dumps(tuple(request)), timeout=seconds, env=os.environ | {_INSIDE: "1"})
    with open(os.path.join(folder, arrival.ANSWERS), "a+") as file:
        file.seek(0)
        answers = [json.loads(line) for line in file]
    if len(answers) < len(parcels):
        transport.survey.note(
            "Your own code runs on loading, and a new process could not try it here: it ran out of time, or could not "
            "import your modules without writing files. It was loaded in a copy of this process only."
        )
    yield from answers


def _loads_here(parcel: _Parcel, count: int) -> bool:
    """If this fails as well, the cause is a stand-in or the ban on writing, and not the new process."""
    if not (pid := forking.fork()):
        try:
            linux_calls.write_only_in([tempfile.gettempdir()])
            os._exit(bool(arrival.load(parcel.content, count)[1]))
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0
