"""Short, exact fingerprints of parameters and batches."""

import ctypes
import dataclasses
import itertools
import math
import operator
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch

from ddp_notebook._internals import names, torch_cuda, torch_sharding
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._probes import backlog
from ddp_notebook._probes.backlog import Reading

_SAMPLE = 64  # each is a cache miss
_ALWAYS_WHOLE = 1 << 18  # elements; reading this many costs less than picking samples from them
_BATCH_SAMPLE = 4099  # a prime, so that a stride seldom falls on one column
_MAX_LEAVES, _MAX_DEPTH = 64, 6
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Sample(NamedTuple):
    """Copies of some elements of each parameter, end to end, for each dtype and device."""

    size: int  # in parameters
    groups: list[tuple[list[int], torch.Tensor, torch.Tensor]]  # whose they are, the copies, and where each one's end

    def digests(self) -> Reading[tuple[int, ...]]:
        groups = [(at, _bits(values).cumsum(0, dtype=torch.int64).take(ends)) for at, values, ends in self.groups]

        def read() -> tuple[int, ...]:
            if len(groups) == 1 and len(groups[0][0]) == self.size:
                running = groups[0][1].tolist()
                return tuple(map(operator.sub, running, [0, *running]))
            digests = [0] * self.size
            for positions, sums in groups:
                running = sums.tolist()
                for position, before, total in zip(positions, [0, *running], running, strict=False):
                    digests[position] = total - before
            return tuple(digests)

        return Reading((sums for _, sums in groups), read)

    def non_finite(self) -> list[int]:
        return sorted(
            position
            for positions, values, ends in self.groups
            for position, part in zip(positions, values.tensor_split(ends.cpu() + 1), strict=False)
            if not part.isfinite().all()
        )


class Parameters:
    """Sums of parameters' bits. Integer sums do not depend on their order, so equal parameters give equal sums."""

    def __init__(self, parameters: Sequence[torch.Tensor]) -> None:
        self._wholes, self._are_spread = parameters, any(map(torch_sharding.is_distributed, parameters))
        self.is_small = sum(parameter.numel() for parameter in self._parameters) <= _ALWAYS_WHOLE
        self._addresses: list[int] = []
        self._groups: list[tuple[list[int], list[torch.Tensor], torch.Tensor]] = []

    @property
    def _parameters(self) -> Sequence[torch.Tensor]:
        return list(map(torch_sharding.local, self._wholes)) if self._are_spread else self._wholes

    def take(self, *, whole: bool, sample: Sample | None = None) -> Reading[tuple[int, ...]]:
        if whole and not self.is_small:
            totals = [_sum_of_bits(parameter) for parameter in self._parameters]
            return Reading(totals, lambda: tuple(map(int, totals)))
        return (sample or self.sample()).digests()

    def sample(self) -> "Sample":
        return Sample(len(self._wholes), [(at, torch.cat(views), ends) for at, views, ends in self._plan()])

    def non_finite(self, *, whole: bool, sample: Sample | None = None) -> Reading[list[int]]:
        """The positions of the parameters in which a NaN or an infinity was seen. A GPU's are always read whole."""
        sizes = []
        sample = sample or self.sample()
        for (positions, values, ends), (_, views, _) in zip(sample.groups, self._groups, strict=True):
            if whole or not ends.is_cpu:
                tensors = [torch_sharding.local(self._wholes[position]).data for position in positions]
                sizes.append((positions, torch_cuda.largest_magnitudes(tensors)))
            elif not math.isfinite(values.sum().item()):  # one operation, where `isfinite` takes five
                sizes.append((positions, torch_cuda.largest_magnitudes(views)))
        return Reading(
            (each for _, each in sizes),
            lambda: sorted(
                position
                for positions, each in sizes
                for position, size in zip(positions, each.tolist(), strict=True)
                if not math.isfinite(size)
            ),
        )

    def _plan(self) -> list[tuple[list[int], list[torch.Tensor], torch.Tensor]]:
        """Views of the samples, by dtype and device. They stay valid until a parameter's memory moves."""
        addresses = list(map(torch.Tensor.data_ptr, self._parameters))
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


