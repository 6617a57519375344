"""Hears widgets' messages while a cell is running, when the kernel itself would leave them waiting.

It listens in on the kernel's shell stream and hands every message on untouched, so queued cells keep their order.
A page that is reloaded asks for all widgets' states and waits only 4 s, so it gets its answer from here.
"""

import base64
import contextlib
import functools
import hmac
import itertools
import json
import threading
from collections.abc import Callable
from typing import Any

_DELIMITER = b"<IDS|MSG>"


class ShellListener:
    """Made while a cell runs. A message that it overhears is also delivered, later."""

    def __init__(self, kernel: Any) -> None:
        # By widget: each is called with the content of its custom messages, possibly from another thread.
        self.hearers: dict[str, Callable[[Any], None]] = {}
        self._kernel, self._is_busy = kernel, True
        self._stream: Any = getattr(kernel, "shell_stream", None)
        self._deliver: Any = getattr(self._stream, "_recv_callback", None)
        self.works = self._deliver is not None
        if self.works and self._stream is not None:
            self._stream._recv_callback = self._receive
            kernel.shell.events.register("pre_run_cell", functools.partial(self._note_busy, True))
            kernel.shell.events.register("post_run_cell", functools.partial(self._note_busy, False))

    def poll(self) -> None:
        # ipykernel 7 reads the stream on a thread of its own. ipykernel 6 reads it on the thread that runs
        # cells, where a flush only moves what has arrived to the kernel's queue.
        own_thread = getattr(self._kernel, "shell_channel_thread", None) is not None
        if self.works and not own_thread and threading.current_thread() is threading.main_thread():
            self._stream.flush()

    def _note_busy(self, is_busy: bool, *event: object) -> None:
        self._is_busy = is_busy

    def _receive(self, frames: list[Any]) -> Any:
        with contextlib.suppress(Exception):  # The kernel must get it, malformed or not, whatever others' widgets do.
            self._overhear(frames)
        return self._deliver(frames)

    def _overhear(self, frames: list[Any]) -> None:
        _, signature, *signed = itertools.islice(itertools.dropwhile(_DELIMITER.__ne__, map(bytes, frames)), 6)
        header = json.loads(signed[0])
        if header["msg_type"] != "comm_msg" or not hmac.compare_digest(signature, self._kernel.session.sign(signed)):
            return
        match json.loads(signed[3]):
            case {"comm_id": comm, "data": {"method": "request_states"}} if self._is_busy:
                self._send_states(comm, header)
            case {"comm_id": comm, "data": {"method": "custom", "content": content}} if comm in self.hearers:
                self.hearers[comm](content)

    def _send_states(self, comm: str, asking: dict[str, Any]) -> None:
        """As version 1 of the widgets' control protocol has it."""
        import ipywidgets

        states, paths, buffers = ipywidgets.Widget.get_manager_state()["state"], [], []
        for model, state in states.items():
            for buffer in state.pop("buffers", ()):
                paths.append([model, "state", *buffer["path"]])
                buffers.append(base64.b64decode(buffer["data"]))
        content = {"comm_id": comm, "data": {"method": "update_states", "states": states, "buffer_paths": paths}}
        self._kernel.session.send(self._kernel.iopub_socket, "comm_msg", content, parent=asking, buffers=buffers)


listener_of = functools.cache(ShellListener)
