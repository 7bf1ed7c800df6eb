"""`FP16_Optimizer`: float32 master weights and loss scaling for a model cast to half by hand."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NoReturn

import torch
from torch import Tensor

from ..amp.scaler import LossScaler
from ..diagnose import events
from .fp16util import clip_grad_norm, master_params_to_model_params, model_grads_to_master_grads
from .loss_scaler import any_not_finite


class FP16_Optimizer:
    """Wraps an optimizer. Call `backward(loss)` on this in place of `loss.backward()`."""

    def __init__(
        self,
        init_optimizer: torch.optim.Optimizer,
        static_loss_scale: float = 1.0,
        dynamic_loss_scale: bool = False,
        dynamic_loss_args: dict[str, Any] | None = None,
        verbose: bool = True,
    ) -> None:
        self.optimizer = init_optimizer
        self.verbose = verbose
        self.dynamic_loss_scale = bool(dynamic_loss_scale)
        if dynamic_loss_scale:
            self.loss_scaler = LossScaler("dynamic", **(dynamic_loss_args or {}))
        else:
            self.loss_scaler = LossScaler(static_loss_scale)
        self.overflow = False
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        for group in self.param_groups:
            self._make_masters(group["params"])
        # Loading casts any existing state to the dtype of the masters.
        self.optimizer.load_state_dict(self.optimizer.state_dict())

    def __getstate__(self) -> NoReturn:
        raise RuntimeError("FP16_Optimizer cannot be pickled or copied. Save its state_dict().")

    @property
    def loss_scale(self) -> float:
        return self.loss_scaler.loss_scale()

    @loss_scale.setter
    def loss_scale(self, scale: float) -> None:
        self.loss_scaler._loss_scale = scale

    @property
    def state(self) -> defaultdict[Tensor, Any]:
        return self.optimizer.state

    @state.setter
    def state(self, state: defaultdict[Tensor, Any]) -> None:
        self.optimizer.state = state

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self.optimizer.param_groups = groups

    def zero_grad(self, set_grads_to_None: bool = False) -> None:
        for param in _joined([*self.fp16_groups, self._stepped_params()]):
            if set_grads_to_None or param.grad is None:
                param.grad = None
            else:
                param.grad = param.grad.detach().zero_()

    def backward(
        self, loss: Tensor, update_master_grads: bool = True, retain_graph: bool = False
    ) -> None:
        """Backpropagate the scaled loss. To accumulate, update the masters only the last time."""
        scaled = loss.float() * self.loss_scale
        events.loss_scaled(loss, scaled, self.loss_scale)
        torch.autograd.backward(scaled, retain_graph=retain_graph)
        if update_master_grads:
            self.update_master_grads()

    def update_master_grads(self) -> None:
        """Give the optimizer true gradients, set `overflow` and update the scale."""
        model_grads_to_master_grads(_joined(self.fp16_groups), _joined(self.fp32_from_fp16_groups))
        grads = [param.grad for param in self._stepped_params() if param.grad is not None]
        if grads:
            torch._foreach_div_(grads, self.loss_scale)
        self.loss_scaler._has_overflow = self.dynamic_loss_scale and any_not_finite(grads)
        self.overflow = self.loss_scaler.update_scale()

    def clip_master_grads(self, max_norm: float, norm_type: float = 2) -> Tensor | int:
        """Clip, and return the norm from before. After an overflow, return -1."""
        return -1 if self.overflow else clip_grad_norm(self._stepped_params(), max_norm, norm_type)

    def inspect_master_grad_data(self) -> list[list[Tensor | None]] | None:
        """The gradients that `step` would use, by group. After an overflow, None."""
        if self.overflow:
            return None
        return [[param.grad for param in group["params"]] for group in self.param_groups]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        step = events.Step(self, skipped=self.overflow and closure is None)
        return events.run_step(step, lambda: self._step_or_skip(closure))

    def _step_or_skip(self, closure: Callable[[], Any] | None) -> Any:
        result: Any
        if closure is not None:
            result = self.optimizer.step(lambda: self._evaluate(closure))
        elif self.overflow:
            if self.verbose:
                print(
                    f"Gradient overflow.  Skipping step, reducing loss scale to {self.loss_scale}"
                )
            return None
        else:
            result = self.optimizer.step()
        self._master_params_to_model_params()
        return result

    def state_dict(self) -> dict[str, Any]:
        """Apex's entries, but with the scaler as a plain dict, which `torch.load` accepts."""
        return {
            "loss_scaler": dict(vars(self.loss_scaler)),
            "dynamic_loss_scale": self.dynamic_loss_scale,
            "overflow": self.overflow,
            "optimizer_state_dict": self.optimizer.state_dict(),
            "fp32_from_fp16": self.fp32_from_fp16_groups,
        }

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        scaler = state_dict["loss_scaler"]
        vars(self.loss_scaler).update(scaler if isinstance(scaler, dict) else vars(scaler))
        self.dynamic_loss_scale = state_dict["dynamic_loss_scale"]
        self.overflow = state_dict["overflow"]
        self.optimizer.load_state_dict(state_dict["optimizer_state_dict"])
        saved_masters = _joined(state_dict["fp32_from_fp16"])
        for master, saved in zip(_joined(self.fp32_from_fp16_groups), saved_masters, strict=True):
            master.detach().copy_(saved.detach())

    def _make_masters(self, params: list[Tensor]) -> None:
        halves, masters, singles = [], [], []
        for index, param in enumerate(params):
            if not param.requires_grad:
                continue
            if param.dtype == torch.float32:
                singles.append(param)
                continue
            if param.dtype not in (torch.float16, torch.bfloat16):
                raise TypeError(f"FP16_Optimizer takes half and float32 weights, not {param.dtype}")
            params[index] = master = param.detach().float().requires_grad_()
            if param in self.state:
                self.state[master] = self.state.pop(param)
            halves.append(param)
            masters.append(master)
        self.fp16_groups.append(halves)
        self.fp32_from_fp16_groups.append(masters)
        self.fp32_from_fp32_groups.append(singles)

    def _stepped_params(self) -> list[Tensor]:
        return _joined(group["params"] for group in self.param_groups)

    def _master_params_to_model_params(self) -> None:
        master_params_to_model_params(
            _joined(self.fp16_groups), _joined(self.fp32_from_fp16_groups)
        )

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        """Run `closure` on the current masters, at ever smaller scales until it is finite."""
        self._master_params_to_model_params()
        while True:
            scale = self.loss_scale
            loss = closure()
            if not self.overflow:
                return loss
            if self.loss_scale == scale:
                raise FloatingPointError("The closure's gradients are not finite at any loss scale")


def _joined(groups: Iterable[list[Tensor]]) -> list[Tensor]:
    return list(chain.from_iterable(groups))
