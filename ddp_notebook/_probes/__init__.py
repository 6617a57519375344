"""The probes of `watch=True`.

A probe only listens: it patches nothing, changes no result, draws no random number, adds no collective, and keeps none
of the user's objects alive.
"""

import contextlib
from collections.abc import Sequence

from ddp_notebook._probes import backlog
from ddp_notebook._probes.accesses import Accesses
from ddp_notebook._probes.augmenting import Augmenting
from ddp_notebook._probes.broadcasts import Broadcasts
from ddp_notebook._probes.clock import Clock
from ddp_notebook._probes.copies import Copies
from ddp_notebook._probes.decisions import Metrics
from ddp_notebook._probes.feeds import Feeds
from ddp_notebook._probes.gathers import Gathers
from ddp_notebook._probes.inputs import FrozenModules, ReplicatedInputs
from ddp_notebook._probes.layers import Layers
from ddp_notebook._probes.leaks import Leaks
from ddp_notebook._probes.leftovers import Leftovers
from ddp_notebook._probes.loaders import Loaders
from ddp_notebook._probes.loads import Loads
from ddp_notebook._probes.misuses import Misuses
from ddp_notebook._probes.optimizers import Optimizers
from ddp_notebook._probes.orphans import Orphans
from ddp_notebook._probes.placements import Placements
from ddp_notebook._probes.progress import CollectiveCalls
from ddp_notebook._probes.reducer import Reducer
from ddp_notebook._probes.replicas import Replicas
from ddp_notebook._probes.saves import Saves
from ddp_notebook._probes.scalers import Scalers
from ddp_notebook._probes.sequences import SplitSequences
from ddp_notebook._probes.share_metrics import ShareMetrics
from ddp_notebook._probes.ties import Ties
from ddp_notebook._probes.unwrapped import UnwrappedWeights
from ddp_notebook._protocol import outbox
from ddp_notebook._taps import listeners
from ddp_notebook._taps.listeners import Listener
from ddp_notebook._taps.run import run

PROBES: tuple[type[Listener], ...] = (
    CollectiveCalls,
    Reducer,
    Layers,
    Replicas,
    Augmenting,
    Loaders,
    Clock,
    SplitSequences,
    UnwrappedWeights,
    Copies,
    Optimizers,
    Scalers,
    Leftovers,
    Leaks,
    Ties,
    ReplicatedInputs,
    FrozenModules,
    Placements,
    Feeds,
    Orphans,
    Loads,
    Saves,
    Gathers,
    Broadcasts,
    Misuses,
    Accesses,
    Metrics,
    ShareMetrics,
)


def start(kinds: Sequence[type[Listener]] = PROBES) -> None:
    for kind in kinds:
        listeners.the(kind)


def finish(*, failed: bool, goes_on: bool = False) -> None:
    """Once the user's code has ended. With `goes_on`, it was a live rank's cell."""
    # A GPU on which a kernel has failed can be read no more.
    with contextlib.suppress(RuntimeError) if failed else contextlib.nullcontext():
        run.ended.send(failed)
        if not goes_on:
            run.closing.send(failed)
        backlog.clear()
    outbox.send()
