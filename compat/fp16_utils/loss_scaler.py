"""Loss scalers for loops that unscale and skip steps by hand."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor


class LossScaler:
    """A static scale, which never reports an overflow."""

    def __init__(self, scale: float = 1) -> None:
        self.cur_scale = scale

    @property
    def loss_scale(self) -> float:
        return self.cur_scale

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return False

    def update_scale(self, overflow: bool) -> None:
        """A static scale stays as it is."""

    def scale_gradient(
        self, module: object, grad_in: Iterable[Tensor], grad_out: object
    ) -> tuple[Tensor, ...]:
        return tuple(grad * self.loss_scale for grad in grad_in)

    def backward(self, loss: Tensor, retain_graph: bool = False) -> None:
        torch.autograd.backward(loss * self.loss_scale, retain_graph=retain_graph)


class DynamicLossScaler(LossScaler):
    """Shrinks on an overflow, down to 1, and grows after `scale_window` updates without one."""

    def __init__(
        self, init_scale: float = 2**32, scale_factor: float = 2.0, scale_window: int = 1000
    ) -> None:
        super().__init__(init_scale)
        self.scale_factor = scale_factor
        self.scale_window = scale_window
        self.cur_iter = 0
        self.last_overflow_iter = -1

    def has_overflow(self, params: Iterable[Tensor]) -> bool:
        return any_not_finite([param.grad for param in params if param.grad is not None])

    def update_scale(self, overflow: bool) -> None:
        if overflow:
            self.last_overflow_iter = self.cur_iter
            self.cur_scale = max(1, self.cur_scale / self.scale_factor)
        elif (self.cur_iter - self.last_overflow_iter) % self.scale_window == 0:
            self.cur_scale *= self.scale_factor
        self.cur_iter += 1


def any_not_finite(grads: list[Tensor]) -> bool:
    """Looks for an inf or a NaN, with one host sync."""
    dense = [grad._values() if grad.is_sparse else grad for grad in grads]
    dense = [grad for grad in dense if grad.numel()]
    if not dense:
        return False
    peaks = torch._foreach_norm(dense, torch.inf)
    return not torch.stack([peak.to(peaks[0].device) for peak in peaks]).isfinite().all()
