"""GPUs that are not there, for a rank or for DataParallel's replicas.

One rule holds it together: code outside a tensor operation is told of the GPUs, and the operation sees the truth.
"""

from collections.abc import Callable

import torch

from ddp_notebook._pretend_gpus import (
    answers,
    data_parallel,
    fused,
    generators,
    legacy,
    meshes,
    precision,
    reach,
    sharing,
    storages,
    streams,
)
from ddp_notebook._pretend_gpus.devices import Devices
from ddp_notebook._pretend_gpus.mode import Pretence

current: Pretence | None = None


def install(count: int, real: torch.device, note: Callable[[str], None], *, is_strict: bool = True) -> Pretence:
    """For the rest of the process's life. `real` is where the tensors of all `count` GPUs are."""
    global current
    current = mode = Pretence(Devices(count, real), note, is_strict=is_strict)
    answers.choose_devices(mode)
    for part in (sharing,) if real.type == "cuda" else (answers, streams, generators, precision, legacy, fused):
        part.install(mode)
    for part in (storages, meshes, data_parallel, reach):
        part.install(mode)
    return mode
