"""The older FullyShardedDataParallel."""

from ddp_notebook._parallelisms.base import Parallelism
from ddp_notebook._parallelisms.models import training
from ddp_notebook._taps import callers
from ddp_notebook._taps.collective import Collective


class Fsdp1(Parallelism):
    name = "FSDP1"

    def explain(self, collective: Collective) -> None:
        files = (frame.f_code.co_filename for frame in collective.library_frames)
        is_its = any("/distributed/fsdp/" in file and "_fully_shard" not in file for file in files)
        if is_its and not callers.gathers_state(collective.library_frames):
            collective.is_internal = True
            training.leave_out(
                "FSDP1 flattens the parameters, so the probes of replicas, gradients and data stood down for it."
            )
