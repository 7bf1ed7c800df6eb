"""The optimizer proxy of the old API."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from ._backward import scaled_backward
from ._optimizer import attach, stash_of
from .scaler import LossScaler


class OptimWrapper:
    """Has a dynamic scaler for each loss of a step, in the order of the `scale_loss` calls."""

    def __init__(self, optimizer: Any, num_loss: int, enabled: bool) -> None:
        self._optimizer = optimizer
        self._enabled = enabled
        self._loss_scaler = [LossScaler("dynamic") for _ in range(num_loss)]
        self._loss_idx = 0
        if enabled and not hasattr(optimizer, "_amp_stash"):
            attach(optimizer, master_weights=False)

    def scale_loss(self, loss: Tensor) -> AbstractContextManager[Tensor]:
        if not self._enabled:
            return nullcontext(loss)
        # Under accumulation the losses come round again before the step.
        loss_id = self._loss_idx % len(self._loss_scaler)
        self._loss_idx += 1
        stashes = [stash_of(self._optimizer)]
        return scaled_backward(loss, stashes, self._loss_scaler[loss_id], loss_id)

    def step(self, *args: Any, **kwargs: Any) -> Any:
        self._loss_idx = 0
        return self._optimizer.step(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name == "_optimizer":  # Absent while a copy is being built.
            raise AttributeError(name)
        return getattr(self._optimizer, name)
