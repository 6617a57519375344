"""What the main thread prints or logs, for as long as someone asks."""

import sys
import threading
from collections.abc import Callable
from typing import Any

from ddp_notebook._internals import patching


def hearing(on_print: Callable[[], object]) -> patching.Patch:
    """Until the result is closed."""

    def tell(original: Callable[[str], int], text: str) -> int:
        if threading.current_thread() is threading.main_thread() and any(map(str.isdigit, str(text))):
            on_print()
        return original(text)

    patches = patching.Patch()
    streams: list[Any] = [sys.stdout, sys.stderr]
    for stream in (stream for stream in streams if hasattr(stream, "write") and hasattr(stream, "__dict__")):
        patches.enter_context(patching.wrap((stream, "write"), tell))
    return patches
