"""Two runs' losses and gradient norms, side by side, with the step at which they part."""

import math
from collections.abc import Sequence

from ddp_notebook._display.blocks import Image
from ddp_notebook._results.comparison import Comparison

_STROKES = (
    'stroke="#3b82e6" stroke-width="3.5" opacity=".6"',
    'stroke="#d9822b" stroke-width="1.6" stroke-dasharray="5 3"',
)
_GREY, _RED = "#7d8590", "#e5534b"  # legible on light and dark pages
_LEFT, _TOP, _WIDTH, _HEIGHT, _PANEL = 56, 44, 280, 120, 356


def image(comparison: Comparison) -> Image | None:
    points, first = comparison._points, comparison.first_difference
    if not points:
        return None
    names = ("unbroken", "resumed") if "unbroken" in comparison.trials else ("one process", "the ranks")
    shapes = []
    for index, (name, stroke) in enumerate(zip(names, _STROKES, strict=True)):
        left = _LEFT + 130 * index
        shapes += [f'<path d="M{left} 10h26" {stroke}/>', f'<text x="{left + 32}" y="14">{name}</text>']
    steps, mark = [point.step for point in points], first.step if first else None
    shapes += _panel(_LEFT, "loss", steps, [point.losses for point in points], mark)
    shapes += _panel(_LEFT + _PANEL, "gradient norm", steps, [point.norms for point in points], mark)
    width, height = 2 * _PANEL, _TOP + _HEIGHT + 22
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="system-ui,sans-serif" font-size="11.5" fill="{_GREY}">{"".join(shapes)}</svg>'
    )
    told = f"They part in step {mark}." if mark else "They agree."
    return Image(svg, f"The loss and the gradient norm of {' and '.join(names)}, up to step {steps[-1]}. {told}")


def _panel(
    left: int, title: str, steps: Sequence[int], pairs: Sequence[tuple[float, float]], mark: int | None
) -> list[str]:
    finite = [value for pair in pairs for value in pair if math.isfinite(value)] or [0.0]
    low, high, bottom = min(finite), max(finite), _TOP + _HEIGHT

    def x(step: int) -> float:
        return left + 6 + (_WIDTH - 12) * (step - steps[0]) / max(steps[-1] - steps[0], 1)

    def y(value: float) -> float:
        return bottom - 5 - (_HEIGHT - 10) * ((value - low) / (high - low) if high > low else 0.5)

    shapes = [
        f'<path d="M{left} {_TOP}V{bottom}h{_WIDTH}" fill="none" stroke="{_GREY}" stroke-width=".7"/>',
        f'<text x="{left}" y="{_TOP - 8}">{title}</text>',
        *(f'<text x="{left - 5}" y="{y(end) + 4:.1f}" text-anchor="end">{end:.3g}</text>' for end in {low, high}),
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
            f'<path d="M{x(mark):.1f} {_TOP}V{bottom}" stroke="{_RED}" stroke-dasharray="2 2"/>',
            f'<text x="{left + _WIDTH}" y="{_TOP - 8}" text-anchor="end" fill="{_RED}">they part in step {mark}</text>',
        ]
    return shapes
