"""One file for each fault. They are looked for and told in the order of this list, with errors before warnings."""

from ddp_notebook._diagnose.faults.base import Fault
from ddp_notebook._diagnose.faults.broken_tie import BrokenTie
from ddp_notebook._diagnose.faults.crossed import CrossedCollectives
from ddp_notebook._diagnose.faults.data import RepeatedData
from ddp_notebook._diagnose.faults.deaths import Deaths
from ddp_notebook._diagnose.faults.divergence import ReplicaDivergence
from ddp_notebook._diagnose.faults.dropped import DroppedData
from ddp_notebook._diagnose.faults.exceptions import Aftermath, CleanupErrors, Exceptions
from ddp_notebook._diagnose.faults.feeding import Feeding
from ddp_notebook._diagnose.faults.left_waiting import LeftWaiting
from ddp_notebook._diagnose.faults.lost_gradient import LostGradient, LostInBroadcast
from ddp_notebook._diagnose.faults.metrics import CountedPadding, PrintedShare, UnsyncedMetric
from ddp_notebook._diagnose.faults.mismatch import CollectiveMismatch
from ddp_notebook._diagnose.faults.missing_name import UnsupportedVersion
from ddp_notebook._diagnose.faults.misused import MisusedCollective
from ddp_notebook._diagnose.faults.model_mismatch import LayerMismatch, ModelMismatch
from ddp_notebook._diagnose.faults.needs_cuda import NeedsRealGpus
from ddp_notebook._diagnose.faults.no_sync import IgnoredNoSync
from ddp_notebook._diagnose.faults.non_finite import NonFiniteNumbers
from ddp_notebook._diagnose.faults.nothing_ran import NothingRan
from ddp_notebook._diagnose.faults.optimizers import OptimizerDivergence
from ddp_notebook._diagnose.faults.races import FileRace
from ddp_notebook._diagnose.faults.randomness import SameRandomness
from ddp_notebook._diagnose.faults.rank_count import RankCount
from ddp_notebook._diagnose.faults.reduction import Reduction
from ddp_notebook._diagnose.faults.reported import FoundByRanks, LostNodes
from ddp_notebook._diagnose.faults.separate_copies import SeparateCopies
from ddp_notebook._diagnose.faults.stale_gradient import StaleGradient
from ddp_notebook._diagnose.faults.stale_optimizer import StaleOptimizer
from ddp_notebook._diagnose.faults.stall import Stall
from ddp_notebook._diagnose.faults.uneven import UnevenData
from ddp_notebook._diagnose.faults.unloaded import UnloadedState
from ddp_notebook._diagnose.faults.unreplicated import UnreplicatedInput
from ddp_notebook._diagnose.faults.unsaved import UnsavedState
from ddp_notebook._diagnose.faults.unwrapped import UnwrappedDivergence
from ddp_notebook._diagnose.faults.wrong_device import StrayTensors, WrongDevice

FAULTS: tuple[type[Fault], ...] = (
    UnsupportedVersion,
    RankCount,
    NeedsRealGpus,
    WrongDevice,
    UnloadedState,
    NonFiniteNumbers,
    ModelMismatch,
    LostGradient,
    LostInBroadcast,
    FileRace,
    Reduction,
    Exceptions,
    Deaths,
    LostNodes,
    CollectiveMismatch,
    LeftWaiting,
    Stall,
    Aftermath,
    NothingRan,
    StrayTensors,
    SeparateCopies,
    FoundByRanks,
    CrossedCollectives,
    MisusedCollective,
    BrokenTie,
    UnreplicatedInput,
    ReplicaDivergence,
    UnwrappedDivergence,
    OptimizerDivergence,
    StaleOptimizer,
    Feeding,
    DroppedData,
    RepeatedData,
    UnevenData,
    UnsyncedMetric,
    PrintedShare,
    SameRandomness,
    CountedPadding,
    StaleGradient,
    IgnoredNoSync,
    LayerMismatch,
    UnsavedState,
    CleanupErrors,
)

# What may be meant. A crash or a hang cannot be ignored, since the trial has failed whatever is said of it.
IGNORABLE = (
    *("crossed-collectives", "dropped-data", "duplicate-data", "file-race", "lost-gradient", "non-finite"),
    *("nothing-ran", "replica-divergence", "same-randomness", "separate-copies", "stale-optimizer", "stale-shuffle"),
    *("unloaded-state", "unsynced-metric", "unused-parameter", "wrong-device"),
    *("broken-tie", "optimizer-divergence", "stale-gradient", "unreplicated-input"),
    *("misused-collective", "unsaved-state", "ignored-no-sync", "uneven-data"),
    *("data-alias", "lost-write", "not-split", "shared-write"),
    *("expected-difference", "explained-difference", "unexplained-difference"),
)
