"""Prints estimates beside published figures. Words on the command line pick the rows whose titles hold one of them."""

import sys
from typing import NamedTuple

import ddp_notebook as dn

UNITS = {"MiB": 2**20, "GiB": 2**30, "GB": 10**9}


class Figure(NamedTuple):
    title: str
    published: float
    unit: str
    metric: str  # "peak" or "reserved"
    ranks: int
    kwargs: dict
    args: tuple = ()


def show(target, figures, gpu):
    for figure in figures:
        if sys.argv[1:] and not any(word in figure.title for word in sys.argv[1:]):
            continue
        shape = {"nprocs": min(figure.ranks, 8), "nnodes": max(figure.ranks // 8, 1)}
        result = dn.estimate(target, figure.args, figure.kwargs, gpu=gpu, timeout=900, **shape)
        estimated = getattr(result, figure.metric) / UNITS[figure.unit]
        print(
            f"{figure.title}: published {figure.published:,} {figure.unit}, {figure.metric} {estimated:,.2f} "
            f"({estimated / figure.published - 1:+.1%})",
            flush=True,
        )
        if not result.ok:
            print(result, flush=True)
