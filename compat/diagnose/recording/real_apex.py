"""Makes NVIDIA's Apex report its loss scaling and skipped steps, as the shim does."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor

from ..._patching import wrap
from .. import events
from ..importing import after_import
from ..isolation import journal


def report_events() -> None:
    after_import("apex.amp", _patch)


def _patch() -> None:
    amp = sys.modules["apex.amp"]
    if amp.__name__ == "apex.amp" and hasattr(amp, "scale_loss"):
        wrap(ExitStack(), amp, "scale_loss", _scale_loss)


@contextmanager
def _scale_loss(
    original: Any, loss: Tensor, optimizers: Any, loss_id: int = 0, *args: Any, **kwargs: Any
) -> Iterator[Tensor]:
    journal.write("real_amp", where=journal.project_line())
    state = sys.modules["apex.amp._amp_state"]._amp_state
    listed = optimizers if isinstance(optimizers, list | tuple) else [optimizers]
    steps = [vars(optimizer).get("step") for optimizer in listed]
    with original(loss, optimizers, loss_id, *args, **kwargs) as scaled:
        if scaled is not loss:
            events.loss_scaled(loss, scaled, state.loss_scalers[loss_id].loss_scale())
        yield scaled
    for optimizer, step in zip(listed, steps, strict=True):
        # After an overflow Apex swaps `step` for a stub, which puts the real one back.
        if vars(optimizer).get("step") is not step:
            _report_skip(optimizer)


def _report_skip(optimizer: Any) -> None:
    stub = optimizer.step

    def step(*args: Any, **kwargs: Any) -> Any:
        return events.run_step(events.Step(optimizer, skipped=True), lambda: stub(*args, **kwargs))

    optimizer.step = step
