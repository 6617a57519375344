"""A process that has imported torch and nothing of the user's, from which each trial is forked.

It never computes and never touches CUDA: either would make a fork of it unusable.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import socket
import sys
import time
import warnings
from typing import NoReturn

from ddp_notebook._environment import machine
from ddp_notebook._internals import interpreter, seccomp
from ddp_notebook._processes import descendants, group_store
from ddp_notebook._processes.supervisor import Supervisor
from ddp_notebook._protocol.wire import Launch

# DDP's constructor and every optimizer import torch._dynamo, which takes as long as torch itself.
_ALWAYS = ("torch", "torch._dynamo", "ddp_notebook._rank.live", "numpy.random")
_unimportable: set[str] = set()


def main(control: socket.socket, kernel: int) -> NoReturn:
    """Each request is a line that lists modules to import.

    Descriptors sent with it start a trial: its link, its payload, its inotify, and in its first template the socket
    of its store.
    """
    descendants.adopt_orphans()
    seccomp.prepare()
    _preload(list(_ALWAYS))
    if entry := sys.modules.get("ddp_notebook._rank.entry"):
        entry.warm_up()
    poller = select.poll()
    poller.register(control, select.POLLIN)
    supervisors: set[int] = set()
    while os.getppid() == kernel:
        _collect(supervisors)
        if not poller.poll(100 if supervisors else 250):
            continue
        mark, descriptors, _, _ = socket.recv_fds(control, 1, 4)
        if not mark:
            break
        _preload(json.loads(_read_line(control)))
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if descriptors:
            if (pid := os.fork()) == 0:
                control.close()
                _supervise(*descriptors)
            supervisors.add(pid)
        for descriptor in descriptors:
            os.close(descriptor)
    while supervisors and os.getppid() == kernel:  # we were replaced while another thread's trial still runs
        _collect(supervisors)
        time.sleep(0.1)
    os._exit(0)


def _collect(supervisors: set[int]) -> None:
    """A supervisor that was killed could not end what its ranks started."""
    for pid in list(supervisors):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            supervisors.remove(pid)
            if status:
                descendants.end_orphans(supervisors)


def _read_line(control: socket.socket) -> bytes:
    line = b""
    while not line.endswith(b"\n"):
        waiting = control.recv(65_536, socket.MSG_PEEK)
        if not waiting:
            os._exit(0)
        line += control.recv(waiting.find(b"\n") + 1 or len(waiting))
    return line


def _preload(names: list[str]) -> None:
    missing = [name for name in names if name not in sys.modules and name not in _unimportable]
    if not missing:
        return
    gc.disable()
    while name := _first_to_start_cuda(missing):
        print(f"{name} was not preloaded, since importing it starts CUDA.", file=sys.stderr)
        _unimportable.add(name)
        missing.remove(name)
    for name in missing:
        try:
            importlib.import_module(name)
        except Exception as error:  # a rank that needs it meets the same error, and reports it
            print(f"{name} was not preloaded: {error!r}", file=sys.stderr)
            _unimportable.add(name)
    interpreter.disown_finalizers()
    importlib.invalidate_caches()  # so that ranks find modules that are written later
    gc.freeze()  # so that a rank's collector does not copy the pages that it shares with us
    gc.enable()


def _first_to_start_cuda(names: list[str]) -> str:
    """Found in a fork, since it cannot be taken back. bitsandbytes does so, and peft imports it."""
    if not names or "torch" not in sys.modules:
        return ""
    from ddp_notebook._internals import torch_cuda  # it imports torch

    if (pid := os.fork()) == 0:
        if (child := os.fork()) == 0:  # where NVML fails, as under MIG, even the count starts CUDA
            os._exit(sys.modules["torch"].cuda.device_count() > 0)
        for position, name in enumerate(names if os.waitpid(child, 0)[1] else ()):
            with contextlib.suppress(BaseException):
                importlib.import_module(name)
            if (child := os.fork()) == 0:
                os._exit(torch_cuda.is_spoiled_by_fork())
            if os.waitpid(child, 0)[1]:
                os._exit(min(position + 1, 255))
        os._exit(0)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    return names[code - 1] if code > 0 else ""


def _supervise(link: int, payload: int, inotify: int, listening: int | None = None) -> NoReturn:
    try:
        supervisor = Supervisor(link, inotify, payload)
    except EOFError:  # the trial was stopped before it began
        os._exit(0)
    interfaces = machine.interface_variables("127.0.0.1")
    ranks = {rank: interfaces | _torchrun_variables(supervisor.launch, rank) for rank in supervisor.launch.ranks}
    if listening is None:
        supervisor.run(ranks)
    listener = socket.socket(fileno=listening)
    os.register_at_fork(after_in_child=listener.close)
    supervisor.run(ranks, lambda: group_store.serve(listener))


def _torchrun_variables(launch: Launch, rank: int) -> dict[str, str]:
    per_node = launch.processes // launch.played_nodes
    return {
        **dict.fromkeys(("RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(launch.processes)),
        "LOCAL_RANK": str(rank % per_node),
        "LOCAL_WORLD_SIZE": str(per_node),
        "GROUP_RANK": str(rank // per_node),
        "GROUP_WORLD_SIZE": str(launch.played_nodes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(launch.port),
        "TORCHELASTIC_RUN_ID": launch.run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def start() -> NoReturn:
    # Python 3.12 warns of forking beside the idle threads that importing torch starts.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"ddp_notebook\._processes\.")
    with contextlib.suppress(KeyboardInterrupt):
        main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(1)
