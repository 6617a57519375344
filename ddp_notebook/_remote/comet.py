"""Keeps a quiet trial out of Comet."""

import inspect
import urllib.parse
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import patching
from ddp_notebook._remote.diversion import Diversion
from ddp_notebook._remote.http import HttpReply, HttpRequest

_READS_BY_POST = ("/query", "/search", "/multi-metric-chart")


def install(diversion: Diversion) -> None:
    def start(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Every online experiment, also a resumed one, starts here. A disabled one takes all calls."""
        call = inspect.signature(original).bind(*args, **kwargs)
        if not call.arguments.get("disabled") and diversion.diverts("an experiment in Comet", is_report=True):
            call.arguments["disabled"] = True
        original(*call.args, **call.kwargs)

    patching.wrap("comet_ml:Experiment.__init__", start)


class CometApi:
    """`comet_ml.API`, which also writes by GET."""

    def __init__(self, diversion: Diversion) -> None:
        self._diversion = diversion

    def knows(self, request: HttpRequest) -> bool:
        return "X-COMET-DEBUG-SDK-VERSION" in request.headers

    def answer(self, request: HttpRequest) -> HttpReply | None:
        path = urllib.parse.urlsplit(request.url).path
        if "/write/" not in path and (request.is_plain_read or path.endswith(_READS_BY_POST)):
            return None
        return HttpReply.of({}) if self._diversion.diverts("Comet", is_report=True) else None