def _sum_of_bits(parameter: torch.Tensor) -> torch.Tensor:
    bits = _bits(_in_memory_order(parameter))
    return bits.sum(dtype=bits.dtype)  # it wraps around; a wider sum would copy the parameter


def total(tensor: torch.Tensor) -> torch.Tensor | None:
    """The sum of this rank's part, which is not finite if an element is not. None for what cannot be read."""
    if type(tensor) is not torch.Tensor:
        tensor = torch_sharding.local(tensor)
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return None
    if tensor.layout is not torch.strided:
        if not tensor.is_sparse:
            return None
        tensor = names.SPARSE_VALUES.value(tensor)
    dtype = tensor.dtype
    if dtype.is_complex or dtype.itemsize < 2 or tensor.is_nested:
        return None
    if not tensor.is_cpu and (tensor.is_meta or not backlog.may_compute_on(tensor)):
        return None
    values = tensor.detach() if tensor.requires_grad else tensor
    return values.sum(dtype=torch.float32) if dtype.itemsize < 4 else values.sum()


def of_numbers(totals: Sequence[torch.Tensor]) -> int:
    return zlib.crc32(ascii([float(each) for each in totals]).encode())


def leaves(batch: object) -> list[object]:
    return list(each_leaf(batch))


def each_leaf(batch: object) -> Iterator[object]:
    return itertools.islice(_leaves(batch, _MAX_DEPTH), _MAX_LEAVES)


def _leaves(batch: object, depth: int) -> Iterator[object]:
    children: Sequence[object]
    if isinstance(batch, (list, tuple)):
        children = batch
    elif isinstance(batch, Mapping):
        children = list(itertools.islice(batch.values(), _MAX_LEAVES))
    elif dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        children = [getattr(batch, field.name) for field in dataclasses.fields(batch)]
    else:
        yield batch
        return
    for child in children if depth else ():
        yield from (child,) if type(child) is torch.Tensor else _leaves(child, depth - 1)


def of_batch(batch: object) -> Reading[int]:
    """0 when the batch holds nothing that can be read."""
    pieces: list[bytes | torch.Tensor] = []
    for leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and is_plain(leaf) and not leaf.is_nested and backlog.may_compute_on(leaf):
            flat = leaf.detach().reshape(-1)
            pieces.append(flat[:: len(flat) // _BATCH_SAMPLE + 1].clone(memory_format=torch.contiguous_format))
        elif type(leaf) in (str, bytes, int, float):
            pieces.append(ascii(leaf).encode())
        elif type(leaf).__module__ == "numpy" and hasattr(leaf, "tobytes"):
            pieces.append(leaf.tobytes())
    samples = (piece for piece in pieces if isinstance(piece, torch.Tensor))
    return Reading(samples, lambda: zlib.crc32(b"".join(map(_content, pieces))))


def _content(piece: bytes | torch.Tensor) -> bytes:
    if isinstance(piece, bytes):
        return piece
    host = piece.cpu()
    return ctypes.string_at(host.data_ptr(), host.nbytes) + b"."


def of_rows(batch: object, size: int = 0) -> Reading[list[list[float]]]:
    """For the first tensors that have a row for each sample, each row's sum."""
    tensors = [leaf for leaf in leaves(batch) if isinstance(leaf, torch.Tensor) and is_plain(leaf)]
    size = size or next((len(tensor) for tensor in tensors if tensor.dim()), 0)
    rows = [tensor.detach() for tensor in tensors if tensor.dim() and len(tensor) == size and not tensor.is_complex()]
    sums = [tensor.reshape(size, -1).sum(1, dtype=torch.float32) for tensor in rows[:3] if size]
    return Reading(sums, lambda: [column.tolist() for column in sums])
