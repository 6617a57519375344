"""Answers for one branch of a repository on the Hub as if it had taken the trial's commits."""

import base64
import contextlib
import datetime
import hashlib
import json
import os
import re
import shutil
import urllib.parse
from pathlib import Path, PurePosixPath
from typing import Any

from ddp_notebook._remote import ranges
from ddp_notebook._remote.diversion import Diversion
from ddp_notebook._remote.http import HttpReply, HttpRequest
from ddp_notebook._remote.journal import LocalCopy, RemoteJournal

UPLOADS = "/ddp-notebook-uploads/"
_NEW = "d" * 40  # the commit of a branch that only the trial has
_NEXT_PAGE = re.compile(r'<([^>]+)>; rel="next"')


class HubRepo:
    """A branch keeps its real commit's id, so that the files which the trial left alone can still be fetched by it."""

    def __init__(
        self, diversion: Diversion, request: HttpRequest, endpoint: str, kind: str, name: str, revision: str = ""
    ) -> None:
        self._diversion, self._journal, self._request, self._name = diversion, diversion.journal, request, name
        kind = kind or "model"
        self._url = _url(kind, name)
        self._api = f"{endpoint}/api/{kind}s/{name}"
        self._page = f"{endpoint}/{name}" if kind == "model" else f"{endpoint}/{kind}s/{name}"
        known = self._journal.get(f"{self._url}#{revision}") if revision else None
        self._branch = known.facts["branch"] if known else urllib.parse.quote(revision or "main", safe="")
        self._root = f"{self._url}/" if self._branch == "main" else f"{self._url}@{self._branch}/"

    @property
    def _commit(self) -> str:
        """Empty until the trial has written here."""
        mark = self._journal.get(self._root)
        return mark.facts["commit"] if mark else ""

    def create(self) -> HttpReply | None:
        if self._commit or look(self._request, self._api).get("sha"):
            return HttpReply.of({"url": self._page, "error": "You already created this repo"}, 409)
        if not self._diversion.diverts(self._url):
            return None
        self._mark()
        return HttpReply.of({"url": self._page})

    def answer(self, verb: str, path: str) -> HttpReply | None:
        if verb in ("preupload", "commit"):
            return self._prepare() if verb == "preupload" else self._take_commit()
        if not self._commit:
            return None
        if verb == "resolve":
            return self._file(path)
        entries = self._entries()
        if verb == "tree":
            is_recursive = "recursive=true" in self._request.url.lower()
            inside = {
                name: name.removeprefix(f"{path}/") for name in entries if not path or name.startswith(f"{path}/")
            }
            found = [entries[name] for name, rest in inside.items() if is_recursive or "/" not in rest]
            return HttpReply.of(found) if inside or not path else self._not_found()
        if verb == "paths-info":
            paths = urllib.parse.parse_qs(self._request.body().decode()).get("paths", ())
            return HttpReply.of([entries[name] for name in paths if name in entries])
        info = {} if self._commit == _NEW else look(self._request, f"{self._api}/revision/{self._commit}")
        files = [{"rfilename": name, "size": each["size"]} for name, each in entries.items() if each["type"] == "file"]
        return HttpReply.of({"id": self._name, "private": False, **info, "sha": self._commit, "siblings": files})

    def _prepare(self) -> HttpReply | None:
        files = json.loads(self._request.body())["files"]
        if not self._diverts([file["path"] for file in files]):
            return None
        # As large files, they are streamed at once. `datasets` removes its own before the commit.
        return HttpReply.of({"files": [file | {"uploadMode": "lfs", "shouldIgnore": False} for file in files]})

    def _take_commit(self) -> HttpReply | None:
        lines = [json.loads(line) for line in self._request.body().splitlines()]
        changes = [(line["key"], line["value"]) for line in lines if "path" in line["value"]]
        for kind, change in changes:
            if kind == "deletedFolder":
                folder = change["path"].rstrip("/") + "/"
                changes += [("deletedFile", {"path": name}) for name in self._entries() if name.startswith(folder)]
        if not self._diverts([change["path"] for _, change in changes]):
            return None
        for kind, change in sorted(changes, key=lambda each: not each[0].startswith("deleted")):
            url = self._root + change["path"]
            if kind == "file":
                (file := self._journal.new_file(url)).write_bytes(content := base64.b64decode(change["content"]))
                self._journal.put(url, file, oid=hashlib.sha1(content, usedforsecurity=False).hexdigest())
            elif kind == "lfsFile" and (upload := self._journal.get(UPLOADS + change["oid"])):
                _share(upload.path, file := self._journal.new_file(url))
                self._journal.put(url, file, oid=change["oid"])
            elif kind == "deletedFile":
                self._journal.remove(url)
        self._mark()
        made = {"commitOid": self._commit, "commitUrl": f"{self._page}/commit/{self._commit}"}
        return HttpReply.of(made | {"pullRequestUrl": f"{self._page}/discussions/0"})

    def _diverts(self, paths: list[str]) -> bool:
        unseen = [path for path in paths if self._diversion.must_look_at(self._root + path)]
        is_ours = self._journal.was_sent(self._url)
        if unseen and not is_ours and (taken := sorted(self._entries().keys() & unseen)):
            self._diversion.diverts(self._root + taken[0], replaces=True)
        return any([self._diversion.diverts(self._root + path) for path in paths or [""]])  # noqa: C419

    def _mark(self) -> None:
        commit = self._commit or look(self._request, f"{self._api}/revision/{self._branch}").get("sha") or _NEW
        self._journal.put(self._root, commit=commit)
        self._journal.put(f"{self._url}#{commit}", branch=self._branch)
        self._journal.put(f"{self._url}#")

    def _file(self, path: str) -> HttpReply | None:
        if not (copy := self._journal.get(self._root + path)):
            return self._not_found() if self._commit == _NEW or self._journal.knows(self._root + path) else None
        headers = {"X-Repo-Commit": self._commit, "ETag": f'"{copy.facts["oid"]}"', "Content-Length": str(copy.size)}
        if self._request.method == "HEAD":
            return HttpReply(200, headers=headers)
        content, size, span = ranges.read(copy, self._request.headers.get("range"))
        headers |= {"Content-Length": str(size), **({"Content-Range": span} if span else {})}
        return HttpReply(206 if span else 200, content, headers)

    def _not_found(self) -> HttpReply:
        return HttpReply(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self._commit})

    def _entries(self) -> dict[str, dict[str, Any]]:
        """Every file and folder, by its path."""
        files: dict[str, dict[str, Any]] = {}
        page = "" if self._commit == _NEW else f"{self._api}/tree/{self._branch}?recursive=true"
        while page and (reply := self._request.fetch("GET", page)).status == 200:
            files |= {each["path"]: each for each in json.load(reply.content) if each["type"] == "file"}
            page = "".join(_NEXT_PAGE.findall(reply.headers.get("link", "")))
        for path, copy in self._journal.under(self._root).items():
            files.pop(path, None)
            files |= {path: _entry(path, copy)} if copy and path else {}
        folders = {str(folder) for path in files for folder in PurePosixPath(path).parents} - {"."}
        found = files | {path: {"type": "directory", "path": path, "oid": _NEW, "size": 0} for path in folders}
        return dict(sorted(found.items()))


