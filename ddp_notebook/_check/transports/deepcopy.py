"""The `deepcopy` transport: the real `copy.deepcopy`, watched through its memo."""

import copy
import sys
import traceback
import types
import weakref
from typing import Any

from ddp_notebook._check.objects import anatomy, definitions
from ddp_notebook._check.survey import SendFault, Stage, Survey, Visit
from ddp_notebook._check.transports import base
from ddp_notebook._check.transports.recursive import Recursive
from ddp_notebook._internals import torch_pickling

_DEEPCOPY = copy.deepcopy.__code__
_NOTHING = object()
_SHARED = frozenset({types.FunctionType, types.BuiltinFunctionType, types.CodeType, weakref.ref, property, type})
_LOAD_HOOKS = ("__deepcopy__", "__setstate__", "__reduce__", "__reduce_ex__", "__getattr__", "__new__", "__del__")


class _Memo(dict[Any, Any]):
    """`deepcopy` asks its memo about each object first, by id. The object itself is in the asking frame."""

    def __init__(self, transport: "Deepcopy") -> None:
        self._transport = transport
        self._entering: int | None = None

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if self._offer(key, sys._getframe(1)) else default

    def __contains__(self, key: object) -> bool:  # how Python 3.14 asks
        return self._offer(key, sys._getframe(1))

    def _offer(self, key: Any, frame: types.FrameType) -> bool:
        if key == self._entering:
            self._entering = None
            return False
        obj = frame.f_locals["x"] if frame.f_code is _DEEPCOPY else None
        if type(obj) in anatomy.ATOMS:
            return super().__contains__(key)
        self._transport.note_part(obj)
        if not super().__contains__(key):
            self[key] = self._transport.meet(obj, self._copy)
        return True

    def _copy(self, obj: object) -> Any:
        self._entering = id(obj)
        try:
            return copy.deepcopy(obj, self)
        finally:
            self._entering = None


class Deepcopy(Recursive):
    name = "deepcopy"
    snippet = "import copy\n\ncopy.deepcopy({obj})"
    by_hand = "import copy\ncopy.deepcopy({})"
    added_frames = 6

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self._memo = _Memo(self)
        survey.keep.append(self._memo)

    def process(self, obj: object) -> Any:
        return copy.deepcopy(obj, self._memo)

    def substitute(self, obj: object) -> Any:
        return base.stand_in(obj)

    def stub(self, visit: Visit) -> bool:
        obj = visit.obj
        if type(obj) in _SHARED or torch_pickling.is_storage(obj) or base.is_numeric_array(obj):
            visit.parts = ()
        elif torch_pickling.is_dense(obj) and anatomy.is_from(obj, "torch.nn", "Parameter"):
            visit.parts = ()  # it is cloned, and its attributes are left behind
        elif torch_pickling.is_dense(obj) and obj.is_leaf:
            visit.parts = [obj.grad, *anatomy.namespace(obj).values()]
        elif not self.watch.isolated and definitions.users_method(type(obj), *_LOAD_HOOKS):
            visit.fail(SendFault("not-loaded", "", "load"))
            visit.parts = ()
        else:
            return False
        return True

    def stage_of(self, error: BaseException) -> Stage:
        calls = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
        after = calls[calls.index("deepcopy") + 1 :][:1] if "deepcopy" in calls else []
        return "load" if after in (["_reconstruct"], ["_deepcopy_dict"]) else "dump"
