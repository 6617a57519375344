"""DataParallel, watched: on real GPUs where there are enough, else rehearsed on pretend ones."""

from ddp_notebook._data_parallel.watch import UNUSED, DataParallelWatch, watching

__all__ = ["UNUSED", "DataParallelWatch", "watching"]
