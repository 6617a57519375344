"""Turns an exception in a rank into plain data, and finds the first one under those that cleanup added."""

import itertools
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

from ddp_notebook._code import frames, syntax
from ddp_notebook._code.frames import is_plumbing
from ddp_notebook._findings import exception_name
from ddp_notebook._protocol.events import Failure
from ddp_notebook._stacks import threads

_MAX_MESSAGE, _MAX_TRACEBACK = 8_000, 40_000
_FROM_A_BACKEND = re.compile(r"gloo[/\\]|Gloo|NCCL|c10d|TCPStore|monitoredBarrier")
_PEER_IS_GONE = re.compile(
    r"closed by peer|reset by peer|Broken pipe|Socket closed|Connection refused|(Read|write\w*) error|pair closure"
    r"|remote process exited|communicator was aborted|failed to pass monitoredBarrier|Timed out waiting",
    re.IGNORECASE,
)
_FRAME = re.compile(r'^\s+File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_CLEANUP_FUNCTIONS = ("__exit__", "__aexit__")

is_suspect: Callable[[BaseException], bool] = lambda error: False  # a smoke test says which may be of its own making  # noqa: E731


def describe(error: BaseException) -> Failure:
    message = _text(_own_part(error) or error)
    places = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in _walk(error)]
    # A DataLoader raises a worker's exception again with the worker's traceback as its text.
    if "Original Traceback" in message:
        places += [(file, int(line), name) for file, line, name in _FRAME.findall(message)]
        message = f"{message.strip().splitlines()[-1].partition(': ')[2] or message} ({raised_in(message)})"
    return Failure(
        type=exception_name(error),
        message=_shorten(message, _MAX_MESSAGE),
        traceback=_shorten("".join(folded(whole_traceback(error))), _MAX_TRACEBACK),
        frames=threads.thread("", places).users,
        disconnected=is_disconnection(error),
        missing_module=(error.name or "") if isinstance(error, ModuleNotFoundError) else "",
        may_be_ours=is_suspect(error),
    )


def is_disconnection(error: BaseException | None) -> bool:
    """Whether the error, or one that it was raised from, only says that a peer went away."""
    for link in _chain(error, "__cause__"):
        if type(link).__name__ in ("DistNetworkError", "DistStoreError") or _is_only_a_peers(link):
            return True
        if isinstance(link, RuntimeError) and says_a_peer_is_gone(_text(link)):
            return True
    return False


def says_a_peer_is_gone(message: str) -> bool:
    return bool(_FROM_A_BACKEND.search(message) and _PEER_IS_GONE.search(message))


def _own_part(error: BaseException) -> BaseException | None:
    """A distributed checkpoint raises on every rank, with the exceptions of those that failed."""
    wrapped = _by_rank(error).get(int(os.environ.get("RANK", 0)))
    return wrapped[0] if wrapped else None


def _is_only_a_peers(error: BaseException) -> bool:
    return bool(_by_rank(error)) and _own_part(error) is None


def _by_rank(error: BaseException) -> dict[int, tuple[BaseException, object]]:
    kind = getattr(sys.modules.get("torch.distributed.checkpoint.api"), "CheckpointException", ())
    return error.failures if isinstance(error, kind) else {}


def is_from_torch_distributed(error: BaseException) -> bool:
    files = [frame.f_code.co_filename for frame, _ in _walk(error) if not is_plumbing(frame.f_code.co_filename)]
    return type(error).__name__ == "DistBackendError" or any("torch/distributed/" in file for file in files[-1:])


def unwind(error: BaseException) -> tuple[BaseException, list[BaseException]]:
    """The exception that started it, and those raised by the cleanup that it passed through, in order."""
    later: list[BaseException] = []
    if isinstance(error, SystemExit) and error.code and isinstance(error.__context__, Exception):
        steps = list(traceback.walk_tb(error.__traceback__))
        if steps and not frames.runs_users_code(steps[-1][0]):  # a launcher, as Hydra, prints the exception and exits
            error = error.__context__
    for link in _chain(error, "__context__"):
        if link.__context__ is None or not _is_from_cleanup(link, link.__context__):
            return link, later
        later.insert(0, link)
    return error, []


def _is_from_cleanup(error: BaseException, earlier: BaseException) -> bool:
    if isinstance(earlier, KeyboardInterrupt) or is_disconnection(earlier) or is_disconnection(error):
        return error.__cause__ is None
    if error.__cause__ is not None or earlier.__traceback__ is None:
        return False
    # The earlier exception's traceback starts at the frame that was handling it.
    handler, walked = earlier.__traceback__.tb_frame, _walk(error)
    for index, (frame, line) in enumerate(walked):
        if frame is handler:
            called = [inner.f_code.co_name for inner, _ in walked[index + 1 : index + 2]]
            return syntax.in_finally(frame.f_code.co_filename, line or 0) or any(
                c in _CLEANUP_FUNCTIONS for c in called
            )
    return False


def _chain(error: BaseException | None, link: str) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = getattr(error, link)


def _walk(error: BaseException) -> list[tuple[FrameType, int]]:
    return list(traceback.walk_tb(error.__traceback__))


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception as second:
        return f"<its __str__ raised {type(second).__name__}>"


def raised_in(message: str) -> str:
    found = re.search(r"in (DataLoader worker process \d+|pin memory thread|replica \d+)", message)
    return f"raised in {found[1] if found else 'a worker'}"


def whole_traceback(error: BaseException) -> list[str]:
    whole = traceback.TracebackException.from_exception(error)
    if error.__context__ is not None and _is_from_cleanup(error, error.__context__):
        whole.__suppress_context__ = True  # the earlier one is reported in its own right
    link: traceback.TracebackException | None = whole
    while link is not None:
        link.stack[:] = [entry for entry in link.stack if not frames.is_plumbing(entry.filename)]
        link = link.__cause__ or link.__context__
    return list(whole.format())


def folded(parts: list[str]) -> Iterator[str]:
    """Of a long run of libraries' frames, keeps the one that the user called and the last. The log has them all."""
    for in_library, grouped in itertools.groupby(parts, _is_library_frame):
        run = list(grouped)
        if in_library and len(run) > 3:
            run[1:-1] = [f"  [{len(run) - 2} more frames in libraries]\n"]
        yield from run


def _is_library_frame(part: str) -> bool:
    found = _FRAME.match(part)
    return found is not None and not frames.is_users(found[1])


def _shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"
