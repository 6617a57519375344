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
import uuid
import warnings
from typing import NoReturn

from ddp_notebook._internals import interpreter
from ddp_notebook._rank import descendants, machine
from ddp_notebook._rank.supervisor import Supervisor

# DDP's constructor and every optimizer import torch._dynamo, which takes as long as torch itself.
_ALWAYS = ("torch", "torch._dynamo", "ddp_notebook._rank.entry", "ddp_notebook._rank.modules")
_unimportable: set[str] = set()


def main(control: socket.socket, kernel: int) -> NoReturn:
    """Each request is a line that lists modules to import. A descriptor sent with it is a trial's link."""
    _preload(list(_ALWAYS))
    poller = select.poll()
    poller.register(control, select.POLLIN)
    while os.getppid() == kernel:
        descendants.reap()
        if not poller.poll(250):
            continue
        mark, links, _, _ = socket.recv_fds(control, 1, 1)
        if not mark:
            break
        _preload(json.loads(_read_line(control)))
        for link in links:
            os.set_inheritable(link, False)
            if os.fork() == 0:
                control.close()
                _supervise(link)
            os.close(link)
    while descendants.reap() and os.getppid() == kernel:  # we were replaced while another thread's trial still runs
        time.sleep(0.1)
    os._exit(0)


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
    for name in missing:
        try:
            importlib.import_module(name)
        except Exception as error:  # a rank that needs it meets the same error, and reports it
            print(f"{name} was not preloaded: {error!r}", file=sys.stderr)
            _unimportable.add(name)
    interpreter.disown_finalizers()
    gc.freeze()  # so that a rank's collector does not copy the pages that it shares with us
    gc.enable()


def _supervise(link: int) -> NoReturn:
    try:
        supervisor = Supervisor(link)
        size = supervisor.launch.nprocs if supervisor.launch.strategy == "ddp" else 1
        # Given only a host name, TCPStore would listen on every interface.
        listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        shared = _torchrun_variables(size, port)
        ranks = {rank: shared | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(size)}
        os.register_at_fork(after_in_child=listener.close)
        supervisor.run(ranks, lambda: _serve_store(listener))
    except EOFError:  # the trial was stopped before it began
        os._exit(0)


def _serve_store(listener: socket.socket) -> object:
    import torch

    return torch.distributed.TCPStore(
        "127.0.0.1",
        listener.getsockname()[1],
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.13",  # in torch 2.6, only the older server takes a socket of ours
    )


def _torchrun_variables(size: int, port: int) -> dict[str, str]:
    return {
        **machine.interface_variables("127.0.0.1"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": uuid.uuid4().hex,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def start() -> NoReturn:
    # Python 3.12 warns of forking beside the idle threads that importing torch starts.
    warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"ddp_notebook\._rank\.")
    with contextlib.suppress(KeyboardInterrupt):
        main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    os._exit(1)
