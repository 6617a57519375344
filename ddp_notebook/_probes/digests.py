"""Short, exact fingerprints of parameters and batches."""

import ctypes
import dataclasses
import itertools
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence

import torch

_SAMPLE = 64  # each is a cache miss
_ALWAYS_WHOLE = 1 << 18  # elements; reading this many costs less than picking samples from them
_BATCH_SAMPLE = 4099  # a prime, so that a stride seldom falls on one column
_MAX_LEAVES, _MAX_DEPTH = 64, 6
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: object) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided  # type: ignore[attr-defined]


class Parameters:
    """Sums of parameters' bits. Integer sums do not depend on their order, so equal parameters give equal sums."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._parameters = parameters
        self.is_small = sum(parameter.numel() for parameter in parameters) <= _ALWAYS_WHOLE
        self._addresses: list[int] = []
        self._groups: list[tuple[list[int], list[torch.Tensor], torch.Tensor]] = []

    def take(self, *, whole: bool) -> tuple[tuple[int, ...], list[int]]:
        """The digests, and the positions of the parameters in which a NaN or an infinity was seen."""
        digests, broken = [0] * len(self._parameters), []
        for positions, views, ends in self._plan():
            joined = torch.cat(views)
            running = _bits(joined).cumsum(0, dtype=torch.int64).take(ends).tolist()
            for position, before, total in zip(positions, [0, *running], running, strict=False):
                digests[position] = total - before
            if not math.isfinite(joined.sum().item()):  # one operation, where `isfinite` takes five
                broken += [at for at, view in zip(positions, views, strict=True) if not view.isfinite().all()]
        if whole and not self.is_small:
            digests = [_sum_of_bits(parameter) for parameter in self._parameters]
        return tuple(digests), broken

    def _plan(self) -> list[tuple[list[int], list[torch.Tensor], torch.Tensor]]:
        """Views of the samples, by dtype and device. They stay valid until a parameter's memory moves."""
        addresses = [parameter.data_ptr() for parameter in self._parameters]
        if addresses != self._addresses:
            kinds: dict[object, dict[int, torch.Tensor]] = {}
            for position, parameter in enumerate(self._parameters):
                if parameter.numel():
                    flat = _in_memory_order(parameter)
                    view = flat if self.is_small else flat[:: (len(flat) // _SAMPLE) | 1]
                    kinds.setdefault((view.dtype, view.device), {})[position] = view
            self._addresses, self._groups = addresses, []
            for views in kinds.values():
                device = next(iter(views.values())).device
                ends = [end - 1 for end in itertools.accumulate(map(len, views.values()))]
                self._groups.append((list(views), list(views.values()), torch.tensor(ends, device=device)))
        return self._groups


def _in_memory_order(parameter: torch.Tensor) -> torch.Tensor:
    data = parameter.data
    if data.is_complex():
        data = torch.view_as_real(data)
    return data.permute(sorted(range(data.dim()), key=data.stride, reverse=True)).reshape(-1)


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(_INTEGERS[tensor.element_size()])


def _sum_of_bits(parameter: torch.Tensor) -> int:
    bits = _bits(_in_memory_order(parameter))
    return int(bits.sum(dtype=bits.dtype))  # it wraps around; a wider sum would copy the parameter


def leaves(batch: object) -> list[object]:
    return list(itertools.islice(_leaves(batch, _MAX_DEPTH), _MAX_LEAVES))


def _leaves(batch: object, depth: int) -> Iterator[object]:
    children: Sequence[object]
    if isinstance(batch, Mapping):
        children = list(itertools.islice(batch.values(), _MAX_LEAVES))
    elif isinstance(batch, (list, tuple)):
        children = batch
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        children = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        yield batch
        return
    for child in children if depth else ():
        yield from _leaves(child, depth - 1)


def of_batch(batch: object) -> int:
    """0 when the batch holds nothing that can be read."""
    digest = 0
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and is_plain(leaf) and not leaf.is_nested:
            flat = leaf.detach().reshape(-1)
            sample = flat[:: len(flat) // _BATCH_SAMPLE + 1].cpu().contiguous()
            digest = zlib.crc32(ctypes.string_at(sample.data_ptr(), sample.nbytes) + b".", digest)
        elif type(leaf) in (str, bytes, int, float):
            digest = zlib.crc32(ascii(leaf).encode(), digest)
        elif type(leaf).__module__ == "numpy" and hasattr(leaf, "tobytes"):
            digest = zlib.crc32(leaf.tobytes(), digest)
    return digest


def of_rows(batch: object, size: int) -> list[list[float]]:
    """For the first tensors that have a row for each sample, each row's sum."""
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor) and is_plain(leaf)]
    rows = [tensor.detach() for tensor in tensors if tensor.dim() and len(tensor) == size and not tensor.is_complex()]
    return [tensor.reshape(size, -1).sum(1, dtype=torch.float32).tolist() for tensor in rows[:3]]
