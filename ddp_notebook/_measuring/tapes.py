"""Keeps the batches that the ranks' loaders give, and plays them to one process."""

import collections
import contextlib
import io
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import cloudpickle
import torch
from torch.utils.data import DataLoader, IterableDataset

from ddp_notebook._code import frames
from ddp_notebook._internals import patching
from ddp_notebook._measuring import joining
from ddp_notebook._measuring.joining import Kept
from ddp_notebook._measuring.log import Measurer, StepLog
from ddp_notebook._taps import calls
from ddp_notebook._taps.batches import Iteration, batches

_MOST_BYTES = 1 << 30  # for each rank


class _DatasetNamer(Measurer):
    """Names each data set by the line at which it is first met, as every run does alike."""

    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self._keys: dict[int, tuple[object, str]] = {}
        self._counts: collections.Counter[object] = collections.Counter()

    @calls.loader_built.hear
    def _on_built(self, _: None, built: object, *arguments: object) -> None:
        if isinstance(built, DataLoader):
            self._key(built)

    def _key(self, loader: Any) -> str:
        data = loader.dataset
        while isinstance(data, IterableDataset) and "dataset" in getattr(data, "__dict__", ()):
            data = vars(data)["dataset"]  # a framework may wrap a stream in order to divide it
        if id(data) not in self._keys:
            line = zlib.crc32(ascii(frames.current_places()[:1]).encode())
            self._counts[line] += 1
            try:
                held: object = weakref.finalize(data, self._keys.pop, id(data))
            except TypeError:  # a list takes no weak reference, and must keep its id
                held = data
            self._keys[id(data)] = held, f"data-{line}-{self._counts[line]}"
        return self._keys[id(data)][1]

    def _next_pass(self, loader: Any) -> str:
        self._counts[key := self._key(loader)] += 1
        return f"{key}-{self._counts[key]}"


@dataclass
class _BatchTape:
    name: str
    indices: collections.deque[Any] = field(default_factory=collections.deque)


class _BatchPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is torch.Tensor and obj.layout is torch.strided and obj.untyped_storage().nbytes() > obj.nbytes:
            return obj.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # a view would bring all that it is of
        return super().reducer_override(obj)


class Recording(_DatasetNamer):
    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self._tapes: weakref.WeakKeyDictionary[Iteration, _BatchTape] = weakref.WeakKeyDictionary()
        self._bytes = 0

    @batches.began.hear
    def _begin(self, iteration: Iteration, loader: Any) -> None:
        if not torch.is_grad_enabled():
            return
        tape, length = _BatchTape(self._next_pass(loader)), None
        with contextlib.suppress(TypeError, NotImplementedError):
            length = None if isinstance(loader.dataset, IterableDataset) else len(loader)
        self._log.write(self._key(loader), pickle.dumps(length))
        self._log.write(tape.name, b"")
        self._tapes[iteration] = tape

    @batches.ordered.hear
    def _on_indices(self, iteration: Iteration, indices: Any) -> None:
        if tape := self._tapes.get(iteration):
            tape.indices.append(indices)

    @batches.fetched.hear
    def _keep(self, iteration: Iteration, batch: object) -> None:
        if (tape := self._tapes.get(iteration)) is None:
            return
        indices: Any = tape.indices.popleft() if tape.indices else None
        is_listed = isinstance(indices, list) and bool(indices) and indices[0] is not None
        _BatchPickler(buffer := io.BytesIO()).dump(Kept(batch, indices if is_listed else [], torch.get_rng_state()))
        self._bytes += buffer.tell()
        self._log.write(tape.name, buffer.getvalue())
        if self._bytes > _MOST_BYTES:
            self._log.cut("at most 1 GiB of each rank's batches is kept")


def _mesh_of_one(original: Callable[..., Any], device_type: str, mesh_shape: tuple[int, ...], **options: Any) -> Any:
    """A mesh for hybrid sharding names sizes that one process does not have."""
    return original(device_type, (1,) * len(mesh_shape), **options)


class Playing(_DatasetNamer):
    def install(self) -> None:
        batches.stand_in(self._iterate, self._length)
        patching.wrap("torch.distributed.device_mesh:init_device_mesh", _mesh_of_one)

    def _length(self, loader: Any) -> int | None:
        length: int | None = next(self._measure.read(self._key(loader), role="ranks"), None)
        return length and length * (self._measure.ranks if self._measure.role == "in turn" else 1)

    def _iterate(self, loader: Any) -> Iterator[object] | None:
        measure, name = self._measure, self._next_pass(loader) if torch.is_grad_enabled() else ""
        is_taped = name and all(measure.file(name, rank, "ranks").exists() for rank in range(measure.ranks))
        return self._play(loader, name) if is_taped else None

    def _play(self, loader: Any, name: str) -> Iterator[object]:
        log, measure = self._log, self._measure
        for parts in zip(*(measure.read(name, rank, "ranks") for rank in range(measure.ranks)), strict=False):
            log.before_fetching()
            played = [self._join(loader, parts)] if measure.role == "joined" else [part.batch for part in parts]
            torch.set_rng_state(parts[0].random_state)
            log.after_fetching()
            yield from played

    def _join(self, loader: Any, parts: tuple[Kept, ...]) -> object:
        try:
            batch, is_anew = joining.join(loader, parts)
        except joining.Unjoinable as reason:
            self._log.cut(str(reason))
            return parts[0].batch
        self._log.is_collated_anew |= is_anew
        return batch
