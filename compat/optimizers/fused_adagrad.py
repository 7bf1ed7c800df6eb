"""`FusedAdagrad`, on foreach ops."""

from __future__ import annotations

import torch
from torch.optim.optimizer import ParamsT

from .base import Batch, FusedOptimizer


class FusedAdagrad(FusedOptimizer):
    """Adagrad, with decoupled weight decay if `adagrad_w_mode`."""

    _counts_steps = False

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        eps: float = 1e-10,
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
        adagrad_w_mode: bool = False,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "eps": eps, "weight_decay": weight_decay}, set_grad_none
        )
        self.adagrad_w_mode = bool(adagrad_w_mode)

    def _update(self, batch: Batch) -> None:
        lr, decay, grads = float(batch.group["lr"]), batch.group["weight_decay"], batch.grads
        if decay and self.adagrad_w_mode:
            torch._foreach_mul_(batch.weights, 1 - lr * decay)
        elif decay:
            grads = list(torch._foreach_add(grads, batch.weights, alpha=decay))
        sums = self._buffers(batch, "sum")
        torch._foreach_addcmul_(sums, grads, grads)
        denominators = torch._foreach_sqrt(sums)
        torch._foreach_add_(denominators, batch.group["eps"])
        torch._foreach_addcdiv_(batch.weights, grads, denominators, -lr)
