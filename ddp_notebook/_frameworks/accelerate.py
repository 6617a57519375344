"""accelerate."""

from ddp_notebook._frameworks.base import Framework


class Accelerate(Framework):
    packages = {"accelerate": "accelerate"}
    launchers = ("accelerate.accelerator:Accelerator",)
