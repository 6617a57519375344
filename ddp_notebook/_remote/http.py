"""Gives the requests of `requests` and `httpx` to the service that knows them, just before they would be sent."""

import functools
import io
import json
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, Protocol

from ddp_notebook._internals import patching
from ddp_notebook._remote.diversion import guarded, is_guarded

_CHUNK = 2**20
_OF_A_BODY = ("content-length", "content-type", "content-encoding", "transfer-encoding")


@dataclass(frozen=True)
class HttpReply:
    status: int
    content: BinaryIO = field(default_factory=io.BytesIO)
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, value: object, status: int = 200) -> "HttpReply":
        return cls(status, io.BytesIO(json.dumps(value).encode()), {"Content-Type": "application/json"})


@dataclass(frozen=True)
class HttpRequest:
    method: str
    url: str
    headers: Mapping[str, str]  # in any case of letters
    body: Callable[[], bytes]
    chunks: Callable[[], Iterable[bytes]]  # after which it can no longer be sent
    fetch: Callable[[str, str], HttpReply]  # another request, with no body and the same credentials
    is_guarded: bool = field(default_factory=is_guarded)  # a guard further up has let it through

    @property
    def is_plain_read(self) -> bool:
        return self.method in ("GET", "HEAD", "OPTIONS")


class HttpService(Protocol):
    def knows(self, request: HttpRequest) -> bool: ...

    def answer(self, request: HttpRequest) -> HttpReply | None:
        """None to send it."""


def install(services: Sequence[HttpService]) -> None:
    def serve(request: HttpRequest, send: Callable[[], Any], convert: Callable[[HttpReply], Any]) -> Any:
        service = next((service for service in services if service.knows(request)), None)
        if service is None:
            return send()
        with guarded():
            reply = service.answer(request)
            return send() if reply is None else convert(reply)

    patching.wrap("requests.adapters:HTTPAdapter.send", functools.partial(_through_requests, serve))
    for name in ("httpx", "httpx2"):
        patching.wrap(f"{name}:HTTPTransport.handle_request", functools.partial(_through_httpx, serve, name))


def _through_requests(
    serve: Callable[..., Any], original: Callable[..., Any], adapter: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    requests = sys.modules["requests"]

    def chunks() -> Iterable[bytes]:
        body = request.body.encode() if isinstance(request.body, str) else request.body or b""
        return [body] if isinstance(body, bytes) else _chunks(body) if hasattr(body, "read") else body

    def fetch(method: str, url: str) -> HttpReply:
        other = requests.Request(method, url, _credentials(request.headers)).prepare()
        response = original(adapter, other, *args, **kwargs)
        return HttpReply(response.status_code, io.BytesIO(response.content), response.headers)

    def convert(reply: HttpReply) -> Any:
        response = requests.Response()
        response.status_code, response.raw, response.url = reply.status, reply.content, request.url
        response.request, response.connection = request, adapter
        response.headers.update(reply.headers)
        return response

    seen = HttpRequest(request.method, request.url, request.headers, lambda: b"".join(chunks()), chunks, fetch)
    return serve(seen, lambda: original(adapter, request, *args, **kwargs), convert)


def _through_httpx(
    serve: Callable[..., Any], name: str, original: Callable[..., Any], transport: Any, request: Any
) -> Any:
    httpx = sys.modules[name]

    def fetch(method: str, url: str) -> HttpReply:
        other = httpx.Request(method, url, headers=_credentials(request.headers), extensions=request.extensions)
        response = original(transport, other)
        return HttpReply(response.status_code, io.BytesIO(response.read()), response.headers)

    def convert(reply: HttpReply) -> Any:
        return httpx.Response(reply.status, headers=reply.headers, content=_drained(reply.content))

    seen = HttpRequest(request.method, str(request.url), request.headers, request.read, lambda: request.stream, fetch)
    return serve(seen, lambda: original(transport, request), convert)


def _credentials(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in headers.items() if name.lower() not in _OF_A_BODY}


def _chunks(file: BinaryIO) -> Iterator[bytes]:
    return iter(functools.partial(file.read, _CHUNK), b"")


def _drained(file: BinaryIO) -> Iterator[bytes]:
    with file:
        yield from _chunks(file)
