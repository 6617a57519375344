"""The kernel's end of the stream to one machine's ranks."""

import contextlib
import queue
import socket
import threading
import time
from collections.abc import Callable, Sequence

from ddp_notebook._protocol import wire
from ddp_notebook._protocol.wire import Frame, Kind

_PING_INTERVAL = 1.0
_MOST_READ_AHEAD = 4096


class Link:
    """Sending never blocks the kernel: a thread does it, however large the payload or slow the network."""

    def __init__(self, stream: socket.socket, last_words: Callable[[], str], node: str = "") -> None:
        self.stream, self.node = stream, node
        self.last_words = last_words  # the end of what the other side wrote to stderr
        self.ranks: Sequence[int] = ()
        self.last_heard = time.monotonic()
        self.is_open = True
        self.reading = threading.Lock()  # live ranks hold it during a cell
        self.read_ahead: list[Frame] | None = None  # a list for live ranks
        self._decoder = wire.Decoder()
        self._queue: queue.SimpleQueue[Frame | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, name="ddp_notebook link", daemon=True)
        self._writer.start()

    def send(self, frame: Frame) -> None:
        self._queue.put(frame)

    def receive(self) -> list[Frame]:
        """Call it when the stream is readable."""
        try:
            data = self.stream.recv(wire.CHUNK)
        except OSError:
            data = b""
        self.is_open, self.last_heard = bool(data), time.monotonic()
        return list(self._decoder.feed(data))

    def hang_up(self) -> None:
        """Tells the other side to end everything. It closes the stream when it has."""
        self._queue.put(None)
        with contextlib.suppress(OSError):
            self.stream.shutdown(socket.SHUT_WR)

    def wait_for_the_end(self, seconds: float) -> None:
        """What the other side still says is dropped."""
        self.stream.settimeout(seconds)
        with self.reading:
            while self.is_open:
                self.receive()

    def close(self) -> None:
        self.hang_up()
        self._writer.join()
        self.stream.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                try:
                    frame = self._queue.get(timeout=_PING_INTERVAL if self.node else None)
                except queue.Empty:
                    frame = Frame(Kind.PING, -1, b"")
                    self._read_pings()
                if frame is None:
                    return
                for piece in wire.pieces(frame):
                    self.stream.sendall(piece)

    def _read_pings(self) -> None:
        """Between live ranks' cells, they would fill the stream."""
        if self.read_ahead is None or len(self.read_ahead) > _MOST_READ_AHEAD or not self.reading.acquire(False):
            return
        try:
            with contextlib.suppress(BlockingIOError):
                frames = self._decoder.feed(self.stream.recv(wire.CHUNK, socket.MSG_DONTWAIT))
                self.read_ahead += [frame for frame in frames if frame.kind != Kind.PING]
        finally:
            self.reading.release()
