"""What runs inside a trial's processes when the target is a module, or the strategy is "dp" or "single"."""

from ddp_notebook._rank.modules.host import Host
from ddp_notebook._rank.modules.runs import run_ddp, run_one_process

__all__ = ["Host", "run_ddp", "run_one_process"]
