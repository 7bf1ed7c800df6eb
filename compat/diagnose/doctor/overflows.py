"""Tells a loss scale that is finding its level from one that collapses."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ..events import Step
from .non_finite import Taint
from .report import Finding, Origin
from .sites import Sites

_LONGEST_STREAK = 30  # From its start at 65536, a dynamic scale falls below 1 in 17.
_REPEATS = 4  # of a fault that no scale can cure


class Overflows:
    def __init__(self, report: Callable[[Finding], None], sites: Sites) -> None:
        self._report = report
        self._sites = sites
        self._streaks: dict[int, int] = {}  # skipped steps in a row, by optimizer
        self._incurable = 0
        self._taint: Taint | None = None
        self._first_scale = 0.0
        self._scale = 1.0

    @property
    def streak(self) -> int:
        return max(self._streaks.values(), default=0)

    def loss_scaled(self, scale: float) -> None:
        self._scale = scale
        self._first_scale = self._first_scale or scale

    def before_step(self, taint_of_gradients: Taint | None) -> None:
        self._taint = taint_of_gradients

    def after_step(self, step: Step) -> None:
        key = id(step.optimizer)
        if not step.skipped:
            if self._streaks.pop(key, 0):
                self._incurable = 0
            return
        streak = self._streaks[key] = self._streaks.get(key, 0) + 1
        taint = self._taint
        self._incurable = self._incurable + 1 if taint and not taint.cause.is_overflow else 0
        if self._scale > 1 and streak < _LONGEST_STREAK and self._incurable < _REPEATS:
            return
        message = f"The loss scale fell from {self._first_scale:g} to {self._scale:g}"
        if self._scale >= self._first_scale:
            message = f"The loss scale is {self._scale:g}"
        message += f", and the gradients are still not finite ({streak} in a row)."
        if taint is not None:
            message = f"{message} {taint.finding.message}"
            self._report(replace(taint.finding, kind="scale-collapse", message=message))
        else:
            fix = (
                "No op of this process made the inf. Look at other ranks, and at compiled kernels."
            )
            self._report(Finding("scale-collapse", message, Origin(None, self._sites.here()), fix))
