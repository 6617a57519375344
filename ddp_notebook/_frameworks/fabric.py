"""Lightning Fabric, under both of its names."""

from collections.abc import Callable
from typing import Any

from ddp_notebook._frameworks.base import Framework
from ddp_notebook._internals import names, patching


class Fabric(Framework):
    packages = {"lightning": "lightning", "lightning_fabric": "lightning-fabric"}
    launchers = ("lightning.fabric.fabric:Fabric", "lightning_fabric.fabric:Fabric")
    rank_readers = {
        "lightning_utilities.core.rank_zero": "RANK",
        "lightning.fabric.utilities.rank_zero": "RANK",
        "lightning_fabric.utilities.rank_zero": "RANK",
    }

    def hear_of_device_choices(self, on_choice: Callable[[str], None]) -> None:
        def choose(original: Callable[[], str]) -> str:
            on_choice("Lightning")
            return original()

        for name in names.LIGHTNING_CHOOSE_DEVICE:
            patching.wrap(name, choose)

    def use_the_ranks(self, *, may_spawn: bool) -> None:
        """Of a DDP strategy's launchers, Lightning's too, only "popen" accepts processes that others have started."""

        def configure(original: Callable[[Any], None], strategy: Any) -> None:
            if not (may_spawn and names.LIGHTNING_START_METHOD.of(strategy) == "spawn"):
                names.LIGHTNING_START_METHOD.put(strategy, "popen")
            original(strategy)

        for name in names.LIGHTNING_LAUNCHERS:
            patching.wrap(name, configure)
