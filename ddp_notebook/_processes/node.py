"""What the kernel starts on another machine. It runs torchrun, and relays between the kernel and torchrun's workers.

It speaks on stdin and stdout only, and ends everything below it when the kernel hangs up or goes silent.
"""

import contextlib
import importlib.metadata
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import NoReturn

from ddp_notebook._environment import machine
from ddp_notebook._files import stores
from ddp_notebook._internals import linux_calls
from ddp_notebook._processes import descendants, group_store
from ddp_notebook._protocol import wire
from ddp_notebook._protocol.cells import CellCommand
from ddp_notebook._protocol.wire import Command, Frame, Hello, Kind, Launch

_SECONDS_FOR_WORKERS = 0.6
_AGENT = "from ddp_notebook._processes import node; node.run_agent({})"
_WORKER = "import sys; from ddp_notebook._processes import node; node.work(sys.argv[1])"


def software() -> tuple[str, ...]:
    """The versions of Python, torch and this package, as far as pickles care; empty for what is missing."""
    versions = [f"{sys.version_info.major}.{sys.version_info.minor}"]
    for name in ("torch", "ddp-notebook"):
        try:
            versions.append(importlib.metadata.version(name).partition("+")[0])
        except importlib.metadata.PackageNotFoundError:
            versions.append("")
    return tuple(versions)


