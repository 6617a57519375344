"""Keeps a live display of the rich package, such as Lightning's progress bar, from erasing what is logged beside it.

rich replaces `sys.stdout` and `sys.stderr`, but a logger holds the streams that were there before.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import names, patching

_WIDTH = 160  # with no terminal rich takes 80, at which a bar with metrics wraps


def install() -> None:
    patching.wrap(names.RICH_REDIRECT, _on_redirect)


def _on_redirect(original: Callable[[Any], None], live: Any) -> None:
    original(live)
    if str(live.console._width) in ("None", os.environ.get("COLUMNS")):  # that of the terminal which started Jupyter
        live.console.width = _WIDTH
    for name in ("stdout", "stderr"):
        if (
            (stream := getattr(getattr(sys, name), "rich_proxied_file", None))
            is getattr(sys, f"__{name}__")
            is not None
        ):
            _route(stream, name)


def _route(stream: Any, name: str) -> None:
    def write(text: str) -> int:
        proxy, caller = getattr(sys, name), sys._getframe(1).f_globals.get("__name__", "")
        if getattr(proxy, "rich_proxied_file", None) is stream and not caller.startswith("rich."):
            return int(proxy.write(text))
        return int(type(stream).write(stream, text))

    stream.write = write
