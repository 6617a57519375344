"""Lightning Fabric, under both of its names."""

import functools
from typing import Any

import wrapt

from ddp_notebook._frameworks.base import Framework


class Fabric(Framework):
    packages = {"lightning": "lightning", "lightning_fabric": "lightning-fabric"}
    launchers = ("lightning.fabric.fabric:Fabric", "lightning_fabric.fabric:Fabric")
    rank_readers = {
        "lightning_utilities.core.rank_zero": "RANK",
        "lightning.fabric.utilities.rank_zero": "RANK",
        "lightning_fabric.utilities.rank_zero": "RANK",
    }

    def use_the_ranks(self, *, may_spawn: bool) -> None:
        for package in ("lightning.fabric", "lightning_fabric"):
            launch_no_processes(package, may_spawn)


def launch_no_processes(package: str, may_spawn: bool) -> None:
    """Of a DDP strategy's launchers, only "popen" accepts processes that others have started."""

    def patch(module: Any) -> None:
        original = module.DDPStrategy._configure_launcher

        @functools.wraps(original)
        def configure(strategy: Any) -> None:
            if not (may_spawn and strategy._start_method == "spawn"):
                strategy._start_method = "popen"
            original(strategy)

        module.DDPStrategy._configure_launcher = configure

    wrapt.register_post_import_hook(patch, f"{package}.strategies.ddp")