class _Relay:
    def __init__(self) -> None:
        self._out = os.dup(1)
        os.dup2(2, 1)  # whatever else prints must not get between our frames
        self._sending, self._ending = threading.Lock(), threading.Lock()
        self._folder = tempfile.mkdtemp(prefix="ddp-notebook-")
        self._workers: list[socket.socket] = []
        self._relays: list[threading.Thread] = []
        self._launch = Frame(Kind.LAUNCH, -1, b"")
        self._inotify, self._store = linux_calls.new_inotify(), ""

    def serve(self) -> NoReturn:
        descendants.adopt_orphans()
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: sys.exit())
        try:
            wire.write_all(self._out, wire.GREETING)
            self._beside(self._ping)
            decoder = wire.Decoder()
            while select.select([0], [], [], wire.SECONDS_OF_SILENCE)[0] and (data := os.read(0, wire.CHUNK)):
                for frame in decoder.feed(data):
                    self._obey(frame)
        finally:
            self._end()

    def _obey(self, frame: Frame) -> None:
        if frame.kind == Kind.HELLO:
            self._beside(lambda: self._introduce(frame.body.decode()))
        elif frame.kind == Kind.LAUNCH:
            self._launch = frame
            self._store = wire.loads(Launch, frame.body).store
        elif frame.kind == Kind.PAYLOAD:
            self._beside(lambda: self._run_torchrun(frame))
        elif frame.kind in (Kind.COMMAND, Kind.VARIABLES):
            if frame.kind == Kind.COMMAND and (command := wire.loads(Command, frame.body)).verb == "cell":
                self._store = wire.loads(CellCommand, command.text.encode()).store or self._store
            for worker in list(self._workers):
                with contextlib.suppress(OSError):
                    wire.write(worker.fileno(), frame)

    def _beside(self, job: Callable[[], None]) -> threading.Thread:
        """Runs `job` in a thread, so that the main one keeps listening. If it fails, the node ends."""

        def guard() -> None:
            try:
                job()
            except Exception as error:  # the kernel reports what is printed here
                print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
                self._end()

        thread = threading.Thread(target=guard, daemon=True)
        thread.start()
        return thread

    def _send(self, frame: Frame) -> None:
        with self._sending:
            wire.write(self._out, frame)

    def _ping(self) -> None:
        while True:
            time.sleep(1)
            self._send(Frame(Kind.PING, -1, b""))

    def _introduce(self, master_addr: str) -> None:
        gpus, nccl = 0, False
        if software()[1]:
            import torch

            gpus, nccl = torch.cuda.device_count(), torch.distributed.is_nccl_available()
        address = machine.address_towards(master := machine.resolve(master_addr))
        with socket.socket() as probe:
            probe.bind(("", 0))  # it never listens
            port = probe.getsockname()[1]
        hello = Hello(software(), gpus, nccl, machine.available_memory(), master, address, port, sys.executable)
        self._send(Frame(Kind.HELLO, -1, wire.dumps(hello)))

    def _run_torchrun(self, payload: Frame) -> None:
        launch, path = wire.loads(Launch, self._launch.body), os.path.join(self._folder, "workers")
        master, store = launch.store_address, []
        if launch.peer_address:
            listening = group_store.listen(master, launch.port, launch.peer_address)
            master, store = listening.getsockname()[0], [listening.detach()]
        else:
            group_store.reach(master, launch.port)
        # Left to itself, gloo offers its peers the address of this machine's name, which is often loopback.
        towards_peers = machine.address_towards(launch.peer_address or master)
        interface = machine.interface_variables(master) or machine.interface_variables(towards_peers)
        command = [sys.executable, "-c", _AGENT.format(store), *launch.torchrun, f"--log-dir={self._folder}"]
        command += [f"--master-addr={master}", f"--master-port={launch.port}"]
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            listener.listen(launch.nprocs)
            listener.settimeout(0.2)
            torchrun = subprocess.Popen(
                [*command, "--no-python", sys.executable, "-u", "-c", _WORKER, path],
                stdin=subprocess.DEVNULL,
                env={
                    **interface,
                    "OMP_NUM_THREADS": str(max(machine.cores() // launch.nprocs, 1)),
                    **os.environ,
                },
                preexec_fn=descendants.die_with_parent,
                pass_fds=store,
            )
            for descriptor in store:
                os.close(descriptor)
            while len(self._workers) < launch.nprocs and torchrun.poll() is None:
                with contextlib.suppress(TimeoutError):
                    self._welcome(listener.accept()[0], payload)
        if torchrun.wait():
            raise RuntimeError(f"torchrun ended with code {torchrun.returncode}")

    def _welcome(self, worker: socket.socket, payload: Frame) -> None:
        worker.setblocking(True)
        socket.send_fds(worker, [b"."], [self._inotify])
        for frame in (self._launch, payload):
            wire.write(worker.fileno(), frame)
        self._workers.append(worker)
        self._relays.append(self._beside(lambda: self._relay(worker)))

    def _relay(self, worker: socket.socket) -> None:
        with contextlib.suppress(EOFError, ConnectionError):
            while True:
                self._send(wire.read(worker.fileno()))

    def _end(self) -> NoReturn:
        with self._ending:
            for worker in self._workers:
                with contextlib.suppress(OSError):
                    worker.shutdown(socket.SHUT_WR)
            deadline = time.monotonic() + _SECONDS_FOR_WORKERS
            for relay in self._relays:
                if relay is not threading.current_thread():
                    relay.join(max(deadline - time.monotonic(), 0))
            descendants.end_all()
            shutil.rmtree(self._folder, ignore_errors=True)
            try:
                if self._store:  # the kernel will ask for the same, if it is alive
                    stores.finish(str(stores.named(self._store)), waits=False)
            finally:
                os._exit(0)


def run_agent(listening: list[int]) -> None:
    """torchrun, with the flags in `sys.argv`. The first node has a socket for its store."""
    from torch.distributed import run

    servers = [group_store.serve(socket.socket(fileno=descriptor), is_shared=True) for descriptor in listening]
    run.main()
    del servers


def work(path: str) -> NoReturn:
    """torchrun's worker: a supervisor of one rank. It always exits with 0, or torchrun would kill the other ranks."""
    from ddp_notebook._processes.supervisor import Supervisor

    link = socket.socket(socket.AF_UNIX)
    link.connect(path)
    (inotify,) = socket.recv_fds(link, 1, 1)[1]
    Supervisor(link.detach(), inotify).run({int(os.environ["RANK"]): {}})


if __name__ == "__main__":
    _Relay().serve()
