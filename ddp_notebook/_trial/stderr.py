"""A nameless file for a helper process's stderr, read only to explain its failure."""

import os
import tempfile
import weakref

_TAIL_BYTES = 1500


class Stderr:
    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp()
        os.unlink(path)
        self.close = weakref.finalize(self, os.close, self.descriptor)

    def tail(self) -> str:
        start = max(os.fstat(self.descriptor).st_size - _TAIL_BYTES, 0)
        return os.pread(self.descriptor, _TAIL_BYTES, start).decode(errors="replace").strip()
