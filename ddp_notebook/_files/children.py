"""Takes back what a forked child writes, such as one that runs the user's pickling hooks."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ddp_notebook._files import guard, store, stores
from ddp_notebook._files.listening import CallListener
from ddp_notebook._files.plan import GuardPlan
from ddp_notebook._internals import linux_calls


class ChildGuard(NamedTuple):
    listener: CallListener

    def enter(self) -> bool:
        """Call it in a child. Returns whether all of its system calls are heard."""
        if not (is_heard := self.listener.join()):
            guard.install()
        return is_heard


@contextlib.contextmanager
def undone(
    scratch: str = "", spares: Callable[[str], bool] = lambda path: False, **limits: Any
) -> Iterator[ChildGuard]:
    """The children must be gone at the end. Writes under `scratch` are not heard. `limits` are a `GuardPlan`'s."""
    folder = stores.named(stores.new_name())
    listener = CallListener(linux_calls.new_inotify(), spares)
    plan = GuardPlan(str(folder), "always", scratch or str(folder), **limits)
    with contextlib.closing(listener):
        listener.follow(plan, _undoing, is_lazy=True)
        listener.start()
        yield ChildGuard(listener)


@contextlib.contextmanager
def _undoing(folder: Path) -> Iterator[None]:
    with stores.outlived(folder):
        try:
            yield
        finally:
            if left := stores.close(folder, "always").files.left:
                message = f"A pickling hook has changed {left[0]}, which could not be put back. See {folder}/before."
                warnings.warn(message, stacklevel=1)
            else:
                store.remove(folder)
