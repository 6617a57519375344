"""Starts a trial's ranks, here or on other machines, and hands back the links to them."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass

import torch

from ddp_notebook._findings import Finding
from ddp_notebook._payload.outbound import Packed
from ddp_notebook._rank import machine, wire
from ddp_notebook._rank.wire import Frame, Kind, Launch
from ddp_notebook._trial import local_modules, nodes, placement, template
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.options import Options
from ddp_notebook._trial.placement import Placement


@dataclass(frozen=True)
class Launched:
    placement: Placement
    links: list[Link]


def place_here(options: Options) -> Placement:
    # device_count asks NVML, and so leaves CUDA uninitialised in the kernel.
    return placement.place(options, gpus=torch.cuda.device_count(), nccl=torch.distributed.is_nccl_available())


def here(options: Options, packed: Packed, exits: contextlib.ExitStack) -> Launched:
    placed = place_here(options)
    processes = placed.nprocs if options.strategy == "ddp" else 1
    placement.require_memory(processes, len(packed.data), machine.available_memory())
    link = template.connect()
    exits.callback(link.close)
    launch = dataclasses.replace(
        _launch(options, placed, packed), path=tuple(template.search_path()), environment=dict(os.environ)
    )
    _send(link, range(processes), launch, packed)
    return Launched(placed, [link])


def on_nodes(
    options: Options, packed: Packed, folder: str, exits: contextlib.ExitStack, goes_on: Callable[[], bool]
) -> Launched | list[Finding]:
    """Returns no findings if `goes_on` said to stop. `folder` holds modules that the target may import."""
    started = []
    for index, prefix in enumerate(options.nodes or ()):
        started.append(nodes.Node(index, prefix, options.python))
        exits.callback(started[-1].close)
    address = options.master_addr or "127.0.0.1"
    problems = nodes.greet(started, address, goes_on)
    hellos, links = [each.hello for each in started if each.hello], [each.link for each in started if each.link]
    if problems or len(hellos) < len(started):
        return problems
    placed = placement.place(options, gpus=min(h.gpus for h in hellos), nccl=all(h.nccl for h in hellos))
    placement.require_memory(placed.nprocs, len(packed.data), min(hello.memory for hello in hellos))
    shared = dataclasses.replace(
        _launch(options, placed, packed), modules=local_modules.collect(folder), peer_address=nodes.peer_address(hellos)
    )
    port = options.master_port or hellos[0].free_port
    for index, link in enumerate(links):
        flags = nodes.torchrun_flags(index, len(links), placed.nprocs, address, port)
        ranks = range(index * placed.nprocs, (index + 1) * placed.nprocs)
        _send(link, ranks, dataclasses.replace(shared, torchrun=flags), packed)
    return Launched(placed, links)


def _launch(options: Options, placed: Placement, packed: Packed) -> Launch:
    return Launch(
        options.strategy,
        placed.nprocs,
        placed.device,
        placed.backend,
        watch=bool(options.watch),
        profile=bool(options.profile),
        pdb=bool(options.pdb),
        cwd=os.getcwd(),
        seed=options.seed,
        cells=packed.cells,
    )


def _send(link: Link, ranks: range, launch: Launch, packed: Packed) -> None:
    link.ranks = ranks
    link.send(Frame(Kind.LAUNCH, -1, wire.dumps(launch)))
    link.send(Frame(Kind.PAYLOAD, -1, packed.data))
