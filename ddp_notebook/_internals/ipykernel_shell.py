"""Hears a widget's messages while a cell is running, when the kernel itself would leave them waiting.

It listens in on the kernel's shell stream and hands every message on untouched, so queued cells keep their order.
A page that is reloaded asks for all widgets' states, and gets its answer from here.
"""

import base64
import collections
import contextlib
import hmac
import json
import threading
from collections.abc import Callable
from typing import Any

_DELIMITER = b"<IDS|MSG>"


class ShellListener:
    """Calls `heard` with the content of each custom message for one widget, possibly from another thread."""

    def __init__(self, kernel: Any, model_id: str, heard: Callable[[Any], None]) -> None:
        self._kernel, self._model_id, self._heard = kernel, model_id, heard
        self._stream: Any = getattr(kernel, "shell_stream", None)
        self._deliver: Any = getattr(self._stream, "_recv_callback", None)
        self._askers: collections.deque[tuple[str, dict[str, Any]]] = collections.deque()  # a comm, and its header
        self.works = self._deliver is not None
        if self._stream and self.works:
            self._stream._recv_callback = self._receive

    def poll(self) -> None:
        # ipykernel 7 reads the stream on a thread of its own. ipykernel 6 reads it on the thread that runs
        # cells, where a flush only moves what has arrived to the kernel's queue.
        own_thread = getattr(self._kernel, "shell_channel_thread", None) is not None
        if self.works and not own_thread and threading.current_thread() is threading.main_thread():
            self._stream.flush()
        while self._askers:
            self._send_states(*self._askers.popleft())

    def close(self) -> None:
        if self.works and self._stream._recv_callback == self._receive:
            self._stream._recv_callback = self._deliver
        self.works = False

    def _receive(self, frames: list[Any]) -> Any:
        with contextlib.suppress(ValueError, LookupError, TypeError):  # A malformed message is the kernel's to judge.
            self._overhear([bytes(frame) for frame in frames])
        return self._deliver(frames)

    def _overhear(self, frames: list[bytes]) -> None:
        signature, *signed = frames[frames.index(_DELIMITER) + 1 :][:5]
        is_wanted = self._model_id.encode() in signed[3] or b"request_states" in signed[3]
        if is_wanted and hmac.compare_digest(signature, self._kernel.session.sign(signed)):
            message = json.loads(signed[3])
            if message["data"]["method"] == "request_states":
                self._askers.append((message["comm_id"], json.loads(signed[0])))
            elif message["comm_id"] == self._model_id and message["data"]["method"] == "custom":
                self._heard(message["data"]["content"])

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
