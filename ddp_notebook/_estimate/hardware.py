"""The GPUs that are known by name."""

import math
import numbers
import re
from dataclasses import dataclass, replace

from ddp_notebook._errors import WrongCall, suggestion

_GIB = 2**30
NETWORK = 50e9  # bytes a second for each GPU: a 400 Gb/s adapter of its own
_NVLINK = "NVLink"


@dataclass(frozen=True)
class GpuModel:
    """Speeds are the maker's for dense arithmetic that sums in float32, as torch's does, and for one way of a link."""

    name: str
    sold_as: int  # GB
    gibibytes: float  # as torch's out-of-memory errors give it; nvidia-smi's total includes the driver's own share
    capability: tuple[int, int]
    teraflops: tuple[float, float, float]  # in 16 bits, TF32 and float32
    link: str  # between a machine's GPUs
    gigabytes_a_second: float
    speeds_of: str = ""  # another GPU, for one that is only a size
    set_aside: int = _GIB  # for CUDA's context, its libraries and NCCL

    @property
    def capacity(self) -> int:
        return int(self.gibibytes * _GIB)

    @property
    def room(self) -> int:
        return self.capacity - min(self.set_aside, self.capacity // 16)

    def as_one_of(self, ranks: int) -> "GpuModel":
        """NCCL takes more over NVLink. docs/figures.md has what real jobs took."""
        return replace(self, set_aside=2 * _GIB) if ranks > 1 and self.link == _NVLINK and not self.speeds_of else self


_A100, _H100 = ((8, 0), (312, 156, 19.5), _NVLINK, 300), ((9, 0), (989, 495, 67), _NVLINK, 450)
_V100, _PCIE_4 = ((7, 0), (125, 15.7, 15.7), _NVLINK, 150), ("PCIe 4", 32)
GPUS = (
    GpuModel("T4", 16, 14.56, (7, 5), (65, 8.1, 8.1), "PCIe 3", 16),
    GpuModel("V100-16GB", 16, 15.77, *_V100),
    GpuModel("V100-32GB", 32, 31.73, *_V100),
    GpuModel("L4", 24, 22.03, (8, 9), (121, 60, 30.3), *_PCIE_4),
    GpuModel("A10", 24, 22.06, (8, 6), (125, 62.5, 31.2), *_PCIE_4),
    GpuModel("A10G", 24, 22.06, (8, 6), (70, 35, 35), *_PCIE_4),
    GpuModel("RTX-3090", 24, 23.56, (8, 6), (71, 35.6, 35.6), *_PCIE_4),
    GpuModel("RTX-4090", 24, 23.52, (8, 9), (165, 82.6, 82.6), *_PCIE_4),
    GpuModel("A40", 48, 44.35, (8, 6), (150, 75, 37.4), *_PCIE_4),
    GpuModel("A6000", 48, 47.40, (8, 6), (155, 77, 38.7), *_PCIE_4),
    GpuModel("L40S", 48, 44.39, (8, 9), (362, 183, 91.6), *_PCIE_4),
    GpuModel("A100-40GB", 40, 39.49, *_A100),
    GpuModel("A100-80GB", 80, 79.15, *_A100),
    GpuModel("H100", 80, 79.18, *_H100),
    GpuModel("H200", 141, 139.80, *_H100),
    GpuModel("B200", 180, 178.35, (10, 0), (2250, 1100, 80), _NVLINK, 900),
)
USUAL = next(each for each in GPUS if each.name == "A100-80GB")


def find(gpu: object) -> GpuModel | None:
    """Case, spaces and hyphens do not count, and a size may be text, as on a command line."""
    if gpu is None:
        return None
    if isinstance(gpu, str) and (size := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:gi?b?)?\s*", gpu, re.IGNORECASE)):
        gpu = float(size[1])
    if isinstance(gpu, numbers.Real) and not isinstance(gpu, bool) and 0 < float(gpu) < math.inf:
        return replace(USUAL, name=f"{float(gpu):g} GiB GPU", gibibytes=float(gpu), speeds_of=USUAL.name)
    if not isinstance(gpu, str):
        raise WrongCall(f'gpu is a name or a number of GiB above 0, not {gpu!r}. Try gpu="A100-80GB" or gpu=24.')
    word = _plain(gpu)
    named = [each for each in GPUS if word in (_plain(each.name), _plain(f"{each.name}{each.sold_as}GB"))]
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
