"""The `yaml` transport: the real `yaml.dump`, as Lightning writes hparams.yaml."""

import io
from typing import Any

import yaml

from ddp_notebook import _frameworks
from ddp_notebook._check.objects import anatomy
from ddp_notebook._check.objects.anatomy import PathStep
from ddp_notebook._check.survey import SendFault, Survey, Visit, describe, fault_from
from ddp_notebook._check.transports import base
from ddp_notebook._check.transports.recursive import Recursive
from ddp_notebook._code import syntax
from ddp_notebook._internals import torch_pickling
from ddp_notebook._results.origin import Mention


class _Dumper(yaml.Dumper):
    def __init__(self, transport: "Yaml") -> None:
        super().__init__(io.StringIO())
        self._transport = transport

    def represent_data(self, data: Any) -> Any:
        if type(data) in anatomy.ATOMS:
            return self._transport.substitute(data)
        self._transport.note_part(data)
        if id(data) in self.represented_objects:
            return self.represented_objects[id(data)]
        return self._transport.meet(data, super().represent_data)


class Yaml(Recursive):
    name = "yaml"
    snippet = "import yaml\n\nyaml.dump({obj})"
    writes_text = True
    added_frames = 3

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self._dumper = _Dumper(self)

    @classmethod
    def source(cls, target: Mention, obj: str) -> str:
        written = _frameworks.ask(lambda framework: framework.hyperparameters_source(target, syntax.as_operand(obj)))
        return super().source(target, written or obj)

    def choose_entries(self) -> None:
        survey = self.survey
        if found := _frameworks.ask(lambda framework: framework.hyperparameters(survey.root)):
            survey.entries = [
                (PathStep(way).then(anatomy.subscript(key) or anatomy.STATE), value)
                for way, key, value in found.entries
            ]
            survey.note(found.note)

    def process(self, obj: object) -> Any:
        return self._dumper.represent_data(obj)

    def substitute(self, obj: object) -> Any:
        return yaml.ScalarNode("tag:yaml.org,2002:null", "null")

    def takes_class(self, kind: type) -> bool:
        registered = yaml.Dumper.yaml_representers.keys() | yaml.Dumper.yaml_multi_representers.keys()
        return registered.isdisjoint(kind.__mro__[:-1])

    def stub(self, visit: Visit) -> bool:
        obj = visit.obj
        if torch_pickling.is_storage(obj) or (base.is_numeric_array(obj) and self.takes_class(type(obj))):
            visit.parts = ()
            return True
        return False

    def send(self, obj: object) -> None:
        super().send(obj)
        dumper = yaml.Dumper(io.StringIO())
        try:
            dumper.open()
            dumper.serialize(self.survey.keep[-1])
        except RecursionError as error:
            self.survey.overall.append(SendFault("too-deep", describe(error)))
        except Exception as error:  # from a node that the user's representer built
            self.survey.overall.append(fault_from(error))
