"""The `checkpoint` transport: `torch.save`, then `torch.load` with its default of `weights_only=True`."""

import io
import pickle
from typing import Any

from ddp_notebook import _frameworks
from ddp_notebook._check.child.watch import KnownAccident
from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.objects.anatomy import PathStep
from ddp_notebook._check.survey import SendFault, Survey, Visit, describe, fault_from
from ddp_notebook._check.transports import base, plain, reducing
from ddp_notebook._check.transports.pickling import Pickle
from ddp_notebook._code import syntax
from ddp_notebook._frameworks.base import Unavailable
from ddp_notebook._internals import torch_pickling
from ddp_notebook._results.origin import Mention

_CALL_COST = 3.0  # an attribute that holds the same object makes the better path


class TorchSave(Pickle):
    name = "checkpoint"
    snippet = 'import torch\n\ntorch.save({obj}, "checkpoint.pt")\ntorch.load("checkpoint.pt")'
    protocol = 2
    # Under protocol 2, frozen sets and empty bytes are calls to globals, which the loader may refuse.
    atoms = Pickle.atoms - {bytes, bytearray}
    containers = anatomy.CONTAINERS - {frozenset}

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self._dtypes: dict[int, Any] = {}

    @classmethod
    def prepare(cls, root: object) -> None:
        torch_pickling.weights_only_unpickler()

    @classmethod
    def source(cls, target: Mention, obj: str) -> str:
        saving = _frameworks.ask(lambda framework: framework.checkpoint_source(target, syntax.as_operand(obj)))
        return f'import torch\n\n{saving}\ntorch.load("checkpoint.pt")' if saving else super().source(target, obj)

    def choose_entries(self) -> None:
        survey = self.survey
        if not (found := _frameworks.ask(lambda framework: framework.checkpoint(survey.root))):
            return
        survey.entries = []
        try:
            pieces = self.call(Visit(survey.root), found.sections)
        except Unavailable as reason:
            survey.overall.append(SendFault("unavailable", str(reason)))
        except KnownAccident as error:
            survey.overall.append(SendFault(error.accident.cause, error.accident.description))
        except Exception as error:
            survey.overall.append(fault_from(error))
        else:
            survey.entries = [(PathStep(way, _CALL_COST + 4 * way.startswith("._")), value) for way, value in pieces]
            for way, owner in found.contributors:
                survey.shortcuts += [(PathStep(way).then(step), value) for step, value in anatomy.attributes(owner)]
            survey.note("For a Trainer, this checks the checkpoint that it would write now.")

    def judge_name(self, module: str, name: str) -> SendFault | None:
        if torch_pickling.weights_only_unpickler() is None:
            return None
        if reducing.has_extension_code(module, name):
            return SendFault("refused-global", "UnpicklingError: Unsupported operand, for an extension code", "load")
        try:
            torch_pickling.load_weights_only(b"\x80\x02c%s\n%s\n." % (module.encode(), name.encode()), None)
        except pickle.UnpicklingError as error:
            return _refusal(error, f"{module}.{name}")
        return None

    def round_trip(self, sample: Any) -> None:
        torch_pickling.save_and_load(sample)

    def takes_class(self, kind: type) -> bool:
        return kind not in self.table and self.visit(kind).fault is None

    def stub(self, visit: Visit) -> bool:
        obj = visit.obj
        if type(obj) in (bytes, bytearray, frozenset):
            sample = obj[:1] if type(obj) is not frozenset else frozenset()
            visit.parts, visit.swapped = anatomy.contents(obj), True
            visit.fault = self._refused(pickle.dumps(sample, self.protocol), {})
            return True
        if base.is_numeric_array(obj):
            visit.parts, visit.swapped = obj.flat[:1].__reduce_ex__(self.protocol)[:3], True
            return True
        storage = torch_pickling.storage_of(obj) if torch_pickling.is_dense(obj) else None
        if (
            storage is not None
            and storage.data_ptr()
            and self._dtypes.setdefault(storage.data_ptr(), obj.dtype) != obj.dtype
        ):
            error = "RuntimeError: Cannot save multiple tensors or storages that view the same data as different types"
            visit.fail(SendFault("retyped-view", error))
        return super().stub(visit)

    def send(self, obj: object) -> None:
        super().send(obj)
        if torch_pickling.weights_only_unpickler() is None:
            self.survey.overall.append(SendFault("unavailable", "This torch keeps its weights-only loader elsewhere."))
        elif self.loads:
            self._try_each_shape()
            self._try_the_longest_integers()

    def _try_the_longest_integers(self) -> None:
        """Integers have no visits of their own, and the loader lacks the opcode for a very long one."""
        for visit in list(self.visits.values()):
            if type(visit.obj) in plain.SIFTED and not visit.fault:
                longest = max(plain.integers_in(visit.obj, self.visits), key=abs, default=0)
                if longest.bit_length() > 64 and (fault := self._refused(pickle.dumps(longest, self.protocol), {})):
                    visit.fail(SendFault("long-integer", fault.error, "load", f"{longest.bit_length():,}"))

    def _try_each_shape(self) -> None:
        """The loader also refuses some steps with allowed classes, such as filling a subclass of dict."""
        verdicts: dict[tuple[Any, ...], SendFault | None] = {}
        for visit in list(self.visits.values()):
            if visit.reduction and not visit.swapped and visit.parts:
                shape = (type(visit.obj), visit.reduction.shape())
                if shape not in verdicts:
                    verdicts[shape] = self._try_alone(visit)
                if fault := verdicts[shape]:
                    visit.fail(fault)

    def _try_alone(self, visit: Visit) -> SendFault | None:
        value, swapped, visits = visit.reduction.value(), {}, self.visits
        structure = {id(visit.obj), id(value[0]), *(id(part) for part in value[1:3] if type(part) is tuple)}
        refused = []

        class Alone(pickle.Pickler):
            def persistent_id(self, obj: Any) -> Any:
                inner = visits.get(id(obj))
                if inner and inner.fault and inner.fault.cause == "refused-global":
                    refused.append(obj)
                if (
                    inner is None
                    or (id(obj) in structure and not inner.swapped)
                    or (anatomy.is_a(obj, type) and not inner.swapped)
                ):
                    return None
                swapped[id(obj)] = obj
                return "storage", id(obj)  # the one form that torch 2.6 takes

            def reducer_override(self, obj: Any) -> Any:
                return value if obj is visit.obj else NotImplemented

        file = io.BytesIO()
        Alone(file, self.protocol).dump(visit.obj)
        return None if refused else self._refused(file.getvalue(), swapped)

    def _refused(self, payload: bytes, swapped: dict[int, Any]) -> SendFault | None:
        try:
            loaded = torch_pickling.load_weights_only(payload, lambda key: base.stand_in(swapped[key[1]]))
            self.survey.keep.append(loaded)
        except pickle.UnpicklingError as error:
            return _refusal(error, "")
        except Exception as error:
            return fault_from(error, "load")
        return None


def _refusal(error: Exception, name: str) -> SendFault:
    allowable = name if "add_safe_globals" in str(error) else ""
    return SendFault("refused-global", describe(error).partition(" Please use")[0], "load", allowable)
