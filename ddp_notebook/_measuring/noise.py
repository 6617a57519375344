"""A draw with a row for each sample is data. The ranks' draws are kept, and one process is given them joined."""

import pickle
import threading
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ddp_notebook._code import frames
from ddp_notebook._internals import patching, torch_distributed, torch_modules
from ddp_notebook._internals.torch_tensors import is_plain
from ddp_notebook._measuring import joining
from ddp_notebook._measuring.log import Measurer, StepLog
from ddp_notebook._taps import calls
from ddp_notebook._taps.batches import Iteration, batches
from ddp_notebook._taps.draws import draws

_MOST_BYTES = 1 << 30  # for each rank


class NoiseTape(Measurer):
    """Draws are paired by the user's lines that make them. Those before the training are the model's, and left out."""

    sees_pretend_gpus = False

    def __init__(self, log: StepLog) -> None:
        super().__init__(log)
        self._has_begun, self._rows, self._bytes = False, 0, 0
        self._played: dict[str, Iterator[Any]] = {}

    def install(self) -> None:
        patching.when_imported("numpy.random", self._hear_numpy)

    def _hear_numpy(self, module: Any) -> None:
        """Its functions are the methods of one generator."""
        for name, function in list(vars(module).items()):
            if isinstance(getattr(function, "__self__", None), module.RandomState) and "state" not in name:
                patching.wrap((module, name), self._on_numpy)

    def _on_numpy(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.guarded(self._before_draw)()
        drawn = original(*args, **kwargs)
        if getattr(drawn, "ndim", 0) and drawn.dtype.kind in "fi":
            self.guarded(lambda: self._on_draw(torch.from_numpy(drawn), "numpy", True))()
        return drawn

    @calls.optimizer_built.hear
    def _on_optimizer(self, *_: object) -> None:
        self._has_begun = True

    @batches.fetched.hear
    def _on_batch(self, iteration: Iteration, batch: object) -> None:
        self._has_begun, self._rows = True, joining.rows_of(batch)

    @draws.drawing.hear
    def _before_draw(self) -> None:
        if self._is_the_trainings():
            self._log.before_fetching()

    @draws.drawn.hear
    def _on_draw(self, drawn: torch.Tensor, distribution: str, is_default: bool) -> None:
        if not self._is_the_trainings() or isinstance(drawn, nn.Parameter) or not is_plain(drawn):
            return
        name = f"noise-{zlib.crc32(ascii((frames.current_places(), distribution)).encode())}"
        if self._keep(name, drawn) if self._measure.role == "ranks" else self._play(name, drawn):
            self._log.after_fetching()

    def _is_the_trainings(self) -> bool:
        if not self._has_begun or batches.current or threading.current_thread() is not threading.main_thread():
            return False
        return not torch_distributed.in_backward() and not torch_modules.is_transformed()

    def _keep(self, name: str, drawn: torch.Tensor) -> bool:
        self._bytes += drawn.nbytes
        if self._bytes <= _MOST_BYTES:
            self._log.write(name, pickle.dumps((drawn.detach().to("cpu", copy=True), self._rows)))
        return self._bytes <= _MOST_BYTES

    def _play(self, name: str, drawn: torch.Tensor) -> bool:
        if name not in self._played:
            tapes = (self._measure.read(name, rank, "ranks") for rank in range(self._measure.ranks))
            self._played[name] = zip(*tapes, strict=False)
        whole = _joined(next(self._played[name], ()), drawn.shape)
        if whole is not None:
            drawn.detach().copy_(whole)
        return whole is not None


def _joined(kept: tuple[tuple[torch.Tensor, int], ...], shape: torch.Size) -> torch.Tensor | None:
    parts = [part for part, _ in kept]
    if not parts or any(part.dim() != len(shape) for part in parts):
        return None
    if all(part.shape == shape and torch.equal(part, parts[0]) for part in parts):
        return parts[0]
    across = [at for at, size in enumerate(shape) if any(part.shape[at] != size for part in parts)]
    if len(across) != 1 or sum(part.shape[across[0]] for part in parts) != shape[across[0]]:
        return None
    # A draw for a batch that the code has doubled, or flattened, has its rows in an order that we cannot know.
    return torch.cat(parts, across[0]) if all(rows in (0, part.shape[across[0]]) for part, rows in kept) else None
