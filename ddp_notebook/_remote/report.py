"""What a result says of remote places, once the trial's processes are gone or at rest."""

import collections
import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from ddp_notebook._remote.diversion import FOLDER, WHOLE_RUN, Undoes
from ddp_notebook._remote.journal import RemoteJournal

_MOST_NAMED = 5
_LISTENING = "0A"  # in /proc/net/tcp
_CREDENTIALS = re.compile(r"(?<=://)[^/]*@|\?.*")


@dataclass(frozen=True)
class UnguardedHost:
    address: str
    port: int
    name: str
    is_native: bool  # no Python was seen to connect, so it may have been the process group


@dataclass(frozen=True)
class RemoteReport:
    diverted: tuple[str, ...] = ()
    sent: tuple[str, ...] = ()
    kept_in: tuple[str, ...] = ()  # folders with a whole run's diverted files
    hosts: tuple[UnguardedHost, ...] = ()
    addresses: tuple[str, ...] = ()  # of the trial's own machines
    must_undo: bool = False  # a run that undoes on damage has begun to divert

    @classmethod
    def of_all(cls, reports: Sequence["RemoteReport"]) -> "RemoteReport":
        lists: dict[str, Any] = {
            field.name: tuple(dict.fromkeys(each for report in reports for each in getattr(report, field.name)))
            for field in fields(cls)
            if field.name != "must_undo"
        }
        return cls(**lists, must_undo=any(report.must_undo for report in reports))

    def notes(self, *, is_undone: bool, own_ports: Collection[int] | None) -> list[str]:
        """Native code that connects to `own_ports` of the trial's machines is the group's. None stands for all."""
        notes = []
        if self.diverted:
            kept = (
                f" The run's own versions are in {_some(self.kept_in)}, until you remove them." if self.kept_in else ""
            )
            notes.append(f"These remote writes were not sent: {_some(self.diverted)}.{kept}")
        if self.sent and is_undone:
            notes.append(
                f"Before it changed anything of yours, the run had added these, which stay: {_some(self.sent)}."
            )
        hosts = {
            f"{host.name or (f'[{host.address}]' if ':' in host.address else host.address)}:{host.port}"
            for host in self.hosts
            if not (host.is_native and host.address in self.addresses and (own_ports is None or host.port in own_ports))
        }
        if hosts and is_undone:
            notes.append(
                f"The trial connected to {_some(sorted(hosts), 20)} in a way that no guard understands. "
                "If it changed anything there, that stays."
            )
        return notes


def settle(
    store: Path, undoes: Undoes = "never", connections: Mapping[tuple[str, int], int] | None = None
) -> RemoteReport:
    """Takes the trial's remote folder out of its store. `connections` counts those of all its processes."""
    journal = RemoteJournal(store / FOLDER)
    diverted, sent = (tuple(_CREDENTIALS.sub("", url) for url in journal.writes(diverted=b)) for b in (True, False))
    must_undo = (journal.folder / WHOLE_RUN).exists()
    kept = _keep(journal, store.parent.with_name(FOLDER) / store.name) if must_undo else ()
    hosts, addresses = _unguarded(journal, connections or {}) if undoes != "never" else ((), ())
    shutil.rmtree(journal.folder, ignore_errors=True)
    return RemoteReport(diverted, sent, kept, hosts, addresses, must_undo)


def _keep(journal: RemoteJournal, folder: Path) -> tuple[str, ...]:
    """They may be the only copy of a whole run's checkpoints, so they go where no clean-up looks."""
    for url, copy in journal.under("").items():
        if copy and copy.path and "://" in url:
            place = os.path.normpath("/" + _CREDENTIALS.sub("", url).replace("://", "/", 1)).lstrip("/")
            try:
                (folder / place).parent.mkdir(parents=True, exist_ok=True)
                os.rename(copy.path, folder / place)
            except OSError:  # a key can be both a file and a folder, or too long for a name
                with contextlib.suppress(FileNotFoundError):
                    os.renames(source := Path(copy.path).parent, folder / source.name)
    return (str(folder),) if folder.exists() else ()


def _unguarded(
    journal: RemoteJournal, connections: Mapping[tuple[str, int], int]
) -> tuple[tuple[UnguardedHost, ...], tuple[str, ...]]:
    import psutil

    native, names = collections.Counter[tuple[str, int]](), dict[str, str]()
    found: dict[tuple[str, int], bool] = {}  # whether only native code connected
    for (address, port), count in connections.items():
        native[_plain(address), port] += count
    for connect, count in journal.connects().items():
        native[peer := (_plain(connect.address), connect.port)] -= count
        names |= {peer[0]: connect.name} if connect.name else {}
        found |= {} if connect.is_guarded else {peer: False}
    found = dict.fromkeys(+native, True) | found
    own = {each.address for known in psutil.net_if_addrs().values() for each in known if each.family != psutil.AF_LINK}
    own |= {address for address, _ in found if address.startswith("127.")}
    listening = _listening_ports()
    hosts = (
        UnguardedHost(address, port, names.get(address, ""), is_native)
        for (address, port), is_native in found.items()
        if address not in own or listening is None or port in listening  # or the server ended with the trial
    )
    return tuple(hosts), tuple(sorted(own))


def _listening_ports() -> set[int] | None:
    """psutil would also look through every process for their owners."""
    if not os.path.exists("/proc/net/tcp"):
        return None
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = (line.split() for table in tables if table.exists() for line in table.read_text().splitlines()[1:])
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTENING}


def _plain(address: str) -> str:
    return address.removeprefix("::ffff:")


def _some(places: Iterable[str], most: int = _MOST_NAMED) -> str:
    every = list(dict.fromkeys(places))
    return ", ".join(every[:most]) + (f" and {len(every) - most:,} more" if len(every) > most else "")
