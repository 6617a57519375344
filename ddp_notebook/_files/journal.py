"""What each path was before a trial touched it, and which versions the trial wrote. All its listeners share one."""

import contextlib
import json
import os
import stat
import sys
from pathlib import Path
from typing import Literal

import msgspec

if sys.platform != "win32":
    import fcntl

VERSION = 2
UNFINISHED = "unfinished"  # a file that is in a store until somebody has been told how its trial or undo ended
# How a file's content is kept. With "size" it has only been added to, so cutting it back restores it.
Kept = Literal["", "size", "copy", "link", "lost"]
Undoes = Literal["never", "on damage", "always"]  # damage is a change to a file that was there before


class PathState(msgspec.Struct, frozen=True, omit_defaults=True):
    kind: Literal["none", "file", "folder", "link", "other"] = "none"
    mode: int = 0
    size: int = 0
    modified: int = 0
    inode: tuple[int, int] = (0, 0)  # the device, and the number
    target: str = ""
    owner: tuple[int, int] | None = None

    @classmethod
    def of(cls, path: str | Path, *, follow: bool = False) -> "PathState":
        try:
            status = os.stat(path, follow_symlinks=follow)
            if stat.S_ISLNK(status.st_mode):
                return cls("link", target=os.readlink(path))
        except OSError:
            return cls()
        mode, owner = stat.S_IMODE(status.st_mode), (status.st_uid, status.st_gid)
        if stat.S_ISREG(status.st_mode):
            return cls("file", mode, status.st_size, status.st_mtime_ns, (status.st_dev, status.st_ino), owner=owner)
        if stat.S_ISDIR(status.st_mode):
            return cls("folder", mode, modified=status.st_mtime_ns, owner=owner)
        return cls("other")

    @property
    def number(self) -> int:
        """Without the device, whose number differs between machines and between boots."""
        return self.inode[1]

    @property
    def version(self) -> str:
        """It changes with each write, and stays when a file is moved."""
        return f"{self.number}:{self.size}:{self.modified}" if self.kind == "file" else f"{self.kind}:{self.target}"


class JournalLine(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="is"):
    pass


class Began(JournalLine, frozen=True, tag="began"):
    """A listener's first line."""

    version: int
    undoes: Undoes
    guarded: tuple[int, ...]  # processes, each with all that is below it


class Earlier(JournalLine, frozen=True, tag="earlier"):
    """If another process has written the path between two of the trial's changes, its version is a further layer."""

    path: str
    was: PathState
    kept: Kept = ""
    layer: int = 0


class Writing(JournalLine, frozen=True, tag="writing"):
    """The trial has the file open, or is about to change it. Whatever it holds is taken for the trial's."""

    path: str
    machine: str
    since: float
    began_as: str  # a version
    opens: int = 0  # that have not been closed
    number: int = 0  # of the inode, once it is known
    is_exact: bool = False  # what is heard without a filter may yet write elsewhere, and rename that


class OwnVersion(JournalLine, frozen=True, tag="written"):
    """A version of the trial's making. With a path, the writing there has ended."""

    version: str = ""
    number: int = 0
    path: str = ""


class OthersWrite(JournalLine, frozen=True, tag="others"):
    """Another process wrote the file "during" the trial's writing or "after" it, or has it "open"."""

    number: int
    when: Literal["during", "after", "open"]
    positions: str = ""  # of those who have it open


class Renaming(JournalLine, frozen=True, tag="renaming"):
    """A file that is kept by a hard link is about to get a new name. Nothing says when the call is made."""

    old: str
    new: str


class FolderWatch(JournalLine, frozen=True, tag="watch"):
    machine: str
    number: int
    folder: str


class Remark(JournalLine, frozen=True, tag="remark"):
    """A path with a private file, a cache, why a change was refused, a process that was not heard, or the end."""

    of: Literal["private", "cache", "refused", "unheard", "closed"]
    text: str = ""


_Line = Began | Earlier | Writing | OwnVersion | OthersWrite | Renaming | FolderWatch | Remark
_DECODER = msgspec.json.Decoder(_Line)


