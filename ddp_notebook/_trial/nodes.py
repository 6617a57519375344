"""Reaches other machines through the user's own commands, and names the one that is not fit for a trial."""

import contextlib
import dataclasses
import os
import select
import shlex
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence

from ddp_notebook._environment import machine
from ddp_notebook._findings import Finding
from ddp_notebook._processes import node
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.wire import Frame, Hello, Kind, Launch
from ddp_notebook._trial.link import Link
from ddp_notebook._trial.stderr import Stderr

_SECONDS_TO_ANSWER = 120.0
_SECONDS_TO_END = 1.0
_NO_PACKAGE = "no Python here can import ddp_notebook"
_HAS_PACKAGE = "import importlib.util, sys; sys.exit(not importlib.util.find_spec('ddp_notebook'))"


class RemoteNode:
    def __init__(self, index: int, prefix: str, python: str | None) -> None:
        self.name = f"node {index} ({prefix})"
        self.link: Link | None = None
        self.hello: Hello | None = None
        self.problem: Finding | None = None
        self._stderr, self._banner = Stderr(), b""
        self._process: subprocess.Popen[bytes] | None = None
        self.stream, theirs = socket.socketpair()
        # ssh hands its arguments to a shell and env does not, so no quoting suits both. A script on stdin needs none.
        pythons = shlex.join([python] if python else [sys.executable, "python3", "python"])
        script = (
            f'for p in {pythons}; do "$p" -c {shlex.quote(_HAS_PACKAGE)} </dev/null 2>/dev/null && '
            f"exec \"$p\" -m {node.__name__}; done; echo '{_NO_PACKAGE}' >&2; exit 1\n"
        )
        with theirs:
            try:
                command = [*shlex.split(prefix), "sh"]
                self._process = subprocess.Popen(
                    command,
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=self._stderr.descriptor,
                    start_new_session=True,
                )
                self.stream.sendall(script.encode())
            except OSError as error:
                self._unreachable(str(error))

    def hear(self, master_addr: str) -> None:
        """Call it when the stream is readable."""
        if self.link is not None:
            for frame in self.link.receive():
                if frame.kind == Kind.HELLO:
                    self.hello = wire.loads(Hello, frame.body)
            if not self.link.is_open:
                self._unreachable(self._stderr.tail())
            return
        byte = b""
        with contextlib.suppress(OSError):
            byte = self.stream.recv(1)
        self._banner = self._banner[-len(wire.GREETING) :] + byte
        if self._banner.endswith(wire.GREETING):
            self.link = Link(self.stream, self._stderr.tail, self.name)
            self.link.send(Frame(Kind.HELLO, -1, master_addr.encode()))
        elif not byte:
            self._unreachable(self._stderr.tail())

    def give_up(self) -> None:
        self._unreachable(self._stderr.tail() or f"It gave no answer in {_SECONDS_TO_ANSWER:.0f} s.")

    def close(self) -> None:
        (self.link or self.stream).close()
        if self._process is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(0 if self.link is None else _SECONDS_TO_END)
            if self._process.poll() is None:
                os.killpg(self._process.pid, signal.SIGKILL)
                self._process.wait()
        self._stderr.close()

    def _unreachable(self, said: str) -> None:
        if _NO_PACKAGE in said:
            fix = "Install ddp_notebook and torch there, and name that interpreter with python=... (--python)."
            self.problem = _finding(f"{self.name} lacks the package: {_NO_PACKAGE}.".replace(" here ", " there "), fix)
        else:
            fix = "The prefix must run a command there without asking anything, and pass stdin on. Try it with `sh`."
            self.problem = _finding(f"{self.name} cannot be reached.{_quoted(said)}", fix)


def greet(nodes: Sequence[RemoteNode], master_addr: str, goes_on: Callable[[], bool]) -> list[Finding]:
    """Waits for every node to say what it has, for as long as `goes_on`. Returns what stands in the way."""
    deadline = time.monotonic() + _SECONDS_TO_ANSWER
    while (awaited := [each for each in nodes if not each.hello and not each.problem]) and goes_on():
        if any(each.problem for each in nodes):
            deadline = min(deadline, time.monotonic() + 1)
        if time.monotonic() > deadline:
            for each in awaited if not any(each.problem for each in nodes) else ():
                each.give_up()
            break
        poller = select.poll()
        for each in awaited:
            poller.register(each.stream, select.POLLIN)
        readable = {descriptor for descriptor, _ in poller.poll(100)}
        for each in awaited:
            if each.stream.fileno() in readable:
                each.hear(master_addr)
    problems = (
        each.problem or (each.hello and _unfit(each.name, each.hello, master_addr, is_first=each is nodes[0]))
        for each in nodes
    )
    return [problem for problem in problems if problem]


def launches(shared: Launch, hellos: Sequence[Hello], master_port: int | None) -> list[Launch]:
    """The others say where the first node is, since it may know its own name only as loopback."""
    peers = sorted(hellos[1:], key=lambda hello: machine.is_loopback(hello.master))
    store, peer = (peers[0].master, peers[0].address) if peers else ("127.0.0.1", "127.0.0.1")
    return [
        dataclasses.replace(
            shared,
            torchrun=(f"--nnodes={len(hellos)}", f"--node-rank={index}", f"--nproc-per-node={shared.nprocs}"),
            port=master_port or hellos[0].free_port,
            store_address=store,
            peer_address="" if index else peer,
        )
        for index in range(len(hellos))
    ]


def lost(link: Link, *, had_started: bool) -> Finding:
    said = _quoted(link.last_words())
    if not link.node:
        message = f"The process that starts the ranks ended before they did.{said}"
        return _finding(message, "Run the trial again. If memory ran out, use fewer ranks.", link.ranks)
    if had_started:
        fix = "Check that the machine is up and can be reached. Its ranks end by themselves once it hears no more."
        return _finding(f"{link.node} vanished mid-run: it closed the link or went silent.{said}", fix, link.ranks)
    fix = "Check that every node can connect to master_addr, on master_port if a firewall calls for a fixed one."
    return _finding(f"{link.node} answered, but torchrun did not start its ranks.{said}", fix, link.ranks)


def _unfit(name: str, hello: Hello, master_addr: str, *, is_first: bool) -> Finding | None:
    ours = node.software()
    for what, here, there in zip(("Python", "torch", "ddp_notebook"), ours, hello.software, strict=False):
        if here != there:
            return _finding(
                f"{name} has {f'{what} {there}' if there else f'no {what}'}, and the notebook has {here}.\n"
                "Code and tensors are sent as pickles, which need the same versions at both ends.",
                f"Install {what} {here} there, or name an interpreter that has it with python=... (--python).",
            )
    if not hello.address and not is_first:
        fix = "Give as master_addr a name or address of the first node that every node can reach."
        return _finding(f"{name} has no route to master_addr {master_addr!r}.", fix)
    return None


def _quoted(text: str) -> str:
    return "".join(f"\n    {line}" for line in text.splitlines()[-6:])


def _finding(message: str, fix: str, ranks: Sequence[int] = ()) -> Finding:
    return Finding("node", "error", message[0].upper() + message[1:], fix, ranks=tuple(ranks))