def look(request: HttpRequest, url: str) -> dict[str, Any]:
    """Empty if the Hub has no such thing."""
    reply = request.fetch("GET", url)
    with contextlib.suppress(ValueError):
        if reply.status == 200 and isinstance(found := json.load(reply.content), dict):
            return found
    return {}


def take_upload(journal: RemoteJournal, request: HttpRequest, path: str) -> HttpReply:
    with (file := journal.new_file("upload")).open("wb") as target:
        target.writelines(request.chunks())
    journal.put(path, file)
    return HttpReply(200)


def cache_folder(journal: RemoteJournal, kind: str, name: str) -> str:
    """A new one after each of the trial's commits, since the commit's id stays. Empty if there was none."""
    if not (mark := journal.get(f"{_url(kind, name)}#")):
        return ""
    return str(journal.folder / "hub" / str(mark.time) / f"{kind}s--{name.replace('/', '--')}")


def _url(kind: str, name: str) -> str:
    return f"hf://{name}" if kind == "model" else f"hf://{kind}s/{name}"


def _entry(path: str, copy: LocalCopy) -> dict[str, Any]:
    date = datetime.datetime.fromtimestamp(copy.time, datetime.timezone.utc).strftime("%Y-%m-%dT%H:%M:%S.000Z")
    last = {"id": _NEW, "title": "", "date": date}
    return {"type": "file", "path": path, "size": copy.size, "oid": copy.facts["oid"], "lastCommit": last}


def _share(source: str, target: Path) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copyfile(source, target)
