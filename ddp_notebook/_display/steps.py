"""Each rank's step time, split into data, compute and waiting: a typical step, and the run from start to end."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, median

from ddp_notebook._display import trials
from ddp_notebook._display.blocks import Block, Image, Section, Text
from ddp_notebook._findings import count
from ddp_notebook._results.trial import Rank, StepTime, Trial

_FILLS = {"data": "#e8a33d", "compute": "#3b82e6", "waiting": "url(#hatch)"}
_GREY = "#7d8590"  # legible on light and dark pages
_BAR_X, _BAR_WIDTH, _RUN_X, _RUN_WIDTH, _TOP, _ROW = 84, 330, 450, 250, 44, 44
_COLUMNS = 50
_ALIKE = 0.25  # of a step: ranks whose work differs by less are not worth a remark


@dataclass(frozen=True)
class _StepRate:
    rank: Rank
    parts: tuple[float, ...]  # the median of each part, which a slow first step does not sway

    @property
    def work(self) -> float:
        return self.parts[0] + self.parts[1]


def section(trial: Trial) -> Section | None:
    paces = [
        _StepRate(rank, tuple(median(part) for part in zip(*map(_parts, rank.steps), strict=True)))
        for rank in trial.ranks
        if rank.steps
    ]
    if not paces:
        return None
    paces.sort(key=lambda pace: -pace.work)
    remark = _straggler(trial, paces)
    shown = paces if len(paces) <= trials.FEW_RANKS else [*paces[:5], paces[len(paces) // 2], *paces[-2:]]
    shown = sorted(shown, key=lambda pace: pace.rank.rank)
    description = "Step time. " + "; ".join(f"{trials.name(trial, [pace.rank])}: {_split(pace)}" for pace in shown)
    blocks: list[Block] = [Text(remark), Image(_plot(trial, shown), description)]
    if len(shown) < len(paces):
        blocks.append(Text(f"The busiest, the median and the idlest of {count(len(paces), 'rank')}.", "quiet"))
    return Section("Step time", blocks, open=bool(remark))


def _parts(step: StepTime) -> tuple[float, ...]:
    return tuple(max(0.0, part) if math.isfinite(part) else 0.0 for part in (step.data, step.compute, step.waiting))


def _time(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if 0.001 <= seconds < 0.9995 else f"{seconds:.3g} s" if seconds > 0.5 else "<1 ms"


def _split(pace: _StepRate) -> str:
    return " · ".join(f"{name} {_time(part)}" for name, part in zip(_FILLS, pace.parts, strict=True))


def _straggler(trial: Trial, paces: list[_StepRate]) -> str:
    slowest, *others = paces
    if not others or len(slowest.rank.steps) < 5:
        return ""
    data, compute, waiting = (median(pace.parts[part] for pace in others) for part in range(3))
    lag = slowest.work - data - compute
    if min(lag, waiting) <= max(0.01, _ALIKE * sum(slowest.parts)):
        return ""
    cause = "loading data" if slowest.parts[0] - data > slowest.parts[1] - compute else "computing"
    who = trials.name(trial, [slowest.rank]).capitalize()
    return f"{who} is the straggler: it works {_time(lag)} a step longer than the rest, mostly {cause}."


def _plot(trial: Trial, paces: list[_StepRate]) -> str:
    runs = [_condense(pace.rank.steps) for pace in paces]
    longest = max(sum(pace.parts) for pace in paces) or 1.0
    ceiling = min(2 * longest, max(sum(column) for run in runs for column in run)) or 1.0
    first, last = min(pace.rank.steps[0].step for pace in paces), max(pace.rank.steps[-1].step for pace in paces)
    shapes = [
        _label(_BAR_X, _TOP - 8, "median step"),
        _label(_RUN_X, _TOP - 8, f"steps {first:,} to {last:,}, up to {_time(ceiling)}"),
    ]
    for index, (name, fill) in enumerate(_FILLS.items()):
        shapes += [_box(_BAR_X + 90 * index, 4, 12, 12, fill), _label(_BAR_X + 90 * index + 17, 14, name)]
    for row, (pace, run) in enumerate(zip(paces, runs, strict=True)):
        top, left = _TOP + row * _ROW, float(_BAR_X)
        shapes += [_label(0, top + 14, trials.name(trial, [pace.rank])), _label(_BAR_X, top + 32, _split(pace))]
        for part, fill in zip(pace.parts, _FILLS.values(), strict=True):
            shapes.append(_box(left, top, part / longest * _BAR_WIDTH, 19, fill))
            left += part / longest * _BAR_WIDTH
        shapes += _run(run, ceiling, top)
    width, height = _RUN_X + _RUN_WIDTH, _TOP + len(paces) * _ROW
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="system-ui,sans-serif" font-size="11.5" fill="{_GREY}"><pattern id="hatch" width="4" height="4" '
        f'patternUnits="userSpaceOnUse" patternTransform="rotate(45)"><rect width="1.5" height="4"/></pattern>'
        f"{''.join(shapes)}</svg>"
    )


def _condense(steps: Sequence[StepTime]) -> list[list[float]]:
    each = math.ceil(len(steps) / _COLUMNS)
    chunks = (map(_parts, steps[start : start + each]) for start in range(0, len(steps), each))
    return [[fmean(part) for part in zip(*chunk, strict=True)] for chunk in chunks]


def _run(columns: list[list[float]], ceiling: float, top: int) -> list[str]:
    """A stacked outline for each part, tallest first, so that the lower ones are drawn over it."""
    height, width = _ROW - 10, _RUN_WIDTH / len(columns)
    shapes = []
    for parts, fill in reversed(list(enumerate(_FILLS.values(), 1))):
        levels = (top + height * (1 - min(1, sum(column[:parts]) / ceiling)) for column in columns)
        outline = "".join(f"V{level:.1f}h{width:.2f}" for level in levels)
        shapes.append(f'<path d="M{_RUN_X} {top + height}{outline}V{top + height}z" fill="{fill}"/>')
    return shapes


def _box(x: float, y: float, width: float, height: float, fill: str) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}"/>'


def _label(x: float, y: float, text: str) -> str:
    return f'<text x="{x}" y="{y}">{text.replace("<", "&lt;")}</text>'
