"""Lightning Fabric, under both of its names."""

from ddp_notebook._frameworks.base import Framework


class Fabric(Framework):
    packages = {"lightning": "lightning", "lightning_fabric": "lightning-fabric"}
    launchers = ("lightning.fabric.fabric:Fabric", "lightning_fabric.fabric:Fabric")
    rank_readers = {
        "lightning_utilities.core.rank_zero": "RANK",
        "lightning.fabric.utilities.rank_zero": "RANK",
        "lightning_fabric.utilities.rank_zero": "RANK",
    }
