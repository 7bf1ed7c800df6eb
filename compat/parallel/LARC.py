"""Layer-wise adaptive rate control, around any optimizer."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


class LARC:
    """Rescales each gradient by the ratio of its weight's norm to its own, then steps `optim`.

    There is no `__getattr__` on purpose. Through one, `GradScaler` would take the wrapper for a
    fused optimizer that unscales by itself, and nobody would unscale.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        trust_coefficient: float = 0.02,
        clip: bool = True,
        eps: float = 1e-8,
    ) -> None:
        self.optim = optimizer
        self.trust_coefficient = trust_coefficient
        self.clip = clip
        self.eps = eps

    def __repr__(self) -> str:
        return f"LARC({self.optim!r})"

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return self.optim.state

    @property
    def defaults(self) -> dict[str, Any]:
        return self.optim.defaults

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optim.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optim.param_groups = groups

    def state_dict(self) -> dict[str, Any]:
        return self.optim.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.optim.load_state_dict(state_dict)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.optim.zero_grad(*args, **kwargs)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        self.optim.add_param_group(param_group)

    def step(self) -> None:
        for group in self.param_groups:
            batches: dict[object, list[Tensor]] = defaultdict(list)
            for param in group["params"]:
                if param.grad is not None:
                    batches[param.device, param.dtype].append(param)
            for params in batches.values():
                self._adapt(params, group["lr"], group.get("weight_decay", 0))
        # The decay is in the gradients now.
        decays = [
            (each, each["weight_decay"]) for each in self.param_groups if "weight_decay" in each
        ]
        try:
            for group, _ in decays:
                group["weight_decay"] = 0
            self.optim.step()
        finally:
            for group, decay in decays:
                group["weight_decay"] = decay

    @torch.no_grad()
    def _adapt(self, params: list[Tensor], lr: float, decay: float) -> None:
        grads = [param.grad for param in params if param.grad is not None]
        param_norms, grad_norms = _norms(params), _norms(grads)
        rates = self.trust_coefficient * param_norms / (grad_norms + decay * param_norms + self.eps)
        if self.clip:
            rates = (rates / lr).clamp(max=1)
        # A tensor with a zero norm gets neither rate nor decay. Masks avoid a sync per tensor.
        adapted = (param_norms != 0) & (grad_norms != 0)
        if decay:
            torch._foreach_addcmul_(grads, params, adapted.to(grads[0].dtype).unbind(), decay)
        torch._foreach_mul_(grads, torch.where(adapted, rates, 1.0).unbind())


def _norms(tensors: list[Tensor]) -> Tensor:
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(tensors, 2, dtype=dtype))
