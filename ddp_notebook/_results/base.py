"""What all results share: a verdict, saving, text and rich display."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Protocol

from ddp_notebook import _json
from ddp_notebook._errors import WrongCall
from ddp_notebook._findings import Finding

FORMAT = "ddp_notebook"
FORMAT_VERSION = 1


class Renderer(Protocol):
    """Draws results, which themselves are only data."""

    def text(self, result: "Result") -> str: ...

    def show(self, result: "Result") -> None: ...

    def graph(self, report: Any, transport: str | None = None) -> Any: ...


class Result:
    """Subclasses are dataclasses with `repr=False`, so that a prompt shows the text and not every field."""

    saved_as: ClassVar[str]
    _renderer: ClassVar[Callable[[], Renderer]]  # the package sets it, and unpickling a result imports the package
    findings: tuple[Finding, ...]

    @property
    def ok(self) -> bool:
        """True when there is no error and nothing was left undecided."""
        return not any(finding.severity == "error" or finding.kind == "undecided" for finding in self.findings)

    @property
    def _gaps(self) -> tuple[str, ...]:
        """What was unwatched, beside what the caller turned off."""
        return ()

    def assert_ok(self, *, warnings: bool = True, unwatched: bool = True) -> None:
        """For a test: raise `AssertionError` with the findings, unless this is `ok` and all was well.

        Args:
            warnings: Fail on a warning too.
            unwatched: Fail where the run met something that no probe covered. What you turned off does not count.
        """
        __tracebackhide__ = True  # pytest leaves this frame out
        is_warned = warnings and any(finding.severity == "warning" for finding in self.findings)
        has_gaps = unwatched and bool(self._gaps)
        if self.ok and not is_warned and not has_gaps:
            return
        kinds = ", ".join(dict.fromkeys([*(finding.kind for finding in self.findings), *["unwatched"] * has_gaps]))
        try:
            raise AssertionError(f"{kinds}\n\n{self}".lstrip())
        except AssertionError as failure:
            failure.__traceback__ = None  # and a bare `raise` adds no frame
            raise

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write this result as JSON that `ddp_notebook.load` reads."""
        target = Path(path).expanduser()
        try:
            target.write_text(to_json(self), encoding="utf-8")
        except OSError as error:
            raise WrongCall(f"Cannot write {target}: {error.strerror}. Name a file in a writable folder.") from error
        return target

    def __str__(self) -> str:
        return Result._renderer().text(self)

    def __repr__(self) -> str:
        return str(self)

    def _ipython_display_(self) -> None:
        Result._renderer().show(self)


def to_json(result: Result) -> str:
    head = {"format": FORMAT, "version": FORMAT_VERSION, "type": result.saved_as, "ok": result.ok}
    return json.dumps(head | _json.encode(result), indent=1, allow_nan=False) + "\n"
