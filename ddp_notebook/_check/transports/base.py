"""What all transports share: skipping bulk, noticing mutation, and the order of work."""

import contextlib
import pickle
import random
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from ddp_notebook._check.child.watch import OutOfTime
from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault, Survey, Visit
from ddp_notebook._check.transports import plain
from ddp_notebook._internals import torch_pickling
from ddp_notebook._results.origin import Mention

T = TypeVar("T")
_COPY_LIMIT = 1 << 26
_ABSENT = object()


class Transport:
    name: str
    snippet: str  # plain Python that sends `{obj}` this way, for a reproduction
    caveat = ""  # what that cannot show
    by_hand = "import pickle\npickle.loads(pickle.dumps({}))"  # code with which the user can try an object themselves
    sends_code = False  # functions and classes from cells travel by value, to a process with a path of its own
    starts_afresh = False  # a new interpreter does the loading
    writes_text = False  # what it writes should be plain values

    atoms: frozenset[type] = anatomy.ATOMS
    containers: frozenset[type] = anatomy.CONTAINERS

    def __init__(self, survey: Survey) -> None:
        self.survey, self.visits, self.watch = survey, survey.visits, survey.watch
        self._bulk = plain.BulkFilter(self.visits, self.atoms, self.containers, self.takes_class)
        self._changed: list[tuple[dict[str, Any], dict[str, Any]]] = []

    @classmethod
    def prepare(cls, root: object) -> Any:
        """Runs in the kernel, before the fork. The result arrives as `kernel_state`."""

    @classmethod
    def source(cls, target: Mention, obj: str) -> str:
        """`snippet`, for the expression `obj`."""
        return cls.snippet.format(obj=obj)

    def send(self, obj: object) -> None:
        raise NotImplementedError

    def takes_class(self, kind: type) -> bool:
        """Whether an instance of a class with no hooks goes through whenever its attributes do."""
        return True

    def choose_entries(self) -> None:
        """Set `survey.entries` where the root stands for something else that is written."""

    def run(self, kernel_state: Any = None) -> None:
        survey, self.kernel_state = self.survey, kernel_state
        state = None if self.watch.isolated else _random_state()
        try:
            self.choose_entries()
            self.send(survey.root if survey.entries is None else tuple(value for _, value in survey.entries))
        except OutOfTime:
            survey.overall.append(SendFault("out-of-time", f"{len(self.visits):,} objects were checked"))
        finally:
            if state:
                state()
                for attributes, before in reversed(self._changed):
                    attributes.clear()
                    attributes.update(before)

    def skip_bulk(self, visit: Visit) -> bool:
        """Mark a large container so that only its unusual items are sent."""
        obj, kind = visit.obj, type(visit.obj)
        if kind not in plain.SIFTED or len(obj) < plain.LARGE:
            return False
        kept = self._bulk.kept(obj)
        if len(kept) == len(obj):
            return False
        visit.kept, visit.swapped = kept, True
        if kind not in anatomy.CONTAINERS:
            visit.parts = [kind, *(value for _, value in anatomy.parts(obj, kept))]
        return True

    def call(self, visit: Visit, action: Callable[[Any], T]) -> T:
        """`action(visit.obj)`, under watch, noting the attributes that the user's hooks change."""
        obj, kind = visit.obj, type(visit.obj)
        before = dict(anatomy.namespace(obj)) if definitions.has_users_hook(obj) else None
        outer = self.watch.enter(None if kind in anatomy.CONTAINERS else kind)
        try:
            return action(obj)
        finally:
            self.watch.leave(outer)
            if before is not None:
                self._compare(visit, before)

    def _compare(self, visit: Visit, before: dict[str, Any]) -> None:
        after = anatomy.namespace(visit.obj)
        visit.changed = tuple(str(name) for name, value in before.items() if after.get(name, _ABSENT) is not value)
        if visit.changed or len(after) != len(before):
            self._changed.append((after, before))


def beneath(visit: Visit) -> list[Any]:
    """What to try inside an object that failed, so that it hides no other culprit."""
    obj = visit.obj
    if visit.fault and visit.fault.cause == "cut-off":  # its hook may well leave them out
        return []
    if definitions.is_definition(obj) or anatomy.is_a(obj, type(sys)):
        return []
    return [value for _, value in anatomy.parts(obj)]


def is_numeric_array(obj: Any) -> bool:
    """A NumPy array that is only bytes, and is serialized by NumPy's own code."""
    if not anatomy.is_from(obj, "numpy", "ndarray") or obj.dtype.hasobject or obj.dtype.metadata:
        return False
    array = sys.modules["numpy"].ndarray
    hooks = ("__reduce__", "__reduce_ex__", "__setstate__", "__deepcopy__")
    return all(anatomy.lookup(type(obj), name) is vars(array)[name] for name in hooks)


def stand_in(obj: Any) -> Any:
    """What a loaded copy gets in place of a swapped object: the object, unless its memory is shared."""
    if torch_pickling.is_dense(obj) or torch_pickling.is_storage(obj):
        return torch_pickling.private_copy(obj, _COPY_LIMIT)
    if type(obj) is pickle.PickleBuffer:
        with contextlib.suppress(BufferError, ValueError):  # then it is a culprit
            return (bytes if obj.raw().readonly else bytearray)(obj.raw())
    if not is_numeric_array(obj) or obj.flags.owndata:
        return obj
    return obj.copy() if obj.nbytes <= _COPY_LIMIT else sys.modules["numpy"].zeros(obj.shape, obj.dtype)


def _random_state() -> Callable[[], None]:
    """A function that puts the random generators back as they are now."""
    saved = [(random.setstate, random.getstate())]
    if torch := sys.modules.get("torch"):
        saved.append((torch.set_rng_state, torch.get_rng_state()))
    if numpy := sys.modules.get("numpy.random"):
        saved.append((numpy.set_state, numpy.get_state()))

    def restore() -> None:
        for put, state in saved:
            put(state)

    return restore
