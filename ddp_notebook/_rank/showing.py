"""Turns a live rank's values and plots into what a notebook can draw, without IPython."""

import base64
import builtins
import io
import sys
from typing import Any

from ddp_notebook._findings import a
from ddp_notebook._internals import patching
from ddp_notebook._protocol import outbox
from ddp_notebook._protocol.cells import Shown

_METHODS = {
    "text/html": "_repr_html_",
    "text/markdown": "_repr_markdown_",
    "text/latex": "_repr_latex_",
    "image/svg+xml": "_repr_svg_",
    "image/png": "_repr_png_",
    "image/jpeg": "_repr_jpeg_",
}
_LONGEST_TEXT, _LARGEST = 10_000, 16 * 2**20


def install() -> None:
    patching.replace((builtins, "display"), display, create=True)
    patching.when_imported("matplotlib", lambda module: module.use(f"module://{__package__}.plots"))
    for name in ("IPython.core.display_functions", "IPython.display"):
        patching.replace(f"{name}:display", display)


def display(*objects: object, raw: bool = False, **_: object) -> None:
    for obj in objects:
        outbox.send(Shown(_fit(obj) if raw else _bundle(obj)))


def finish(value: object) -> None:
    if value is not None and not any(value is figure for figure in _open_figures()):
        outbox.post(Shown(_bundle(value)))
    flush_figures()


def flush_figures() -> None:
    for figure in _open_figures():
        sys.modules["matplotlib.pyplot"].close(figure)
        if figure.axes:
            display(figure)


def _open_figures() -> list[Any]:
    pyplot = sys.modules.get("matplotlib.pyplot")
    return list(map(pyplot.figure, pyplot.get_fignums())) if pyplot else []


def _bundle(obj: Any) -> dict[str, str]:
    forms: dict[str, Any] = {"text/plain": f"<{type(obj).__name__}>"}
    try:
        text = repr(obj)
        forms["text/plain"] = text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]} …"
        if issubclass(type(obj), getattr(sys.modules.get("matplotlib.figure"), "Figure", ())):
            obj.savefig(picture := io.BytesIO(), format="png", bbox_inches="tight")
            forms["image/png"] = picture.getvalue()
        forms |= {kind: getattr(obj, name)() for kind, name in _METHODS.items() if hasattr(type(obj), name)}
        if hasattr(type(obj), "_repr_mimebundle_"):
            forms |= _without_metadata(obj._repr_mimebundle_(include=None, exclude=None)) or {}
    except Exception as error:  # the user's methods ran
        outbox.note(f"Could not draw {a(type(obj).__name__)}: {type(error).__name__}: {error}")
    return _fit(forms)


def _fit(forms: Any) -> dict[str, str]:
    fit = {}
    for kind in ("text/plain", *_METHODS):
        form = _without_metadata(forms.get(kind))
        form = base64.b64encode(form).decode() if isinstance(form, bytes) else form
        if isinstance(form, str) and len(form) <= _LARGEST:
            fit[kind] = form
    return fit


def _without_metadata(form: Any) -> Any:
    return form[0] if isinstance(form, tuple) else form
