"""Serves the process group's store on one address. Given only a host name, torch would listen on every interface."""

import errno
import socket
import time

from ddp_notebook._environment import machine

_SECONDS_TO_REACH = 20.0


def listen(address: str, port: int, peer: str) -> socket.socket:
    """An address that is on no interface, as a cloud's public one, is forwarded to the one that leads to `peer`."""
    try:
        return _listen(address, port)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL or not (inner := machine.address_towards(peer)):
            raise
    return _listen(inner, port)


def _listen(address: str, port: int) -> socket.socket:
    return socket.create_server((address, port), family=machine.family_of(address), backlog=socket.SOMAXCONN)


def serve(listener: socket.socket, *, is_shared: bool = False) -> object:
    """With `is_shared`, a torchrun in this process takes this server for its own."""
    import torch

    host, port = listener.getsockname()[:2]
    return torch.distributed.TCPStore(
        host,
        port,
        is_master=True,
        wait_for_workers=False,
        multi_tenant=is_shared,
        master_listen_fd=listener.detach(),
        use_libuv=torch.__version__ >= "2.13",  # in torch 2.6, only the older server takes a socket of ours
    )


def reach(address: str, port: int) -> None:
    """Raises if nothing answers there. torchrun would keep trying for ten minutes."""
    deadline = time.monotonic() + _SECONDS_TO_REACH
    while True:
        try:
            return socket.create_connection((address, port), _SECONDS_TO_REACH).close()
        except OSError as error:
            if time.monotonic() > deadline:
                raise ConnectionError(f"the first node does not answer at {address}, port {port}: {error}") from error
            time.sleep(0.1)
