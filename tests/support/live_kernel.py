"""A real Jupyter kernel on the running interpreter, driven as a front end drives one.

    with Kernel(tmp_path) as kernel:
        kernel.run("x = 1")
        assert kernel.value("x + 1") == 2

(A module named `kernels` would hide the package of that name, which transformers imports.)
"""

import ast
import contextlib
import os
import queue
import re
import signal
import sys
import time

from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager

WIDGET = "application/vnd.jupyter.widget-view+json"
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class _ThisInterpreter(KernelSpecManager):
    launcher = ""

    def get_kernel_spec(self, kernel_name):
        return KernelSpec(argv=[sys.executable, "-m", self.launcher, "-f", "{connection_file}"])


class Cell:
    """One execution. `outputs` is what a saved notebook would hold; `messages` is all that came over IOPub."""

    def __init__(self, client, code, answers, stop_on_error):
        self.outputs, self.messages, self.prompts = [], [], []
        self.done = False
        self._client, self._answers = client, iter(answers)
        self._id = client.execute(code, allow_stdin=True, stop_on_error=stop_on_error)

    @property
    def text(self):
        """Streams, errors and the plain text of every display, without colours."""
        parts = [
            output.get("text")
            or "\n".join(output.get("traceback", ()))
            or output.get("data", {}).get("text/plain", "") + "\n"
            for output in self.outputs
        ]
        return _COLOUR.sub("", "".join(parts))

    @property
    def html(self):
        return "\n".join(self.shown("text/html"))

    @property
    def error(self):
        """`Name: message` of the exception that ended the cell, or None."""
        return next((f"{out['ename']}: {out['evalue']}" for out in self.outputs if "ename" in out), None)

    @property
    def widgets(self):
        """The present state of each widget that the cell opened, by its model's id."""
        states = {}
        for message in self.messages:
            if message["msg_type"] in ("comm_open", "comm_msg"):
                content = message["content"]
                states.setdefault(content["comm_id"], {}).update(content["data"].get("state", {}))
        return states

    @property
    def widget(self):
        """The id and state of the first widget that the cell shows."""
        views = self.shown(WIDGET)
        return (views[0]["model_id"], self.widgets[views[0]["model_id"]]) if views else (None, {})

    def shown(self, mime_type):
        return [output["data"][mime_type] for output in self.outputs if mime_type in output.get("data", {})]

    def wait(self, until=None, timeout=120):
        """Take in messages until the cell ends, or until `until(self)` holds."""
        deadline = time.monotonic() + timeout
        while not (until(self) if until else self.done):
            assert not self.done, f"The cell ended before the awaited moment:\n{self.text}"
            assert time.monotonic() < deadline, f"Still waiting after {timeout} s:\n{self.text}"
            try:
                self._take(self._client.get_iopub_msg(timeout=0.05))
            except queue.Empty:
                self._answer()
        return self

    def catch_up(self):
        """Take in the messages that have arrived, without waiting for more."""
        with contextlib.suppress(queue.Empty):
            while True:
                self._take(self._client.get_iopub_msg(timeout=0))

    def _answer(self):
        with contextlib.suppress(queue.Empty):
            self.prompts.append(self._client.get_stdin_msg(timeout=0)["content"]["prompt"])
            answer = next(self._answers, None)
            assert answer is not None, f"No answer is left for {self.prompts[-1]!r}:\n{self.text}"
            if answer is not ...:
                self._client.input(answer)

    def _take(self, message):
        if message["parent_header"].get("msg_id") != self._id:
            return
        self.messages.append(message)
        kind, content = message["msg_type"], message["content"]
        if kind == "status":
            self.done = content["execution_state"] == "idle"
        elif kind in ("stream", "display_data", "execute_result", "error"):
            self.outputs.append({"output_type": kind, **content})
        elif kind == "update_display_data":
            for output in self.outputs:
                if output.get("transient") == content["transient"]:
                    output["data"] = content["data"]


class Kernel:
    def __init__(self, folder, env=None, launcher="ipykernel_launcher"):
        """Start a kernel in `folder`, with `env` added to this process's environment."""
        self._manager = KernelManager(kernel_spec_manager=_ThisInterpreter())
        self._manager.kernel_spec_manager.launcher = launcher
        private = {"IPYTHONDIR": os.path.join(folder, ".ipython")}
        self._manager.start_kernel(cwd=str(folder), env={**os.environ, **private, **(env or {})})
        self.pid = self._manager.provisioner.pid
        self._client = self._manager.client()
        self._client.start_channels()
        self._client.wait_for_ready(timeout=120)

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        self.close()

    def start(self, code, answers=(), stop_on_error=False):
        """Begin a cell and return at once. `answers` go to its `input()` prompts, in order; `...` leaves one open."""
        return Cell(self._client, code, answers, stop_on_error)

    def run(self, code, answers=(), timeout=120, may_raise=False):
        cell = self.start(code, answers).wait(timeout=timeout)
        assert may_raise or cell.error is None, cell.text
        return cell

    def value(self, expression):
        """The value of an expression whose `repr` is a literal."""
        return ast.literal_eval(self.run(f"print(repr(({expression})))").text)

    def send_to_widget(self, model_id, content):
        """Send what `model.send(content)` sends from a browser."""
        data = {"comm_id": model_id, "data": {"method": "custom", "content": content}}
        self._client.shell_channel.send(self._client.session.msg("comm_msg", data))

    def interrupt(self):
        self._manager.interrupt_kernel()

    def kill(self):
        """SIGKILL to the kernel alone, as the out-of-memory killer would send it."""
        os.kill(self.pid, signal.SIGKILL)

    def close(self):
        self._client.stop_channels()
        self._manager.shutdown_kernel(now=True)
