"""What the transports that build on pickle share: each object is reduced once, and swapped out if that fails."""

import collections
import copyreg
import io
import pickle
import types
from collections.abc import Callable, Mapping
from typing import Any

from ddp_notebook._check.child.watch import Unwind
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault, Survey, Visit, describe
from ddp_notebook._check.transports import base, importability, reduction
from ddp_notebook._files import overlay
from ddp_notebook._internals import torch_pickling

_RUNS_PER_CLASS = 3


class PickleReducer(base.Transport):
    protocol = pickle.DEFAULT_PROTOCOL
    atoms = anatomy.ATOMS | {bytearray}
    pickler: type[pickle.Pickler] = pickle.Pickler

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self.table: Mapping[type, Callable[[Any], Any]] = copyreg.dispatch_table
        self.override: Callable[[Any], Any] | None = None  # the real pickler's `reducer_override`
        self.loads = self.watch.isolated
        self.modules: dict[str, None] = {}  # that loading imports
        self.doubtful: list[Visit] = []  # definitions that only a new interpreter can be sure to find
        self._failing_classes: dict[type, SendFault] = {}
        self._rejected: collections.Counter[type] = collections.Counter()
        self._samples: dict[tuple[type, Any], SendFault | None] = {}
        self._pickling = False
        self._last: Visit | None = None
        self._last_hooked: Visit | None = None

    def judge_name(self, module: str, name: str) -> SendFault | None:
        """Why the loading side would refuse or miss this global."""
        return None

    def real_pickler(self, file: io.BytesIO, stand_in: Callable[[Any], Any]) -> pickle.Pickler:
        """One that writes real values, but for those to which `stand_in` gives a persistent id."""
        hooks = {"persistent_id": stand_in} | ({"reducer_override": self.override} if self.override else {})
        real: type[pickle.Pickler] = type(
            "Real", (self.pickler,), {key: staticmethod(hook) for key, hook in hooks.items()}
        )
        return real(file, self.protocol)

    def reduce(self, obj: Any) -> Any:
        """The reduce value, in pickle's own order of asking; a string for what goes by name."""
        if self.override and (value := self.override(obj)) is not NotImplemented:
            return value
        kind = type(obj)
        if kind is type or kind is types.FunctionType:
            return ""
        if reducer := self.table.get(kind):
            return reducer(obj)
        return "" if issubclass(kind, type) else obj.__reduce_ex__(self.protocol)

    def leave_process_state(self) -> None:
        """Drop what the loading side would not have."""

    def stub(self, visit: Visit) -> bool:
        """Pass tensor and array bytes without copying them."""
        obj = visit.obj
        if type(obj) in copyreg.dispatch_table:
            return False
        if torch_pickling.is_dense(obj):
            visit.parts = list(anatomy.namespace(obj).values())
        elif torch_pickling.is_storage(obj):
            visit.parts = ()
        elif base.is_numeric_array(obj):
            visit.parts = (type(obj),)
        elif type(obj) is pickle.PickleBuffer and self.protocol >= 5:  # the pickler writes it by itself
            obj.raw()  # raises unless it is in one piece
            visit.swapped = True
            return True
        else:
            return False
        visit.swapped = True
        if self.loads and not base.is_numeric_array(obj):
            self._try_sample(visit)
        return True

    def round_trip(self, sample: Any) -> None:
        pickle.loads(pickle.dumps(sample, self.protocol))

    def _try_sample(self, visit: Visit) -> None:
        """Whether bytes travel depends on their dtype, so a tiny tensor or storage of each really makes the trip."""
        key = type(visit.obj), getattr(visit.obj, "dtype", None)
        if key not in self._samples:
            try:
                self.round_trip(torch_pickling.sample_of(visit.obj))
            except Exception as error:
                self._samples[key] = SendFault("unsupported-dtype", describe(error), "load")
            else:
                self._samples[key] = None
        if fault := self._samples[key]:
            visit.fail(fault)

    def visit(self, obj: Any) -> Visit:
        visit = self.visits.get(id(obj))
        if visit is None:
            visit = self.visits[id(obj)] = Visit(obj)
            try:
                self._examine(visit)
            except (RecursionError, Unwind):
                del self.visits[id(obj)]
                raise
        return visit

    def _examine(self, visit: Visit) -> None:
        kind = type(visit.obj)
        if self.skip_bulk(visit) or kind in self.containers:
            return
        visit.parts = ()
        if kind in self._failing_classes:
            visit.fault, visit.swapped = self._failing_classes[kind], True
            return
        try:
            self.call(visit, lambda _: None if self.stub(visit) else self._take_apart(visit))
        except reduction.Endless:
            visit.fail(SendFault("endless", "its reduce value yields items without end"))
        except BaseException as error:
            # Deep inside the pickler, a RecursionError may be the structure's. `depth` asks again from the top.
            if isinstance(error, Unwind) or (isinstance(error, RecursionError) and self._pickling):
                raise
            self.survey.blame(visit, error)
            visit.parts = base.beneath(visit)

    def _take_apart(self, visit: Visit) -> None:
        obj = visit.obj
        if definitions.has_users_hook(obj):
            self._last_hooked = visit
        value = "" if overlay.is_redirection(obj) else self.reduce(obj)
        if isinstance(value, str):
            self._look_up(visit)
            return
        visit.reduction = reduction.ReduceValue(obj, value)
        visit.parts = visit.reduction.parts

    def _look_up(self, visit: Visit) -> None:
        if overlay.is_redirection(visit.obj):
            visit.swapped = True
            return
        try:
            names = _globals_in(pickle.dumps(visit.obj, self.protocol, fix_imports=False))
        except (pickle.PicklingError, AttributeError, ImportError) as error:
            self.survey.blame(visit, error, cause="name")
            return
        for module, name in names:
            if fault := self.judge_name(module, name):
                visit.fail(fault)
            elif has_extension_code(module, name):
                self.doubtful.append(visit)
            else:
                self.modules[module] = None
                if self.starts_afresh and importability.is_doubtful(module, name):
                    self.doubtful.append(visit)

    def reject(self, visit: Visit, fault: SendFault) -> None:
        """For a fault that costs a whole run to find: after a few, the rest of the class shares the verdict."""
        kind = type(visit.obj)
        visit.fail(fault)
        self._rejected[kind] += 1
        if self._rejected[kind] > _RUNS_PER_CLASS and definitions.is_users(kind):
            self._failing_classes[kind] = fault


def _globals_in(payload: bytes) -> list[tuple[str, str]]:
    """The module and name of each global in the pickle of a class or function."""
    names = []

    class Spy(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            names.append((module, name))
            return lambda *arguments: None

    copyreg.clear_extension_cache()  # it would answer in the spy's place, and then remember the spy's answer
    Spy(io.BytesIO(payload)).load()
    copyreg.clear_extension_cache()
    return names


def has_extension_code(module: str, name: str) -> bool:
    return (module, name) in vars(copyreg)["_extension_registry"]
