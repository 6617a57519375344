"""Gives a CPU build of torch real `cuda` tensors, a stream, and an NCCL that returns before it blocks.

It follows torch's source, so it is evidence and not proof. It has no fused RNNs, sparse tensors or CUDA generators.
"""

import ctypes
import os
import sys
from pathlib import Path

assert "torch" not in sys.modules, "torch caches its CUDA hooks on import"
native = ctypes.CDLL(Path(__file__).parents[1] / "device.so")


def install():
    native.sim_count(int(os.environ["SIM_GPUS"]))
    import torch  # noqa: F401

    native.sim_register()
    from simcuda import nccl, operators, runtime

    for part in (operators, runtime, nccl):
        part.install()
