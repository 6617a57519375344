"""Makes a quiet trial's trackio runs local ones, in a folder of the trial's."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import names, patching
from ddp_notebook._remote.diversion import Diversion, guarded, only_reads

_REMOTE = ("space_id", "server_url", "dataset_id", "bucket_id")


def install(diversion: Diversion) -> None:
    def start(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        asked = inspect.signature(original).bind(*args, **kwargs).arguments
        is_remote = any(asked.get(name) or os.environ.get(f"TRACKIO_{name.upper()}") for name in _REMOTE)
        if (is_remote or diversion.is_quiet) and diversion.diverts("a run in trackio", is_report=True):
            for name in _REMOTE:
                asked.pop(name, None)
                os.environ.pop(f"TRACKIO_{name.upper()}", None)
            asked |= {"resume": "allow"} if asked.get("resume") == "must" else {}
        return original(**asked)

    def ask_server(original: Callable[..., Any], *args: Any, api_name: str, **kwargs: Any) -> Any:
        if not only_reads(api_name) and diversion.diverts("a run in trackio", is_report=True):
            return None
        with guarded():
            return original(*args, api_name=api_name, **kwargs)

    def alert(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if not diversion.diverts("trackio's webhook", is_report=True):
            original(*args, **kwargs)

    if diversion.is_quiet:  # its usual folder is in Hugging Face's cache, where what a trial adds stays
        os.environ["TRACKIO_DIR"] = os.path.join(diversion.policy.trackers, "trackio")
    patching.wrap("trackio:init", start)
    patching.wrap(names.TRACKIO_REQUEST, ask_server)
    patching.wrap(names.TRACKIO_WEBHOOK, alert)
