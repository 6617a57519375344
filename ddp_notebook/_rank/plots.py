"""Matplotlib's backend in a live rank. Only matplotlib imports it."""

from matplotlib.backends.backend_agg import FigureCanvasAgg as FigureCanvas

from ddp_notebook._rank import showing

__all__ = ["FigureCanvas", "show"]


def show(*_: object, **__: object) -> None:
    showing.flush_figures()
