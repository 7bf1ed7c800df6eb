"""`FusedNovoGrad`, on foreach ops."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .base import (
    Batch,
    FusedOptimizer,
    accumulate_momentum,
    bias_corrections,
    norms,
    refuse_amsgrad,
)


class FusedNovoGrad(FusedOptimizer):
    """NovoGrad: momentum, divided by a running norm of each tensor's gradient."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        reg_inside_moment: bool = False,
        grad_averaging: bool = True,
        norm_type: int = 2,
        init_zero: bool = False,
        set_grad_none: bool = True,
    ) -> None:
        refuse_amsgrad("FusedNovoGrad", amsgrad)
        if norm_type not in (0, 2):
            raise RuntimeError(f"FusedNovoGrad takes norm_type 2 (L2) or 0 (max), not {norm_type}")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "grad_averaging": grad_averaging,
            "norm_type": norm_type,
            "init_zero": init_zero,
        }
        super().__init__(params, defaults, set_grad_none)
        self.reg_inside_moment = bool(reg_inside_moment)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # Apex kept the norms in the group: one vector for half parameters, one for float ones.
        for group, saved_group in zip(self.param_groups, state_dict["param_groups"], strict=True):
            if "exp_avg_sq" not in group:
                continue
            half, single = (iter(vector) for vector in group.pop("exp_avg_sq"))
            for param, key in zip(group["params"], saved_group["params"], strict=True):
                if saved := state_dict["state"].get(key):
                    vector = half if saved["exp_avg"].dtype == torch.float16 else single
                    self.state[param]["grad_norm"] = next(vector).to(param.device, copy=True)

    def _update(self, batch: Batch) -> None:
        group, weights = batch.group, batch.weights
        lr, decay = float(group["lr"]), group["weight_decay"]
        correction1, correction2 = bias_corrections(group)
        denominators = (self._running_norms(batch) / math.sqrt(correction2) + group["eps"]).unbind()
        averages = self._buffers(batch, "exp_avg")
        if self.reg_inside_moment:
            grads = list(torch._foreach_div(batch.grads, denominators))
            torch._foreach_add_(grads, weights, alpha=decay)
            accumulate_momentum(group, averages, grads)
            updates = averages
        else:
            accumulate_momentum(group, averages, batch.grads)
            updates = list(torch._foreach_div(averages, denominators))
            torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, updates, alpha=-lr / correction1)

    def _running_norms(self, batch: Batch) -> torch.Tensor:
        group = batch.group
        beta2, is_l2 = group["betas"][1], group["norm_type"] == 2
        current = norms(batch.grads, 2 if is_l2 else math.inf)
        if self._has_started(batch.params[0]):
            known = [self.state[param]["grad_norm"] for param in batch.params]
            previous = torch.stack(known).to(current)
        else:
            previous = torch.zeros_like(current) if group["init_zero"] else current
        if is_l2:
            running = current.square().lerp(previous.square(), beta2).sqrt()
        else:
            running = current.lerp(previous, beta2)
        for param, norm in zip(batch.params, running.unbind(), strict=True):
            self.state[param]["grad_norm"] = norm
        return running
