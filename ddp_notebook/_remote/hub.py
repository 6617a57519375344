"""Tells the Hugging Face Hub's reads from its writes, at the HTTP requests that all of its client's methods end in."""

import json
import re
import sys
import urllib.parse
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import names, patching
from ddp_notebook._remote import hub_repos
from ddp_notebook._remote.diversion import Diversion
from ddp_notebook._remote.http import HttpReply, HttpRequest
from ddp_notebook._remote.hub_repos import UPLOADS, HubRepo

_REPO = r"(?P<repo>[^/]+?(?:/[^/]+?)?)"
_API = re.compile(
    rf"/api/(?P<kind>model|dataset|space|kernel)s/{_REPO}"
    r"(?:/(?P<verb>preupload|commit|tree|paths-info|revision)/(?P<revision>[^/]+)(?:/(?P<path>.*))?)?"
)
_FILE = re.compile(rf"(?:/(?P<kind>dataset|space|kernel)s)?/{_REPO}/(?P<verb>resolve)/(?P<revision>[^/]+)/(?P<path>.+)")
_LFS = ".git/info/lfs/objects/batch"
_READS_BY_POST = re.compile(r"/oauth/.*|/api/buckets/.*/paths-info")


def install(diversion: Diversion) -> None:
    """Xet uploads in native code, so the client is told to use plain HTTP. Its downloads stay as they are."""

    def has_xet(original: Callable[[], bool]) -> bool:
        return diversion.policy.undoes == "never" and original()

    def change_bucket(original: Callable[..., None], api: Any, bucket_id: str, **changes: Any) -> None:
        if not diversion.diverts(f"hf://buckets/{bucket_id}"):
            original(api, bucket_id, **changes)

    def upload_natively(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if diversion.diverts("the Hub's Xet storage"):
            raise PermissionError('A trial that undoes cannot divert this upload. Pass files="keep" to send it.')
        return original(*args, **kwargs)

    def cache_folder(original: Callable[..., str], *, repo_id: str, repo_type: str) -> str:
        """An absolute path, which wins when it is joined to the user's cache, where no undo would reach it."""
        ours = hub_repos.cache_folder(diversion.journal, repo_type, repo_id)
        return ours or original(repo_id=repo_id, repo_type=repo_type)

    for name in (names.HUB_COMMITS_WITH_XET, names.HUB_UPLOADS_WITH_XET):
        patching.wrap(name, has_xet)
    for name in (names.HUB_FILES_FOLDER, names.HUB_SNAPSHOTS_FOLDER):
        patching.wrap(name, cache_folder)
    patching.wrap(names.HUB_CHANGE_BUCKET, change_bucket)
    patching.wrap(names.XET_UPLOAD, upload_natively)


class Hub:
    def __init__(self, diversion: Diversion) -> None:
        self._diversion = diversion

    def knows(self, request: HttpRequest) -> bool:
        """Not requests for inference, which the same client sends to other hosts."""
        if "huggingface_hub" not in sys.modules or self._diversion.policy.undoes == "never":
            return False
        path, is_its_client = _split(request.url)[1], "hf_hub/" in request.headers.get("user-agent", "")
        is_an_api = path.startswith(("/api/", "/v2/endpoint/")) or path.endswith(_LFS)
        is_upload = path.startswith(UPLOADS)
        return is_upload or _has_the_endpoint(request.url) or (is_its_client and (is_an_api or request.is_plain_read))

    def answer(self, request: HttpRequest) -> HttpReply | None:
        endpoint, path = _split(request.url)
        if path.startswith(UPLOADS):
            return hub_repos.take_upload(self._diversion.journal, request, path)
        if path.endswith(_LFS):
            return self._offer_uploads(request, endpoint)
        if path == "/api/validate-yaml":  # it would send the model's card
            return HttpReply.of({}) if self._diversion.is_on else None
        if path == "/api/repos/create":
            return self._create(request, endpoint)
        match = _FILE.fullmatch(path) if not path.startswith("/api/") else _API.fullmatch(path)
        if match and (request.is_plain_read or match["verb"] in ("preupload", "commit", "paths-info")):
            parts = {key: urllib.parse.unquote(value or "") for key, value in match.groupdict().items()}
            repo = HubRepo(self._diversion, request, endpoint, parts["kind"], parts["repo"], parts["revision"])
            return repo.answer(parts["verb"], parts["path"])
        if (request.is_plain_read and "/xet-write-token" not in path) or _READS_BY_POST.fullmatch(path):
            return None
        if not self._diversion.diverts(endpoint + path, replaces=request.method == "DELETE"):
            return None
        return HttpReply.of({"url": endpoint + path})

    def _create(self, request: HttpRequest, endpoint: str) -> HttpReply | None:
        asked = json.loads(request.body())
        owner = asked.get("organization") or hub_repos.look(request, f"{endpoint}/api/whoami-v2").get("name", "me")
        return HubRepo(self._diversion, request, endpoint, asked.get("type", ""), f"{owner}/{asked['name']}").create()

    def _offer_uploads(self, request: HttpRequest, endpoint: str) -> HttpReply | None:
        asked = json.loads(request.body())
        if asked["operation"] == "download" or not self._diversion.is_on:
            return None
        offers = [
            each | {"actions": {"upload": {"href": f"{endpoint}{UPLOADS}{each['oid']}"}}} for each in asked["objects"]
        ]
        return HttpReply.of({"transfer": "basic", "objects": offers})


def _endpoint() -> str:
    return str(getattr(sys.modules.get("huggingface_hub.constants"), "ENDPOINT", "https://huggingface.co"))


def _has_the_endpoint(url: str) -> bool:
    return url.startswith(f"{_endpoint()}/")


def _split(url: str) -> tuple[str, str]:
    parts = urllib.parse.urlsplit(url)
    endpoint = _endpoint() if _has_the_endpoint(url) else f"{parts.scheme}://{parts.netloc}"
    return endpoint, url.removeprefix(endpoint).partition("?")[0]
