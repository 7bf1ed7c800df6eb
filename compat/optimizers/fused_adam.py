"""`FusedAdam`, on the kernel behind `torch.optim.AdamW(fused=True)`."""

from __future__ import annotations

import math

import torch
from torch.optim.optimizer import ParamsT

from .base import Batch, FusedOptimizer, refuse_amsgrad


class FusedAdam(FusedOptimizer):
    """AdamW with no decay by default, or Adam with `adam_w_mode=False`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        set_grad_none: bool = True,
        capturable: bool = False,
        master_weights: bool = False,
    ) -> None:
        refuse_amsgrad("FusedAdam", amsgrad)
        if capturable or master_weights:
            raise NotImplementedError(
                "ampmigrate.compat does not provide FusedAdam's capturable and master_weights. "
                "Use torch.optim.AdamW(fused=True, capturable=True) on float32 weights instead."
            )
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
        }
        super().__init__(params, defaults, set_grad_none)
        self.adam_w_mode = bool(adam_w_mode)

    def _update(self, batch: Batch) -> None:
        group = batch.group
        # After infinitely many steps, both corrections are 1.
        count = group["step"] if group["bias_correction"] else math.inf
        step = torch.full((), count, dtype=torch.float32, device=batch.weights[0].device)
        kernel = torch._fused_adamw_ if self.adam_w_mode else torch._fused_adam_
        kernel(
            batch.weights,
            batch.grads,
            self._buffers(batch, "exp_avg"),
            self._buffers(batch, "exp_avg_sq"),
            [],
            [step] * len(batch.weights),
            lr=float(group["lr"]),
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
        )
