"""Assertions against faults in what the ranks train on."""

import contextlib
import hashlib
import pickle
import random
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from ddp_notebook._reproduce.assertions.common import Check, is_same_on_ranks, on_ranks, tensors_in


def digest(value: Any) -> str:
    return hashlib.sha256(pickle.dumps(value)).hexdigest()


def rows_of(batch: Any) -> list[str]:
    columns = [tensor.tolist() for tensor in tensors_in(batch) if tensor.dim()]
    return [digest(row) for row in zip(*columns, strict=False)] if columns else [repr(row) for row in batch]


def note_passes() -> list[tuple[Any, list[list[str]]]]:
    """Fills with each pass over a loader: the loader, and the rows of its batches."""
    passes: list[tuple[Any, list[list[str]]]] = []
    iterate = torch.utils.data.DataLoader.__iter__

    def noting(loader: Any) -> Iterator[Any]:
        batches: list[list[str]] = []
        passes.append((loader, batches))
        for batch in iterate(loader):
            batches.append(rows_of(batch))
            yield batch

    torch.utils.data.DataLoader.__iter__ = noting  # type: ignore[assignment]
    return passes


def duplicate_data() -> Check:
    passes = note_passes()
    fed: list[list[str]] = []

    def note(module: Any, args: Any) -> None:
        if isinstance(module, torch.nn.parallel.DistributedDataParallel) or hasattr(module, "unshard"):
            fed.append(rows_of(args) if tensors_in(args) else [])

    def check() -> None:
        longest = max((batches for _, batches in passes), key=len, default=[])
        rows = [row for batch in longest or fed for row in batch]
        seen = on_ranks(set(rows))
        shared = sum(map(len, seen)) - len(set().union(*seen))
        assert shared < len(seen), f"duplicate-data: {shared} samples were seen by several ranks"
        assert not longest or 2 * len(set(rows)) > len(rows), "duplicate-data: one pass gave its samples twice"

    register_module_forward_pre_hook(note)
    return check


def stale_shuffle() -> Check:
    passes = note_passes()

    def check() -> None:
        first = max((batches for _, batches in passes), key=len)
        later = [batches for _, batches in passes if batches and batches is not first]
        assert all(batches != first[: len(batches)] for batches in later), "stale-shuffle: two epochs had one order"

    return check


def uneven_data() -> Check:
    passes = note_passes()

    def check() -> None:
        lengths = on_ranks(len(max(passes, key=lambda each: len(each[1]))[0]))
        assert len(set(lengths)) == 1, f"uneven-data: the ranks' loaders have {lengths} batches"

    return check


def dropped_data() -> Check:
    passes = note_passes()

    def check() -> None:
        loader, batches = max(passes, key=lambda each: len(each[1]))
        data = loader.dataset
        cut = (
            getattr(data, "__dict__", {}).get("indices"),
            [each.storage_offset() for each in tensors_in(getattr(data, "tensors", data))],
        )
        size = len(data) if is_same_on_ranks(digest(cut)) else sum(on_ranks(len(data)))
        used = sum(on_ranks(len(loader) * len(batches[0])))
        assert used > 0.75 * size, f"dropped-data: an epoch covers {used} of {size} samples"

    return check


def random_states(dataset: Any) -> dict[str, str]:
    states = {"torch": torch.get_rng_state().tolist(), "random": random.getstate()}
    if "numpy" in sys.modules:
        states["numpy"] = sys.modules["numpy"].random.get_state()
    for name, held in getattr(dataset, "__dict__", {}).items():
        if type(held).__name__ in ("Generator", "RandomState", "Random"):
            states[name] = held.get_state().tolist() if isinstance(held, torch.Generator) else held
    inner = random_states(dataset.dataset) if hasattr(dataset, "dataset") else {}
    return inner | {name: digest(state) for name, state in states.items()}


def same_randomness() -> Check:
    """Notes the noise that is drawn once training has begun, and the state from which a data set draws."""
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils.data._utils.fetch import _MapDatasetFetcher

    draws = tempfile.TemporaryFile("a+", buffering=1)  # noqa: SIM115 (the loaders' workers write here too)
    fetch: Any = _MapDatasetFetcher.fetch
    rows: set[int] = set()

    def noting(fetcher: Any, indices: Any) -> Any:
        states, batch = random_states(fetcher.dataset), fetch(fetcher, indices)
        after = random_states(fetcher.dataset)
        draws.writelines(f"{state}\n" for name, state in states.items() if after[name] != state)
        return batch

    class Noise(TorchDispatchMode):
        def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            drawn = function(*args, **(kwargs or {}))
            is_noise = function.__name__.startswith(("rand.", "randn", "rand_like", "normal", "uniform", "bernoulli."))
            if is_noise and drawn.dim() and len(drawn) in rows:
                draws.write(digest(drawn.tolist()) + "\n")
            return drawn

    def check() -> None:
        watching.close()
        draws.seek(0)
        drawn = [each for lines in on_ranks(draws.readlines()) for each in lines]
        assert len(set(drawn)) == len(drawn), "same-randomness: two processes drew the same random numbers"

    _MapDatasetFetcher.fetch = noting  # type: ignore[method-assign]
    register_module_forward_pre_hook(lambda _, args: rows.update(len(t) for t in tensors_in(args) if t.dim()))
    (watching := contextlib.ExitStack()).enter_context(Noise())  # type: ignore[no-untyped-call]
    return check
