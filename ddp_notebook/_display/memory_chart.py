"""An estimate's memory from one allocation to the next, stacked by part, against the GPU's limit."""

import itertools
from collections.abc import Iterator
from html import escape

from ddp_notebook._display.blocks import Image
from ddp_notebook._display.curves import CHARACTER, GREY, RED, svg_of
from ddp_notebook._display.wording import clip
from ddp_notebook._results.estimate import PARTS, Estimate, Stretch, gib

# From the bottom up, so that what changes most lies on top. Each is legible on light and dark pages.
_COLOURS = {
    "parameters": "#3b82e6",
    "optimizer": "#9a6fd8",
    "gradients": "#1a9ca6",
    "other": "#9aa1ab",
    "activations": "#e8973a",
}
_MOMENTS = {"forward": "forward", "backward": "backward", "step": "optimizer"}
_LEFT, _TOP, _WIDTH, _HEIGHT, _GAP, _SETUP = 70, 46, 640, 190, 14, 70
_FARTHEST_LIMIT = 3  # times the peak; one beyond it would flatten the picture


def image(estimate: Estimate) -> Image | None:
    stretches = [each for each in estimate._timeline if each.points]
    if not stretches or not estimate.peak:
        return None
    room = estimate.room if estimate.room and estimate.room <= _FARTHEST_LIMIT * estimate.peak else None
    top = 1.08 * max(estimate.peak, room or 0)
    shapes, left = list(_legend()), float(_LEFT)
    narrow = [each for each in stretches if each.title == "setup" and stretches[1:]]
    wide = (_WIDTH - _SETUP * len(narrow) - _GAP * (len(stretches) - 1)) / (len(stretches) - len(narrow) or 1)
    for stretch in stretches:
        width = _SETUP if stretch in narrow else wide
        shapes += _panel(stretch, left, width, top)
        left += width + _GAP
    peak = _y(estimate.peak, top)
    shapes += [
        f'<path d="M{_LEFT} {peak:.1f}h{_WIDTH}" stroke="{GREY}" stroke-width=".8" stroke-dasharray="2 3"/>',
        f'<text x="{_LEFT - 6}" y="{peak + 4:.1f}" text-anchor="end">{gib(estimate.peak)}</text>',
        f'<text x="{_LEFT - 6}" y="{_TOP + _HEIGHT + 4}" text-anchor="end">0</text>',
    ]
    name = clip(estimate.gpu, 14)
    if room:
        limit, edge = _y(room, top), _LEFT + _WIDTH + 6
        shapes += [
            f'<path d="M{_LEFT} {limit:.1f}h{_WIDTH}" stroke="{RED}" stroke-width="1.8"/>',
            f'<text x="{edge}" y="{limit - 2:.1f}" fill="{RED}">{escape(name)}</text>',
            f'<text x="{edge}" y="{limit + 11:.1f}" fill="{RED}">{gib(room)}</text>',
        ]
    width = _LEFT + _WIDTH + 10 + (round(max(len(name), 9) * CHARACTER) if room else 0)
    against = f", against a limit of {gib(estimate.room)}" if estimate.room else ""
    told = f"The memory of rank {estimate.rank} by part, which peaks at {gib(estimate.peak)}{against}."
    return Image(svg_of(shapes, width, _TOP + _HEIGHT + 22), told)


def _legend() -> Iterator[str]:
    left = float(_LEFT)
    for part, colour in _COLOURS.items():
        yield f'<path d="M{left:.0f} 5h10v10h-10z" fill="{colour}"/><text x="{left + 15:.0f}" y="14">{part}</text>'
        left += 34 + len(part) * CHARACTER


def _panel(stretch: Stretch, left: float, width: float, top: float) -> Iterator[str]:
    each, bottom = width / len(stretch.points), _TOP + _HEIGHT
    order = [PARTS.index(part) for part in _COLOURS]
    stacks = [list(itertools.accumulate(sum(point[n : n + 1]) for n in order)) for point in stretch.points]
    for level, colour in reversed(list(enumerate(_COLOURS.values()))):
        edge = "".join(f"V{_y(stack[level], top):.1f}H{left + each * n:.1f}" for n, stack in enumerate(stacks, 1))
        yield f'<path d="M{left:.1f} {bottom}{edge}V{bottom}z" fill="{colour}" shape-rendering="crispEdges"/>'
    yield f'<text x="{left:.1f}" y="{_TOP - 6}">{escape(clip(stretch.title, 20))}</text>'
    for moment, points in itertools.groupby(stretch.moments):
        length, name = each * len(list(points)), _MOMENTS.get(moment, "")
        if name:
            yield f'<path d="M{left + 1:.1f} {bottom + 4}h{max(length - 2, 1):.1f}" stroke="{GREY}"/>'
        if name and length > len(name) * CHARACTER:
            yield f'<text x="{left + length / 2:.1f}" y="{bottom + 17}" text-anchor="middle">{name}</text>'
        left += length


def _y(size: float, top: float) -> float:
    return _TOP + _HEIGHT * (1 - size / top)
