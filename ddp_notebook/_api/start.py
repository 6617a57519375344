"""`start`."""

import numbers
import os
import sys
import threading
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ddp_notebook import _display
from ddp_notebook._api.trial import warm_up
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import a, count
from ddp_notebook._results.trial import Trial
from ddp_notebook._trial import Options

if TYPE_CHECKING:
    from ddp_notebook._trial.live.session import Session

_started: "list[weakref.ref[LiveRanks]]" = []


def start(
    nprocs: int | None = None,
    device: str = "auto",
    *,
    nnodes: int = 1,
    timeout: float | None = None,
    watch: bool = True,
    pdb: bool = False,
    nodes: Sequence[str] | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    python: str | None = None,
    seed: int | str | None = None,
    files: str = "auto",
    ignore: Sequence[str] = (),
) -> "LiveRanks":
    """Start ranks that stay alive, and keep their variables from one `.run(source)` to the next.

    The result is a context manager. Its ranks end with `.close()`, or with this process. The arguments are those of
    `trial`; `timeout` and `files` hold for each cell.
    """
    options = Options(
        nprocs=nprocs,
        nnodes=nnodes,
        device=device,
        timeout=timeout,
        watch=watch,
        pdb=pdb,
        nodes=nodes,
        master_addr=master_addr,
        master_port=master_port,
        python=python,
        seed=seed,
        files=files,
        ignore=ignore,
        is_live=True,
    )
    if not options.nodes:
        warm_up()
    from ddp_notebook._trial.live.session import Session

    ranks = LiveRanks(Session(options))
    _started[:] = [*(each for each in _started if each()), weakref.ref(ranks)]
    return ranks


class LiveRanks:
    """What `start` returns."""

    def __init__(self, session: "Session") -> None:
        self._session, self._running = session, threading.Lock()
        owner = os.getpid()
        self._close = weakref.finalize(self, lambda: session.close() if os.getpid() == owner else None)

    def run(self, source: str, rank: int | Sequence[int] | None = None, *, timeout: float | None = None) -> Trial:
        """Run `source` as a cell on every rank, or only on `rank`. It takes what it needs from the caller's globals."""
        return run_cell(self, source, sys._getframe(1).f_globals, "", rank=rank, timeout=timeout)

    def close(self) -> None:
        """End the ranks."""
        self._close()

    def __enter__(self) -> "LiveRanks":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        if not self._close.alive:
            return f"{count(self._session.size, 'rank')}, ended"
        placement = self._session.launched.placement
        return "\n".join([f"Live: {placement.reason}", *placement.caveats])


def living() -> list[LiveRanks]:
    """The oldest first."""
    return [ranks for each in _started if (ranks := each()) and ranks._close.alive]


def run_cell(
    ranks: LiveRanks,
    source: str,
    notebook: dict[str, Any],
    magic: str,
    *,
    rank: Any = None,
    timeout: float | None = None,
) -> Trial:
    """`magic` is the line that stood above `source`, if any."""
    session = ranks._session
    if not ranks._close.alive:
        raise WrongCall("These ranks have ended. Start new ones, with %ddp_start or ddp_notebook.start().")
    if not isinstance(source, str):
        raise WrongCall(f'Live ranks run source text, not {a(type(source).__name__)}. Try ranks.run("train()").')
    if timeout is not None:
        Options(timeout=timeout)
    chosen = _chosen(rank, session.size)
    if not ranks._running.acquire(blocking=False):
        raise WrongCall("These ranks are running another thread's cell. Wait for that, or start ranks of your own.")
    view, result = _display.cell_view(), None
    try:
        result = session.run(source, magic, chosen, notebook, timeout, view)
        return result
    finally:
        ranks._running.release()
        view.close(result)


def _chosen(rank: Any, size: int) -> tuple[int, ...]:
    given = range(size) if rank is None else rank if isinstance(rank, (list, tuple, range)) else [rank]
    if not given or not all(isinstance(each, numbers.Integral) and 0 <= int(each) < size for each in given):
        raise WrongCall(f"rank is a number from 0 to {size - 1}, or a list of those, not {rank!r}.")
    return tuple(sorted(set(map(int, given))))
