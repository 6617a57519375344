"""The files that a rank's own process opens and locks."""

import os
from collections.abc import Callable

from ddp_notebook._files import audit, guard
from ddp_notebook._internals import torch_compiler
from ddp_notebook._taps.listeners import Signal, Tap


class FileTap(Tap):
    name = "file"

    def __init__(self) -> None:
        self.opening: Signal[[object, str | None, int]] = Signal(self)  # the path, the mode and the flags
        self.locking: Signal[...] = Signal(self)  # the descriptor comes first
        self.rewriting: Signal[[str]] = Signal(self)  # by native code, such as torch.save's
        self.claiming: Signal[...] = Signal(self)  # a folder, by making it; its path comes first, as in the next two
        self.removing: Signal[...] = Signal(self)
        self.listing: Signal[...] = Signal(self)
        self.saving: Signal[[]] = Signal(self)  # the main thread replaces a file that is no cache

    def install(self) -> None:
        hearers: dict[str, Callable[..., object]]
        hearers = {"open": self.opening.send, "fcntl.flock": self.locking.send, "fcntl.lockf": self.locking.send}
        hearers |= {"os.mkdir": self.claiming.send, "os.remove": self.removing.send, "os.rmdir": self.removing.send}
        hearers |= {"os.listdir": self.listing.send, "os.scandir": self.listing.send}
        audit.listen(hearers, torch_compiler.skip_with_callees)
        guard.before_native_writes(self._on_native_write)

    def _on_native_write(self, operations: guard.Operations) -> None:
        for operation in operations:
            if operation.flags & os.O_TRUNC:
                self.rewriting.send(operation.path)


files = FileTap()
