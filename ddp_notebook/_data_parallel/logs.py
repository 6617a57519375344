"""Sends what a replica prints or logs to that replica's own log."""

import contextlib
import logging
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

running = threading.local()  # `replica`: the `WatchedReplica` that this thread is running


class _ReplicaStream:
    def __init__(self, stream: TextIO, write: Callable[[int, str], None]) -> None:
        self._stream, self._write = stream, write

    def write(self, text: str) -> int:
        replica = getattr(running, "replica", None)
        if replica is None:
            return self._stream.write(text)
        self._write(replica.index, text)
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextlib.contextmanager
def by_replica(write: Callable[[int, str], None]) -> Iterator[None]:
    routed: dict[int, Any] = {id(stream): _ReplicaStream(stream, write) for stream in (sys.stdout, sys.stderr)}
    with contextlib.ExitStack() as stack:
        for handler in logging.getLogger().handlers:
            if isinstance(handler, logging.StreamHandler) and id(handler.stream) in routed:
                stack.callback(handler.setStream, handler.setStream(routed[id(handler.stream)]))
        stack.enter_context(contextlib.redirect_stdout(routed[id(sys.stdout)]))
        stack.enter_context(contextlib.redirect_stderr(routed[id(sys.stderr)]))
        yield
