"""Starts a trial's ranks, here or on other machines, and hands back the links to them."""

import contextlib
import dataclasses
import json
import mmap
import os
import socket
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch

from ddp_notebook import _frameworks
from ddp_notebook._environment import machine
from ddp_notebook._files import nodes as stores_on_nodes
from ddp_notebook._findings import Finding
from ddp_notebook._payload import settings
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._payload.targets import Call, Script
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.state import Start
from ddp_notebook._protocol.wire import Frame, Kind, Launch
from ddp_notebook._remote import wandb_runs
from ddp_notebook._trial import local_modules, nodes, placement, template
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.options import Options
from ddp_notebook._trial.placement import Placement
from ddp_notebook._trial.writes import Writes


@dataclass(frozen=True)
class Job:
    call: Call
    options: Options
    packed: Packed
    start: Start
    writes: Writes


@dataclass(frozen=True)
class Launched:
    placement: Placement
    links: list[Link]


def place_here(options: Options) -> Placement:
    # device_count asks NVML, and so leaves CUDA uninitialised in the kernel.
    return placement.place(options, gpus=torch.cuda.device_count(), nccl=torch.distributed.is_nccl_available())


def here(job: Job, exits: contextlib.ExitStack) -> Launched:
    placed = place_here(job.options)
    size = placed.nprocs * placed.played_nodes if job.options.strategy == "ddp" else 1
    ranks = job.options.sizing.ranks if job.options.sizing else range(size)
    processes = len(ranks)
    placement.require_memory(
        processes, job.packed.contents.copied_bytes, machine.available_memory(), placed.played_nodes
    )
    # Given only a host name, TCPStore would listen on every interface.
    with socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN) as listener:
        port = listener.getsockname()[1]
        if job.writes.ports is not None:
            job.writes.ports.append(port)
        links = template.connect(job.packed.file.fileno(), listener.fileno(), min(template.count(), processes))
    shared = dataclasses.replace(
        _launch(job, placed),
        path=tuple(template.search_path()),
        environment=dict(os.environ),
        port=port,
        run_id=uuid.uuid4().hex,
    )
    for index, link in enumerate(links):
        exits.callback(link.close)
        link.ranks = ranks[index :: len(links)]
        link.send(Frame(Kind.LAUNCH, -1, wire.dumps(dataclasses.replace(shared, ranks=tuple(link.ranks)))))
    return Launched(placed, links)


def on_nodes(job: Job, exits: contextlib.ExitStack, goes_on: Callable[[], bool]) -> Launched | list[Finding]:
    """Returns no findings if `goes_on` said to stop."""
    options, target, started = job.options, job.call.target, []
    for index, prefix in enumerate(options.nodes or ()):
        started.append(nodes.RemoteNode(index, prefix, options.python))
        exits.callback(started[-1].close)
    address = options.master_addr or "127.0.0.1"
    problems = nodes.greet(started, address, goes_on)
    hellos, links = [each.hello for each in started if each.hello], [each.link for each in started if each.link]
    if problems or len(hellos) < len(started):
        return problems
    placed = placement.place(options, gpus=min(h.gpus for h in hellos), nccl=all(h.nccl for h in hellos))
    payload = memoryview(mmap.mmap(job.packed.file.fileno(), 0, access=mmap.ACCESS_READ))
    placement.require_memory(placed.nprocs, len(payload), min(hello.memory for hello in hellos))
    folder = os.path.dirname(target.path) if isinstance(target, Script) and not target.module else os.getcwd()
    shared = dataclasses.replace(_launch(job, placed), modules=local_modules.collect(folder))
    launches = nodes.launches(shared, hellos, options.master_port)
    for index, (link, hello, prefix) in enumerate(zip(links, hellos, options.nodes or (), strict=True)):
        job.writes.nodes.append(stores_on_nodes.StoreNode(prefix, hello.python))
        link.ranks = range(index * placed.nprocs, (index + 1) * placed.nprocs)
        link.send(Frame(Kind.LAUNCH, -1, wire.dumps(launches[index])))
        link.send(Frame(Kind.PAYLOAD, -1, cast(bytes, payload)))
    return Launched(placed, links)


def _launch(job: Job, placed: Placement) -> Launch:
    options, is_script = job.options, isinstance(job.call.target, Script)
    run = None if is_script else wandb_runs.live_run()
    return Launch(
        options.strategy,
        placed.nprocs,
        placed.gpus,
        placed.backend,
        watch=bool(options.watch),
        profile=bool(options.profile),
        pdb=bool(options.pdb),
        cwd=os.getcwd(),
        start=job.start,
        store=job.writes.name,
        undoes=job.writes.undoes,
        is_quiet=options.is_quiet,
        has_group=expects_group(job.call.target, options.strategy),
        is_live=options.is_live,
        steps=options.steps and int(options.steps),
        cuts_epoch=options.cuts_epoch,
        measure=options.measure,
        sizing=options.sizing,
        settings=None if is_script else settings.capture(),
        wandb_config="" if run is None else json.dumps(run.config.as_dict(), default=str),
        cells=job.packed.contents.cells,
        played_nodes=placed.played_nodes,
    )


def expects_group(target: object, strategy: str) -> bool:
    """A script makes its own, as under torchrun. A function written for DDP needs one even when it runs alone."""
    if isinstance(target, Script):
        return False
    is_trainer = isinstance(getattr(target, "__self__", None), _frameworks.process_bound_types())
    return strategy == "ddp" or not (is_trainer or isinstance(target, torch.nn.Module))
