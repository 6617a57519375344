"""Runs what the user asked for, in a rank."""

import os
from typing import Any

import torch

from ddp_notebook import _frameworks
from ddp_notebook._findings import Finding
from ddp_notebook._frameworks.hugging_face import trainer as hugging_face_trainer
from ddp_notebook._frameworks.lightning import trainer as lightning_trainer
from ddp_notebook._payload.targets import FILLED_IN, Call, Cell, fill_in
from ddp_notebook._probes.counting import Counter
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Found, ReplicaOutput
from ddp_notebook._protocol.wire import Launch
from ddp_notebook._results.origin import parameters_of


def run(call: Call, shipped: tuple[object, ...], launch: Launch, device: torch.device, counter: Counter) -> Any:
    """`shipped` holds the frameworks' objects that came with the call."""
    from ddp_notebook._rank import strategies

    torch.set_default_dtype(call.default_dtype)
    if not torch.distributed.is_initialized() and launch.settings is not None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):  # frameworks would look for peers
            os.environ.pop(name, None)
    _adapt(shipped, launch, device)
    target, args, kwargs = call.target, call.args, dict(call.kwargs)
    trainer = counter.target = getattr(target, "__self__", None)
    if not isinstance(target, torch.nn.Module):
        args, kwargs = fill_in(parameters_of(target), args, kwargs, {name: _variable(name) for name in FILLED_IN})
    if launch.strategy != "ddp":
        value = strategies.run_one_process(
            target, args, kwargs, counter, strategy=launch.strategy, replicas=launch.nprocs, device=device, host=_Host()
        )
    else:
        value = strategies.run_ddp(target, args, kwargs, counter, device=device)
    if isinstance(target, Cell) and value is None:
        trainer = next((found for found in shipped if isinstance(found, _frameworks.trainers())), None)
    if isinstance(trainer, _frameworks.lightning_trainers()):
        return lightning_trainer.outcome(trainer) | {"result": value}
    if isinstance(trainer, _frameworks.hugging_face_trainers()):
        return hugging_face_trainer.outcome(trainer) | {"result": value}
    return value


def _variable(name: str) -> int:
    return int(os.environ.get(name.upper(), name == "world_size"))


def _adapt(shipped: tuple[object, ...], launch: Launch, device: torch.device) -> None:
    nodes = _variable("world_size") // launch.nprocs
    for found in shipped:
        if isinstance(found, _frameworks.hugging_face_arguments()):
            hugging_face_trainer.rebuild_arguments(found, device)
    for found in shipped:
        if isinstance(found, _frameworks.hugging_face_trainers()):
            hugging_face_trainer.join(found)
        elif isinstance(found, _frameworks.lightning_trainers()):
            if launch.strategy == "ddp":
                lightning_trainer.join(found, device, per_node=launch.nprocs, nodes=nodes)
            else:
                lightning_trainer.confine(found, device)


class _Host:
    def found(self, finding: Finding) -> None:
        outbox.send(Found(finding))

    def note(self, text: str) -> None:
        outbox.note(text)

    def write(self, replica: int, text: str) -> None:
        outbox.send(ReplicaOutput(replica, text))