class Journal:
    def __init__(self, store: Path, *, stays_open: bool = False) -> None:
        """It `stays_open` only for one thread, since the threads and forks that share a descriptor share its lock."""
        self._stays_open, self._lasting, self._unwritten, self.is_removed = stays_open, 0, b"", False
        self.began: list[Began] = []
        self.layers: dict[str, list[Earlier]] = {}
        self.linked: set[int] = set()  # the inodes that are kept by a hard link
        self.originals: dict[tuple[int, int], PathState] = {}  # by inode, of the files that are sure to be still there
        self.writing: dict[str, Writing] = {}
        self.machines: dict[str, set[str]] = {}  # that have written each path
        self.own: dict[str, int] = {}  # the trial's versions, and their inodes
        self.written: set[int] = set()  # the inodes that the trial has opened for writing
        self.others: dict[str, dict[int, str]] = {"during": {}, "after": {}, "open": {}}
        self.renamed_from: dict[str, str] = {}
        self.watches: dict[tuple[str, int], str] = {}
        self.remarks: dict[str, dict[str, None]] = {
            of: {} for of in ("private", "cache", "refused", "unheard", "closed")
        }
        self.file, self._read, self._descriptor = os.path.join(store, "journal"), 0, -1

    @property
    def guarded(self) -> list[int]:
        return [pid for began in self.began for pid in began.guarded]

    def __enter__(self) -> "Journal":
        """Shuts out other threads and processes, and catches up with what they wrote."""
        descriptor = self._lasting or os.open(self.file, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        _lock(descriptor, fcntl.LOCK_EX)
        self._descriptor, self._lasting = descriptor, descriptor if self._stays_open else 0
        status = os.fstat(descriptor)
        self.is_removed = not status.st_nlink
        while self._read < status.st_size and (data := os.pread(descriptor, status.st_size - self._read, self._read)):
            self._read += len(data)
            for line in data.splitlines():
                with contextlib.suppress(ValueError, msgspec.DecodeError):  # a kill or a full disk can cut it short
                    self._take(_decode(line))
        return self

    def __exit__(self, *_: object) -> None:
        descriptor = self._descriptor
        try:
            self.flush()
        finally:
            _lock(descriptor, fcntl.LOCK_UN)
            if not self._stays_open:
                os.close(descriptor)

    def write(self, line: _Line) -> None:
        self._unwritten += b"\n" + encode(line)
        self._take(line)

    def flush(self) -> None:
        """What a full disk has refused is tried again the next time, from its start."""
        while self._unwritten:
            self._read += (count := os.write(self._descriptor, self._unwritten))
            self._unwritten = self._unwritten if count < len(self._unwritten) else b""

    def close(self) -> None:
        if self._lasting:
            os.close(self._lasting)
            self._lasting = 0

    def _take(self, line: _Line) -> None:
        match line:
            case Earlier():
                self.layers.setdefault(line.path, [])[line.layer :] = [line]
                if line.kept == "link":
                    self.linked.add(line.was.number)
                elif line.kept == "copy":
                    self.linked.discard(line.was.number)
                if line.was.kind == "file" and line.kept in ("", "size", "link"):
                    self.originals[line.was.inode] = line.was
                else:
                    self.originals.pop(line.was.inode, None)
            case Writing():
                self.writing[line.path] = line
                self.machines.setdefault(line.path, set()).add(line.machine)
                self.written.add(line.number)
                self.others["after"].pop(line.number, None)
            case OwnVersion():
                if (ended := self.writing.pop(line.path, None)) and ended.opens and line.number:  # by any name
                    self.writing = {path: each for path, each in self.writing.items() if each.number != line.number}
                self.own[line.version] = line.number
            case OthersWrite():
                self.others[line.when].setdefault(line.number, line.positions)
            case Renaming():
                self.renamed_from[line.new] = line.old
            case FolderWatch():
                self.watches[line.machine, line.number] = line.folder
            case Remark():
                self.remarks[line.of][line.text] = None
            case Began():
                self.began.append(line)


def _lock(descriptor: int, how: int) -> None:
    with contextlib.suppress(OSError):  # some cluster file systems have no locks
        fcntl.flock(descriptor, how)


def encode(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # a file's name need not be UTF-8, and only json can escape what is not
        return json.dumps(msgspec.to_builtins(value)).encode()


def _decode(line: bytes) -> _Line:
    decoded: _Line
    try:
        decoded = _DECODER.decode(line)
    except msgspec.DecodeError:  # such a name, or version 1, which had one sort of line
        decoded = msgspec.convert({"is": "earlier"} | json.loads(line), _Line)
    return decoded
