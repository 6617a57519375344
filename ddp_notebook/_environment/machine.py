"""What this machine offers to ranks, within the limits of its container."""

import contextlib
import os
import socket
from pathlib import Path

import psutil


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        count = min(count, int(quota) // int(period))
    return max(count, 1)


def available_memory() -> int:
    available = int(psutil.virtual_memory().available)
    for folder, limit, counter in (("", "memory.max", "anon"), ("memory", "memory.limit_in_bytes", "total_rss")):
        with contextlib.suppress(OSError, ValueError, KeyError):
            group = Path("/sys/fs/cgroup", folder)
            used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())[counter]
            available = min(available, int((group / limit).read_text()) - int(used))
    return available


def resolve(host: str) -> str:
    """IPv4 if it has both kinds; empty if it has no address."""
    with contextlib.suppress(OSError, UnicodeError):
        return str(min(socket.getaddrinfo(host, None), key=lambda found: found[0])[4][0])
    return ""


def family_of(address: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def address_towards(address: str) -> str:
    """This machine's address on the route to another; empty if there is none. Connecting UDP sends no packet."""
    with contextlib.suppress(OSError), socket.socket(family_of(address), socket.SOCK_DGRAM) as probe:
        probe.connect((address, 9))
        return str(probe.getsockname()[0]) if address else ""
    return ""


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def interface_variables(address: str) -> dict[str, str]:
    """The settings that make torch's backends listen on the interface with this address."""
    wanted = "127.0.0.1" if is_loopback(address) else address
    names = [name for name, known in psutil.net_if_addrs().items() if any(a.address == wanted for a in known)]
    return {f"{backend}_SOCKET_IFNAME": name for backend in ("GLOO", "NCCL", "TP") for name in names[:1]}
