"""The `cloudpickle` transport: dumped here, and loaded by a new interpreter."""

import io
import sys
import types
from typing import Any

import cloudpickle

from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.survey import SendFault, Survey
from ddp_notebook._check.transports import importability
from ddp_notebook._check.transports.pickling import Pickle
from ddp_notebook._internals import torch_pickling
from ddp_notebook._payload import extras

_SNIPPET = """\
import subprocess
import sys

import cloudpickle

payload = cloudpickle.dumps({obj})
loader = [sys.executable, "-c", "import pickle, sys; pickle.load(sys.stdin.buffer)"]
child = subprocess.run(loader, input=payload, capture_output=True)
if child.returncode:
    raise RuntimeError(child.stderr.decode(errors="replace"))"""


class Cloudpickle(Pickle):
    name = "cloudpickle"
    snippet = _SNIPPET
    sends_code = starts_afresh = True
    pickler = cloudpickle.Pickler
    protocol = cloudpickle.DEFAULT_PROTOCOL

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        real = cloudpickle.Pickler(io.BytesIO())
        self.table, self.override = real.dispatch_table, real.reducer_override

    def judge_name(self, module: str, name: str) -> SendFault | None:
        return importability.missing(module, name, inherits=False)

    def reduce(self, obj: Any) -> Any:
        by_name = type(obj) is types.ModuleType and obj.__name__ in sys.modules and obj.__name__ != "__main__"
        value = super().reduce(obj)
        if by_name and len(value[1]) == 1 and (fault := self.judge_name(obj.__name__, "")):
            self.visits[id(obj)].fail(fault)
        elif by_name:
            self.modules[obj.__name__] = None
        return value

    def leave_process_state(self) -> None:
        self.survey.keep.append(torch_pickling.forget_process_group())
        # With this registry, loading would overwrite the classes that were dumped instead of building new ones.
        anatomy.namespace(cloudpickle.cloudpickle).get("_DYNAMIC_CLASS_TRACKER_BY_ID", {}).clear()


class ForTrial(Cloudpickle):
    """With what a trial's own pickler can send besides."""

    starts_afresh = False  # the trial itself finds out

    def reduce(self, obj: Any) -> Any:
        return extras.reduce(obj) or super().reduce(obj)
