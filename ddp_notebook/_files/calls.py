"""Reads from a system call that is held back what it is about to do."""

import contextlib
import ctypes
import ipaddress
import os
import re
import socket
import struct

from ddp_notebook._files import caches
from ddp_notebook._files.keeping import FileOperation
from ddp_notebook._internals.seccomp import WRITING, HeldCall

_WORKING_FOLDER, _NO_FOLLOW, _FOLLOW = -100, 0x100, 0x400
_IN_ROOT = 0x10  # with which openat2 starts even an absolute path at its folder
_MOST_LINKS = 40
_OF_THE_CALLER = re.compile(r"/(?:proc/(?:thread-)?self|dev(?=/fd))(?=/)")


def operation(call: HeldCall) -> FileOperation | None:
    """None if it changes no file. Raises an OSError where the call itself is about to fail."""
    arguments, kind = call.arguments, call.kind
    flags, name = arguments.get("flags", 0), call.text("path") or call.text("link")
    # A DataLoader's workers make several calls for each tensor of a batch.
    whole = name or _target(f"/proc/{call.thread}/fd/{_signed(arguments.get('folder', 0))}")
    if "new_path" not in arguments and caches.SHARED_MEMORY.match(whole):
        return None
    if kind == "open":
        if "how" in arguments:
            flags, _, resolving = struct.unpack("QQQ", call.read("how", 24).ljust(24, b"\0"))
            name = name.lstrip("/") if resolving & _IN_ROOT else name
        elif "flags" not in arguments:
            flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        if not flags & WRITING or flags & (os.O_PATH | os.O_DIRECTORY) or not name:
            return None
        follows = not flags & (os.O_NOFOLLOW | os.O_EXCL)
    elif kind == "link":
        follows = bool(flags & _FOLLOW)
    else:
        follows = kind in ("resize", "permit", "date") and not flags & _NO_FOLLOW and "link" not in arguments
    if not name and kind in ("remove", "rename", "symlink", "make"):
        return None
    path, is_by_descriptor = _resolved(call, "folder", name, follows=follows or not name)
    if "new_path" in arguments:
        return FileOperation(kind, path, _resolved(call, "new_folder", call.text("new_path"), follows=False)[0], flags)
    return FileOperation(kind, path, call.text("target"), flags, is_by_descriptor)


def connection(call: HeldCall) -> tuple[str, int] | None:
    """Only over TCP, since looking up a name connects to every address by UDP, and sends nothing."""
    address = call.read("address", 24).ljust(24, b"\0")
    family, port = struct.unpack_from("H", address)[0], int.from_bytes(address[2:4], "big")
    if family not in (socket.AF_INET, socket.AF_INET6):
        return None
    with contextlib.suppress(OSError):
        protocol = os.getxattr(f"/proc/{call.thread}/fd/{_signed(call.arguments['socket'])}", "system.sockprotoname")
        if b"TCP" not in protocol:
            return None
    host = ipaddress.ip_address(address[4:8] if family == socket.AF_INET else address[8:24])
    return str(getattr(host, "ipv4_mapped", None) or host), port


def _resolved(call: HeldCall, folder: str, name: str, *, follows: bool) -> tuple[str, bool]:
    """Also whether it has led through a descriptor, as /dev/fd/3 does."""
    caller, start = f"/proc/{call.thread}", _signed(call.arguments.get(folder, _WORKING_FOLDER))
    base = f"{caller}/cwd" if start == _WORKING_FOLDER else f"{caller}/fd/{start}"
    path, is_by_descriptor = name if name.startswith("/") else f"{base}/{name}", False
    for _ in range(_MOST_LINKS):
        if named := _OF_THE_CALLER.match(path):
            path = caller + path[named.end() :]
        parent, _, last = path.rstrip("/").rpartition("/")
        folder = _real(parent or "/").rstrip("/")
        path = f"{folder}/{last}" if last not in (".", "..") else os.path.normpath(f"{folder}/{last}")
        if not follows or not (target := _target(path)):
            break
        if path.startswith("/proc/"):
            if not (target.startswith("/") and os.path.lexists(target)):  # a pipe, or a file without a name
                break
            is_by_descriptor = True
        path = os.path.join(folder or "/", target)
    return path, is_by_descriptor


def _target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def _real(folder: str) -> str:
    """Several times as fast as os.path.realpath."""
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    try:
        return os.readlink(f"/proc/self/fd/{descriptor}")
    finally:
        os.close(descriptor)


def _signed(argument: int) -> int:
    return ctypes.c_int(argument).value
