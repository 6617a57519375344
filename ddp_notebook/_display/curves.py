"""Two runs' losses and gradient norms, side by side, with the step at which they part."""

import math
from collections.abc import Sequence

from ddp_notebook._display.blocks import Image
from ddp_notebook._results.comparison import Comparison

_STROKES = (
    'stroke="#3b82e6" stroke-width="3.5" opacity=".6"',
    'stroke="#d9822b" stroke-width="1.6" stroke-dasharray="5 3"',
)
GREY, RED = "#7d8590", "#e5534b"  # legible on light and dark pages
_TOP, _WIDTH, _HEIGHT, _GAP = 44, 270, 120, 16
# The browser picks the font, and only monospaced ones agree on their widths.
_FONT, _SIZE, CHARACTER = "Menlo,Consolas,'DejaVu Sans Mono',monospace", 11, 6.8

Pairs = Sequence[tuple[float, float]]


def image(comparison: Comparison) -> Image | None:
    points, first = comparison._points, comparison.first_difference
    if not points:
        return None
    names = ("unbroken", "resumed") if "unbroken" in comparison.trials else ("one process", "the ranks")
    shapes = []
    for index, (name, stroke) in enumerate(zip(names, _STROKES, strict=True)):
        left = 2 + 130 * index
        shapes += [f'<path d="M{left} 10h26" {stroke}/>', f'<text x="{left + 32}" y="14">{name}</text>']
    steps, mark, width = [point.step for point in points], first.step if first else None, 0
    for title, pairs in (
        ("loss", [each.losses for each in points]),
        ("gradient norm", [each.norms for each in points]),
    ):
        ticks = _ticks(pairs)
        left = width + math.ceil(max(map(len, ticks.values())) * CHARACTER) + 7
        shapes += _panel(left, title, steps, pairs, ticks, mark)
        width = left + _WIDTH + _GAP
    svg = svg_of(shapes, width, _TOP + _HEIGHT + 22)
    told = f"They part in step {mark}." if mark else "They agree."
    return Image(svg, f"The loss and the gradient norm of {' and '.join(names)}, up to step {steps[-1]}. {told}")


def svg_of(shapes: Sequence[str], width: int, height: int) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="{_FONT}" font-size="{_SIZE}" fill="{GREY}">{"".join(shapes)}</svg>'
    )


def _ticks(pairs: Pairs) -> dict[float, str]:
    """The axis's ends, with digits enough to tell them apart. A range that is only rounding is drawn as one value."""
    finite = [value for pair in pairs for value in pair if math.isfinite(value)] or [0.0]
    for digits in range(3, 6):
        ticks = {end: f"{end:.{digits}g}" for end in (min(finite), max(finite))}
        if len(set(ticks.values())) == 2:
            return ticks
    return {finite[0]: f"{finite[0]:.3g}"}


def _panel(
    left: int, title: str, steps: Sequence[int], pairs: Pairs, ticks: dict[float, str], mark: int | None
) -> list[str]:
    low, high, bottom = min(ticks), max(ticks), _TOP + _HEIGHT

    def x(step: int) -> float:
        return left + 6 + (_WIDTH - 12) * (step - steps[0]) / max(steps[-1] - steps[0], 1)

    def y(value: float) -> float:
        return bottom - 5 - (_HEIGHT - 10) * ((value - low) / (high - low) if high > low else 0.5)

    shapes = [
        f'<path d="M{left} {_TOP}V{bottom}h{_WIDTH}" fill="none" stroke="{GREY}" stroke-width=".7"/>',
        f'<text x="{left}" y="{_TOP - 8}">{title}</text>',
        *(f'<text x="{left - 5}" y="{y(end) + 4:.1f}" text-anchor="end">{ticks[end]}</text>' for end in ticks),
        f'<text x="{left}" y="{bottom + 15}">step {steps[0]}</text>',
        f'<text x="{left + _WIDTH}" y="{bottom + 15}" text-anchor="end">{steps[-1]}</text>',
    ]
    for run, stroke in enumerate(_STROKES):
        line = [
            f"{x(s):.1f} {y(pair[run]):.1f}" for s, pair in zip(steps, pairs, strict=True) if math.isfinite(pair[run])
        ]
        if line:
            shapes.append(f'<path d="M{"L".join(line)}h.1" fill="none" stroke-linecap="round" {stroke}/>')
    if mark is not None:
        shapes += [
            f'<path d="M{x(mark):.1f} {_TOP}V{bottom}" stroke="{RED}" stroke-dasharray="2 2"/>',
            f'<text x="{left + _WIDTH}" y="{_TOP - 8}" text-anchor="end" fill="{RED}">differ from step {mark}</text>',
        ]
    return shapes
