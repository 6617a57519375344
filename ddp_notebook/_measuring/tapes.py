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
from ddp_notebook._internals import torch_distributed, wrapping
from ddp_notebook._measuring import joining
from ddp_notebook._measuring.joining import Kept
from ddp_notebook._measuring.notebook import Notebook
from ddp_notebook._probes import seams

_MOST_BYTES = 1 << 30  # for each rank


class _Loaders:
    """Names each data set by the line at which it is first met, as every run does alike."""

    def __init__(self, notebook: Notebook) -> None:
        self._notebook = notebook
        self._keys: dict[int, tuple[object, str]] = {}
        self._counts: collections.Counter[object] = collections.Counter()

    def install(self) -> None:
        seams.wrap((DataLoader, "__init__"), self._on_init)

    def _on_init(self, original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._key(loader)

    def _key(self, loader: Any) -> str:
        data = loader.dataset
        while isinstance(data, IterableDataset) and "dataset" in getattr(data, "__dict__", ()):
            data = vars(data)["dataset"]  # a framework may wrap a stream in order to divide it
        if id(data) not in self._keys:
            line = zlib.crc32(ascii(frames.users_places(frames.current_stack())[:1]).encode())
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
class _Tape:
    name: str
    indices: collections.deque[Any] = field(default_factory=collections.deque)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: object) -> Any:
        if type(obj) is torch.Tensor and obj.layout is torch.strided and obj.untyped_storage().nbytes() > obj.nbytes:
            return obj.detach().clone().__reduce_ex__(pickle.HIGHEST_PROTOCOL)  # a view would bring all that it is of
        return super().reducer_override(obj)


class Recording(_Loaders):
    def __init__(self, notebook: Notebook) -> None:
        super().__init__(notebook)
        self._tapes: weakref.WeakKeyDictionary[Any, _Tape | None] = weakref.WeakKeyDictionary()
        self._starting: _Tape | None = None
        self._bytes = 0

    def install(self) -> None:
        super().install()
        wrapping.wrap((DataLoader, "__iter__"), self._on_iter)
        wrapping.wrap(torch_distributed.NEXT_INDICES, self._on_indices)
        wrapping.wrap(torch_distributed.NEXT_BATCH, self._on_next)

    def _on_iter(self, original: Callable[..., Any], loader: Any) -> Any:
        self._starting = self._notebook.safely(self._begin)(loader) if torch.is_grad_enabled() else None
        with self._notebook.fetching():
            iterator = original(loader)
        self._tapes[iterator], self._starting = self._starting, None
        return iterator

    def _begin(self, loader: Any) -> _Tape:
        tape, length = _Tape(self._next_pass(loader)), None
        with contextlib.suppress(TypeError, NotImplementedError):
            length = None if isinstance(loader.dataset, IterableDataset) else len(loader)
        self._notebook.write(self._key(loader), pickle.dumps(length))
        self._notebook.write(tape.name, b"")
        return tape

    def _on_indices(self, original: Callable[..., Any], iterator: Any) -> Any:
        indices = original(iterator)
        if tape := self._starting or self._tapes.get(iterator):
            tape.indices.append(indices)
        return indices

    def _on_next(self, original: Callable[..., Any], iterator: Any) -> Any:
        with self._notebook.fetching():
            batch = original(iterator)
        if tape := self._tapes.get(iterator):
            self._notebook.safely(self._keep)(tape, batch, tape.indices.popleft() if tape.indices else None)
        return batch

    def _keep(self, tape: _Tape, batch: object, indices: Any) -> None:
        is_listed = isinstance(indices, list) and bool(indices) and indices[0] is not None
        _Pickler(buffer := io.BytesIO()).dump(Kept(batch, indices if is_listed else [], torch.get_rng_state()))
        self._bytes += buffer.tell()
        self._notebook.write(tape.name, buffer.getvalue())
        if self._bytes > _MOST_BYTES:
            self._notebook.remark("cut", "at most 1 GiB of each rank's batches is kept")


class Playing(_Loaders):
    def install(self) -> None:
        super().install()
        wrapping.wrap((DataLoader, "__iter__"), self._on_iter)
        wrapping.wrap((DataLoader, "__len__"), self._on_len)

    def _on_len(self, original: Callable[..., int], loader: Any) -> int:
        measure = self._notebook.measure
        length = next(measure.read(self._key(loader), role="ranks"), None)
        return original(loader) if length is None else length * (measure.ranks if measure.role == "in turn" else 1)

    def _on_iter(self, original: Callable[..., Any], loader: Any) -> Any:
        measure, name = self._notebook.measure, self._next_pass(loader) if torch.is_grad_enabled() else ""
        if name and all(measure.file(name, rank, "ranks").exists() for rank in range(measure.ranks)):
            return self._play(loader, name)
        with self._notebook.fetching():
            return original(loader)

    def _play(self, loader: Any, name: str) -> Iterator[object]:
        notebook, measure = self._notebook, self._notebook.measure
        for parts in zip(*(measure.read(name, rank, "ranks") for rank in range(measure.ranks)), strict=False):
            with notebook.fetching():
                batches = [part.batch for part in parts]
                if measure.role == "joined":
                    batches = [self._join(loader, parts)]
                torch.set_rng_state(parts[0].random_state)
            yield from batches

    def _join(self, loader: Any, parts: tuple[Kept, ...]) -> object:
        try:
            batch, is_anew = joining.join(loader, parts)
        except joining.Unjoinable as reason:
            self._notebook.remark("cut", str(reason))
            return parts[0].batch
        self._notebook.is_collated_anew |= is_anew
        return batch
