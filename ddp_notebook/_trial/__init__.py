"""The kernel's side of a trial. Importing it does not import torch."""

from ddp_notebook._trial.options import Options

__all__ = ["Options"]
