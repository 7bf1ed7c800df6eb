"""Draws both versions' curves as SVG."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from html import escape

from ..report.display import neutralise
from .records import Step
from .reports import shown_rows
from .verdicts import Row, Verdict

_WIDTH, _LEFT, _RIGHT = 760, 70, 740
_HEADER, _PANEL, _PLOT = 96, 170, 115
_ORIGINAL = 'stroke="#0072b2" stroke-width="3.5"'
_MIGRATED = 'stroke="#e69f00" stroke-width="2" stroke-dasharray="6 3"'
_LOGARITHMIC_RANGE = 50

_Measure = Callable[[Step], float | None]
_PANELS: dict[str, _Measure] = {
    "Loss": lambda step: step.loss,
    "Gradient norm": lambda step: None if step.skipped else step.gradient_norm,
    "Weight change": lambda step: None if step.skipped else step.change_norm,
}


def render_svg(verdict: Verdict) -> str:
    rows = shown_rows(verdict)
    optimizers = sorted({row.original.optimizer for row in rows})
    heading = textwrap.wrap(neutralise(verdict.message), 100, max_lines=2)
    parts = [_text(_LEFT, 24 + 17 * i, line, 'font-size="13"') for i, line in enumerate(heading)]
    for x, name, style in ((_LEFT, "original", _ORIGINAL), (_LEFT + 110, "migrated", _MIGRATED)):
        parts += [f'<path d="M{x} 60h30" {style}/>', _text(x + 36, 64, name)]
    top = _HEADER
    for optimizer in optimizers:
        own = [row for row in rows if row.original.optimizer == optimizer]
        for name, measure in _PANELS.items():
            title = f"{name}, optimizer {optimizer}" if len(optimizers) > 1 else name
            marked = verdict.divergence.step if verdict.divergence else None
            parts += _panel(title, own, measure, top, len(rows), marked)
            top += _PANEL
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{top}"'
        f' viewBox="0 0 {_WIDTH} {top}" font-family="sans-serif" font-size="11" role="img">\n'
        f"<title>{escape(neutralise(verdict.message))}</title>\n"
        '<rect width="100%" height="100%" fill="white"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


@dataclass
class _Axis:
    low: float
    high: float
    logarithmic: bool

    @classmethod
    def spanning(cls, values: list[float]) -> _Axis:
        low, high = min(values, default=0), max(values, default=1)
        if low > 0 and high > _LOGARITHMIC_RANGE * low:
            return cls(math.log(low), math.log(high), True)
        margin = (high - low or abs(high) or 1) * 0.05
        return cls(low - margin if low < 0 else max(0, low - margin), high + margin, False)

    def share(self, value: float) -> float:
        return ((math.log(value) if self.logarithmic else value) - self.low) / (
            self.high - self.low
        )

    def value(self, share: float) -> float:
        value = self.low + share * (self.high - self.low)
        return math.exp(value) if self.logarithmic else value


def _panel(
    title: str, rows: list[Row], measure: _Measure, top: int, steps: int, marked: int | None
) -> Iterator[str]:
    def points(chosen: list[Step]) -> list[tuple[int, float]]:
        pairs = zip((row.number for row in rows), map(measure, chosen), strict=True)
        return [(n, value) for n, value in pairs if value is not None and math.isfinite(value)]

    def x_of(step: int) -> float:
        return round(_LEFT + (_RIGHT - _LEFT) * (step - 0.5) / steps, 1)

    def y_of(share: float) -> float:
        return round(top + _PLOT * (1 - share), 1)

    curves = {
        _ORIGINAL: points([row.original for row in rows]),
        _MIGRATED: points([row.migrated for row in rows]),
    }
    axis = _Axis.spanning([value for curve in curves.values() for _, value in curve])
    yield _text(
        _LEFT, top - 8, f"{title} (log scale)" if axis.logarithmic else title, 'font-weight="bold"'
    )
    for share in (0, 0.5, 1):
        yield f'<path d="M{_LEFT} {y_of(share)}H{_RIGHT}" stroke="#ddd"/>'
        yield _text(_LEFT - 6, y_of(share) + 4, f"{axis.value(share):.3g}", 'text-anchor="end"')
    yield _text(_LEFT - 6, top + _PLOT + 18, "step", 'text-anchor="end"')
    for step in range(1, steps + 1, math.ceil(steps / 20)):
        yield _text(x_of(step), top + _PLOT + 18, str(step), 'text-anchor="middle"')
    if marked is not None and marked <= steps:
        yield f'<path d="M{x_of(marked)} {top}v{_PLOT}" stroke="#c00"/>'
    for style, curve in curves.items():
        places = [(x_of(step), y_of(axis.share(value))) for step, value in curve]
        joined = " ".join(f"{x},{y}" for x, y in places)
        yield f'<polyline points="{joined}" fill="none" {style}/>'
        if len(places) == 1:
            yield f'<circle cx="{places[0][0]}" cy="{places[0][1]}" r="3" fill="none" {style}/>'


def _text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{escape(content)}</text>'
