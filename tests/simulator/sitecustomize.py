"""Starts the simulator in every Python under `run`, before anything can import torch."""

import os

if os.environ.get("SIM_GPUS"):
    import simcuda

    simcuda.install()
