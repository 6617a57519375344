"""A rank's part in an estimate: the program runs at its real size, on large tensors that have no content."""

import os
from pathlib import Path

import torch.distributed as dist

from ddp_notebook import _pretend_gpus
from ddp_notebook._protocol.sizing import STEPS, Sizing
from ddp_notebook._sizing import checkpoints, kernels
from ddp_notebook._sizing.downloads import HubWeights
from ddp_notebook._sizing.loops import Allowance, LoopExit
from ddp_notebook._sizing.peers import AbsentPeers
from ddp_notebook._sizing.reporting import UsageReporter
from ddp_notebook._sizing.roles import Roles
from ddp_notebook._sizing.skipping import SkippingMode
from ddp_notebook._sizing.trace import MemoryTrace


def install(sizing: Sizing, store: dist.Store, allowance: Allowance) -> None:
    """After the pretend GPUs, and before the default group is made."""
    pretence = _pretend_gpus.current
    assert pretence is not None
    trace = MemoryTrace(pretence.devices)
    reporter = UsageReporter(sizing, trace, Roles(trace).start(), allowance.limit or STEPS).start()
    kernels.install(sizing, pretence, trace)
    checkpoints.install(trace)
    HubWeights(Path(sizing.folder, f"hub-{os.getpid()}"), trace).install()
    AbsentPeers(sizing, store, trace, reporter.ask_for).start()
    LoopExit(trace, allowance, sizing.brings_forward).start()
    SkippingMode(trace, sizing.capability[0]).enter_every_thread()
