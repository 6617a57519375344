"""The `pickle` transport, and the base of those that build on pickle.

The real C pickler drives. It asks us about each object before it writes it; we reduce the object
once, and swap it out by persistent id if that fails. So one run meets every culprit.
"""

import collections
import pickle
from typing import Any

from ddp_notebook._check.child.watch import KnownAccident
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault, Survey, fault_from
from ddp_notebook._check.transports import base, depth, loading, new_process
from ddp_notebook._check.transports.reducing import PickleReducer

_LOAD_HOOKS = ("__setstate__", "__reduce__", "__reduce_ex__", "__getattr__", "__new__", "__hash__")
_HOLDERS = frozenset({tuple, list, dict, set, collections.OrderedDict})  # a module has a dozen empty ones


class Pickle(PickleReducer):
    name = "pickle"
    snippet = "import pickle\n\npickle.loads(pickle.dumps({obj}))"

    def takes_class(self, kind: type) -> bool:
        if kind in self.table or (visit := self.visit(kind)).fault:
            return False
        # A class that travels with its code or its globals is tried once on its own.
        return visit.reduction is None or (not anatomy.is_a(self.survey.root, type) and self.passes(kind, self.survey))

    @classmethod
    def passes(cls, obj: object, within: Survey) -> bool:
        """Whether `obj` can be dumped, and the other side has the modules that it names."""
        survey = Survey(obj, within.watch)
        within.keep.append(survey)
        transport = cls(survey)
        transport.loads = False
        transport.run(cls.prepare(obj))
        faults = [visit.fault for visit in survey.visits.values() if visit.fault]
        return not survey.overall and all(fault.cause == "not-loaded" for fault in faults)

    def send(self, obj: object) -> None:
        while True:
            sent = self.dump(obj)
            if sent and not (self.loads and loading.load(self, sent)):
                break
        if not self.watch.isolated:
            self._doubt_loading()
        elif self.starts_afresh and self.loads:
            new_process.ask(self)

    def dump(self, obj: object) -> loading.Payload | None:
        """None if it failed, in which case something new has been swapped out."""
        payload = loading.Payload()
        pickler = _SurveyPickler(self, payload)
        self._pickling = True
        try:
            outer = self.watch.enter()
            try:
                pickler.dump(obj)
            finally:
                self.watch.leave(outer)
                self._pickling = False
        except (RecursionError, KnownAccident) as error:  # with a raised limit, too deep a structure is a crash
            self._pickling = False
            depth.explain(self, obj, error)
        except Exception as error:
            self._blame_last(error)
        else:
            payload.memo = pickler.memo
            return payload
        return None

    def _blame_last(self, error: Exception) -> None:
        """The pickler rejected a reduce value, or a hook changed a container that it was reading."""
        hooked = self._last_hooked if isinstance(error, RuntimeError) else None
        visit = hooked if hooked and not hooked.swapped else self._last
        if visit is None or visit.swapped:
            raise error
        visit.parts = base.beneath(visit)
        self.reject(visit, fault_from(error, cause="mutation" if visit is hooked else "malformed"))

    def _doubt_loading(self) -> None:
        for visit in self.visits.values():
            kind = type(visit.obj)
            rebuilt_by_user = definitions.users_method(kind, *_LOAD_HOOKS) or (
                issubclass(kind, BaseException) and definitions.users_method(kind, "__init__")
            )
            if visit.reduction and rebuilt_by_user:
                visit.fail(SendFault("not-loaded", "", "load"))


class _SurveyPickler(pickle.Pickler):
    def __init__(self, transport: Pickle, payload: loading.Payload) -> None:
        super().__init__(payload.file, transport.protocol)
        self._transport, self._swapped, self._atoms = transport, payload.swapped, transport.atoms

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in self._atoms or (kind in _HOLDERS and not obj and not anatomy.namespace(obj)):
            return None
        visit = self._transport.visit(obj)
        if not visit.swapped:
            return None
        if id(obj) in self._swapped:
            return (id(obj),)
        self._swapped[id(obj)] = obj
        return (id(obj), *visit.contents())

    def reducer_override(self, obj: Any) -> Any:
        visit = self._transport.visits.get(id(obj))
        if visit is None or visit.reduction is None:
            return NotImplemented
        self._transport._last = visit
        return visit.reduction.value()
