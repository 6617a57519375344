"""Runs what the user asked for, in a rank."""

import os
from typing import Any

import torch

from ddp_notebook import _frameworks
from ddp_notebook._findings import Finding
from ddp_notebook._frameworks.base import Place
from ddp_notebook._payload import assignments
from ddp_notebook._payload.targets import FILLED_IN, Call, Cell, fill_in
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.events import Found, ReplicaOutput
from ddp_notebook._protocol.wire import Launch
from ddp_notebook._rank import strategies
from ddp_notebook._rank.step_limit import StepLimit
from ddp_notebook._results.origin import parameters_of


def run(call: Call, shipped: tuple[object, ...], launch: Launch, device: torch.device, counter: StepLimit) -> Any:
    """`shipped` holds the frameworks' objects that came with the call."""
    torch.set_default_dtype(call.default_dtype)
    assignments.repeat(call.assignments, outbox.note)
    if not torch.distributed.is_initialized() and launch.settings is not None:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"):  # frameworks would look for peers
            os.environ.pop(name, None)
    adapt(shipped, launch, device)
    target, args, kwargs = call.target, call.args, dict(call.kwargs)
    trainer = counter.target = getattr(target, "__self__", None)
    if not isinstance(target, torch.nn.Module):
        args, kwargs = fill_in(parameters_of(target), args, kwargs, {name: _variable(name) for name in FILLED_IN})
    if launch.strategy != "ddp":
        value = strategies.run_one_process(
            target,
            args,
            kwargs,
            counter,
            strategy=launch.strategy,
            replicas=launch.nprocs,
            device=device,
            host=_OutboxHost(),
        )
    else:
        value = strategies.run_ddp(target, args, kwargs, counter, device=device)
    if isinstance(target, Cell) and value is None:
        trainer = next((found for found in shipped if isinstance(found, _frameworks.trainers())), None)
    framework = _frameworks.of_trainer(type(trainer))
    return framework.outcome(trainer) | {"result": value} if framework else value


def _variable(name: str) -> int:
    return int(os.environ.get(name.upper(), name == "world_size"))


def adapt(shipped: tuple[object, ...], launch: Launch, device: torch.device) -> None:
    place = Place(device, launch.strategy == "ddp", launch.nprocs, _variable("world_size") // launch.nprocs)
    for framework in _frameworks.FRAMEWORKS:
        own = _frameworks.process_bound_types(framework)
        framework.adapt([found for found in shipped if isinstance(found, own)], place)


class _OutboxHost:
    def found(self, finding: Finding) -> None:
        outbox.send(Found(finding))

    def note(self, text: str) -> None:
        outbox.note(text)

    def write(self, replica: int, text: str) -> None:
        outbox.send(ReplicaOutput(replica, text))
