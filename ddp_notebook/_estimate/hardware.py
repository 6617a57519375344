"""The GPUs that are known by name."""

import math
import numbers
import re
from dataclasses import dataclass, replace

from ddp_notebook._errors import WrongCall, suggestion

_MIB, _GIB = 2**20, 2**30
NETWORK = 50e9  # bytes a second for each GPU: a 400 Gb/s adapter of its own


@dataclass(frozen=True)
class GpuModel:
    """Speeds are the maker's for dense arithmetic, and for one direction of the link between a machine's GPUs."""

    name: str
    mebibytes: float
    capability: int
    teraflops: tuple[float, float, float]  # in 16 bits, TF32 and float32
    link: str
    gigabytes_a_second: float
    speeds_of: str = ""  # another GPU, for one that is only a size

    @property
    def capacity(self) -> int:
        return int(self.mebibytes * _MIB)

    @property
    def room(self) -> int:
        """CUDA's context, its libraries and NCCL take the rest."""
        return self.capacity - min(_GIB, self.capacity // 16)


_A100, _H100 = (8, (312, 156, 19.5), "NVLink", 300), (9, (989, 495, 67), "NVLink", 450)
_V100, _PCIE_4 = (7, (125, 15.7, 15.7), "NVLink", 150), ("PCIe 4", 32)
GPUS = (
    GpuModel("T4", 15360, 7, (65, 8.1, 8.1), "PCIe 3", 16),
    GpuModel("V100-16GB", 16384, *_V100),
    GpuModel("V100-32GB", 32768, *_V100),
    GpuModel("L4", 23034, 8, (121, 60, 30.3), *_PCIE_4),
    GpuModel("A10", 23028, 8, (125, 62.5, 31.2), *_PCIE_4),
    GpuModel("A10G", 23028, 8, (70, 35, 35), *_PCIE_4),
    GpuModel("RTX-3090", 24576, 8, (142, 35.6, 35.6), *_PCIE_4),
    GpuModel("RTX-4090", 24564, 8, (330, 82.6, 82.6), *_PCIE_4),
    GpuModel("A40", 46068, 8, (150, 75, 37.4), *_PCIE_4),
    GpuModel("A6000", 49140, 8, (155, 77, 38.7), *_PCIE_4),
    GpuModel("L40S", 46068, 8, (362, 183, 91.6), *_PCIE_4),
    GpuModel("A100-40GB", 40960, *_A100),
    GpuModel("A100-80GB", 81920, *_A100),
    GpuModel("H100", 81559, *_H100),
    GpuModel("H200", 143771, *_H100),
    GpuModel("B200", 183359, 10, (2250, 1100, 80), "NVLink", 900),
)
USUAL = next(each for each in GPUS if each.name == "A100-80GB")


def find(gpu: object) -> GpuModel | None:
    """Case, spaces and hyphens do not count, and a size may be text, as on a command line."""
    if gpu is None:
        return None
    if isinstance(gpu, str) and (size := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:gi?b?)?\s*", gpu, re.IGNORECASE)):
        gpu = float(size[1])
    if isinstance(gpu, numbers.Real) and not isinstance(gpu, bool) and 0 < float(gpu) < math.inf:
        return replace(USUAL, name=f"{float(gpu):g} GiB GPU", mebibytes=float(gpu) * 1024, speeds_of=USUAL.name)
    if not isinstance(gpu, str):
        raise WrongCall(f'gpu is a name or a number of GiB above 0, not {gpu!r}. Try gpu="A100-80GB" or gpu=24.')
    word = _plain(gpu)
    named = [each for each in GPUS if word in (_plain(each.name), _plain(f"{each.name}{each.mebibytes / 1024:.0f}GB"))]
    if named:
        return named[0]
    if sizes := [each.name for each in GPUS if _plain(each.name.partition("-")[0]) == word]:
        raise WrongCall(f"There is more than one {gpu}. Choose from: {', '.join(sizes)}.")
    names = [each.name for each in GPUS]
    raise WrongCall(
        f"Unknown GPU {gpu!r}.{suggestion(gpu.upper(), names)} Give its memory in GiB, as in gpu=24, or one of: "
        f"{', '.join(names)}."
    )


def _plain(name: str) -> str:
    return re.sub(r"nvidia|tesla|geforce|[\W_]", "", name.lower())
