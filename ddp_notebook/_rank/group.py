"""The default process group: ready before the user's code runs, and theirs to initialise and destroy all the same."""

import contextlib
import functools
import inspect
import itertools
import os
import socket
import stat
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist

from ddp_notebook._internals import names, torch_distributed
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.wire import Launch, backends
from ddp_notebook._rank.rendezvous import Rendezvous
from ddp_notebook._taps import listeners

_HONOURED_ON_GPUS = ("backend", "timeout", "device_id", "pg_options")


class DefaultGroup:
    def __init__(self, launch: Launch, on_claim: Callable[[], None]) -> None:
        self._backend, self._on_claim = launch.backend, on_claim
        self.rendezvous = Rendezvous(launch.environment)
        # Read now: tutorials overwrite these with a fixed port, which another notebook may hold.
        self._address, self._port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        self.rank, self.size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        self._generations = itertools.count()
        self._unclaimed = self.was_joined = False
        self.before_init: Callable[[int | None], object] = lambda world_size: None
        self._options: dict[str, Any] = {}
        self._sockets: dict[int, int] = {}
        # torch 2.13 can deadlock when DDP is freed after its group, so no group is ever freed.
        self._groups: list[object] = []
        self._initialise = dist.init_process_group
        listeners.wrap((dist.distributed_c10d, "init_process_group"), self._on_init)
        listeners.wrap(names.NEW_GROUP, self._on_new_group)

    @functools.cached_property
    def store(self) -> dist.Store:
        """For the trial's own use, whatever becomes of the group."""
        return dist.PrefixStore("ddp_notebook", self._client())

    def start(self) -> None:
        self._connect({})
        self._unclaimed = True

    def start_again(self, generation: int) -> None:
        """Every rank must call it, with a number that no group has had. All earlier groups are of no more use."""
        self.sever()
        torch_distributed.forget_groups()
        vars(self).pop("store", None)
        self._generations = itertools.count(generation)
        self._connect(self._options)

    def offer_again(self) -> None:
        """A cell that calls `init_process_group` may be run twice."""
        self._unclaimed = True

    def new_client(self) -> dist.Store:
        """`sever` leaves it whole."""
        return dist.TCPStore(self._address, self._port, is_master=False, timeout=dist.default_pg_timeout)

    def sever(self) -> None:
        """Makes a blocked collective raise, so that the rank's `finally` blocks can run. Any thread may call it."""
        for descriptor, inode in _open_sockets().items():
            if self._sockets.get(descriptor) == inode:
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
                    link.getpeername()  # raises for a listening socket, which gloo cannot bear to lose
                    link.shutdown(socket.SHUT_RDWR)
        if self._backend == "nccl":
            with contextlib.suppress(AttributeError, AssertionError, RuntimeError, ValueError):
                torch_distributed.abort_groups()

    def _on_init(self, original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        asked = inspect.signature(original).bind(*args, **kwargs).arguments
        if not outbox.is_open():  # a child of the rank, with plans of its own
            os.environ.pop("TORCHELASTIC_USE_AGENT_STORE", None)  # or it would wait for a store that nobody serves
            return original(*args, **kwargs)
        self.before_init(asked.get("world_size"))
        self.was_joined = True
        self._groups.append(asked.get("store"))  # a FileStore that is freed removes its file
        for name, actual in (("world_size", self.size), ("rank", self.rank)):
            if asked.get(name, -1) not in (-1, None, actual):
                raise ValueError(
                    f"init_process_group was given {name}={asked[name]}, but in this trial it is {actual}. "
                    f"Pass the function's own `{name}` argument, or change nprocs."
                )
        self.rendezvous.judge(asked, self.store, self.rank)
        self._on_claim()
        on_gpus = self._backend == "nccl"
        if not on_gpus and self._backend not in str(asked.get("backend") or self._backend).lower():
            outbox.note(f"init_process_group asked for {asked['backend']}; this trial uses {self._backend}.")
        names = _HONOURED_ON_GPUS if on_gpus else ("timeout",)
        options = {name: asked[name] for name in names if asked.get(name) is not None}
        if on_gpus:
            options.setdefault("backend", None)  # torch then takes NCCL alone
        if self._unclaimed and dist.is_initialized():
            if options and options != self._options:
                dist.destroy_process_group()
                self._connect(options)
        else:
            self._connect(options)
        self._unclaimed = False
        return None

    def _connect(self, options: dict[str, Any]) -> None:
        store = dist.PrefixStore(str(next(self._generations)), self.store)
        self._options, options = options, {"backend": backends(self._backend)} | options
        self._initialise(store=store, rank=self.rank, world_size=self.size, **options)

    def _client(self) -> dist.Store:
        with self._noting_sockets():
            return self.new_client()

    def _on_new_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self._noting_sockets():
            self._groups.append(original(*args, **kwargs))
        return self._groups[-1]

    @contextlib.contextmanager
    def _noting_sockets(self) -> Iterator[None]:
        before = _open_sockets()
        yield
        self._sockets.update(_open_sockets().items() - before.items())


def _open_sockets() -> dict[int, int]:
    """Each socket's descriptor and inode."""
    found = {}
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                found[descriptor] = status.st_ino
    return found
