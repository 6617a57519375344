"""Records the connections that Python code makes, with the host's name, and whether a guard stood behind each."""

import contextlib
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import patching
from ddp_notebook._remote.diversion import Diversion, is_guarded
from ddp_notebook._remote.journal import Connect


def install(diversion: Diversion) -> None:
    names: dict[str, str] = {}

    def look_up(original: Callable[..., Any], host: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(host, *args, **kwargs)
        name = host.decode(errors="replace") if isinstance(host, bytes) else host
        names.update({address[0]: name for *_, address in found if name and name != address[0]})
        return found

    def connect(original: Callable[..., Any], link: socket.socket, address: Any) -> Any:
        is_tcp = link.family in (socket.AF_INET, socket.AF_INET6) and link.type == socket.SOCK_STREAM
        if is_tcp and isinstance(address, tuple) and diversion.policy.undoes != "never":
            with contextlib.suppress(OSError, TypeError, ValueError):  # a wrong address is for `original` to refuse
                number = str(socket.getaddrinfo(address[0], None, link.family)[0][4][0])
                is_understood = is_guarded() or _is_a_read()
                diversion.journal.add_connect(Connect(number, address[1], names.get(number, ""), is_understood))
        return original(link, address)

    patching.wrap((socket, "getaddrinfo"), look_up)
    for name in ("connect", "connect_ex"):
        patching.wrap((socket.socket, name), connect)


def _is_a_read() -> bool:
    """A file that was opened for reading fetches later, and credentials earlier, than any call that we wrap."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return threading.current_thread().name == "fsspecIO" or not {"fsspec.spec", "botocore.credentials"}.isdisjoint(
        modules
    )
