"""Tells listeners of loss scaling and optimizer steps, with `GradScaler`, the shim or neither."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._patching import wrap


@dataclass
class Step:
    """One attempt to step. Where optimizers wrap each other, only the outermost is one."""

    optimizer: Any
    scaler: Any = None  # the enabled GradScaler that it goes through
    skipped: bool = False  # after an overflow; known only in `after_step`

    def params(self) -> list[Tensor]:
        return [param for group in self.optimizer.param_groups for param in group["params"]]


class Listener:
    """`scaler` is an enabled `GradScaler`, or None on the shim."""

    def loss_scaled(self, loss: Tensor, scaled: Tensor, scale: float, scaler: Any) -> None:
        pass

    def before_unscale(self, scaler: Any, optimizer: Any) -> None:
        pass

    def before_step(self, step: Step) -> None:
        pass

    def after_step(self, step: Step) -> None:
        pass

    def scale_updated(self, scaler: Any) -> None:
        pass


_listeners: list[Listener] = []
_patches = ExitStack()
# The step in progress, and the frame that runs it: a hook never hears of a step that raised.
_current: tuple[Step, FrameType] | None = None


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    if not _listeners:
        _patch_torch()
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
        if not _listeners:
            _patches.close()


def current_step() -> Step | None:
    frame: FrameType | None = sys._getframe()
    while _current is not None and frame is not None:
        if frame is _current[1]:
            return _current[0]
        frame = frame.f_back
    return None


def loss_scaled(loss: Tensor, scaled: Tensor, scale: float, scaler: Any = None) -> None:
    for listener in _listeners:
        listener.loss_scaled(loss, scaled, scale, scaler)


def run_step(step: Step, body: Callable[[], Any]) -> Any:
    """Return `body()`, which takes or skips `step` and may set `step.skipped`."""
    if not _listeners:
        return body()
    frame = sys._getframe()
    outermost = _begin(step, frame)
    result = body()
    outermost.skipped |= step.skipped
    outermost.scaler = outermost.scaler or step.scaler
    _end(frame)
    return result


def _begin(step: Step, frame: FrameType) -> Step:
    global _current
    if outer := current_step():
        return outer
    _current = step, frame
    for listener in _listeners:
        listener.before_step(step)
    return step


def _end(frame: FrameType) -> None:
    global _current
    if _current is not None and _current[1] is frame:
        step, _current = _current[0], None
        for listener in _listeners:
            listener.after_step(step)


def _patch_torch() -> None:
    def before(optimizer: Any, args: object, kwargs: object) -> None:
        _begin(Step(optimizer), sys._getframe(1))

    def after(optimizer: Any, args: object, kwargs: object) -> None:
        _end(sys._getframe(1))

    _patches.enter_context(register_optimizer_step_pre_hook(before))
    _patches.enter_context(register_optimizer_step_post_hook(after))
    wrappers = {"scale": _scale, "unscale_": _unscale, "step": _step, "update": _update}
    for name, around in wrappers.items():
        wrap(_patches, torch.amp.GradScaler, name, around)


def _scale(original: Callable[..., Any], scaler: Any, outputs: Any) -> Any:
    scaled = original(scaler, outputs)
    if scaler.is_enabled() and isinstance(outputs, Tensor | list | tuple):
        pairs = (
            [(outputs, scaled)]
            if isinstance(outputs, Tensor)
            else zip(outputs, scaled, strict=True)
        )
        for loss, each in pairs:
            if isinstance(loss, Tensor):
                loss_scaled(loss, each, scaler._scale.item(), scaler)
    return scaled


def _unscale(original: Callable[..., Any], scaler: Any, optimizer: Any) -> Any:
    if scaler.is_enabled():
        for listener in _listeners:
            listener.before_unscale(scaler, optimizer)
    return original(scaler, optimizer)


def _step(
    original: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    step = Step(optimizer, scaler if scaler.is_enabled() else None)

    def body() -> Any:
        result = original(scaler, optimizer, *args, **kwargs)
        if step.scaler is not None:
            overflows = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
            step.skipped |= any(flag.item() for flag in overflows.values())
        return result

    return run_step(step, body)


def _update(original: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> None:
    original(scaler, *args, **kwargs)
    if scaler.is_enabled():
        for listener in _listeners:
            listener.scale_updated(scaler)
