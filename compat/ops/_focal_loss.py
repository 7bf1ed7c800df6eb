"""Sigmoid focal loss on class ids, with maskrcnn-benchmark's labels."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from . import _kernels
from ._backends import reference
from ._checks import check_focal_loss, check_labels
from ._precision import widen
from ._transforms import is_transformed, unwrapped


def sigmoid_focal_loss(logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    """The unreduced loss `[N, C]`, in fp32 (fp64 for fp64 logits).

    `logits` is `[N, C]` and `targets` `[N]`. A label from 1 to C makes that class's column
    positive and the others negative, 0 makes all negative, and a label below 0 zeroes the row.
    """
    check_focal_loss(logits, targets, gamma, alpha)
    if is_transformed():
        check_labels(unwrapped(targets), logits.shape[1])
        return reference.focal_forward(widen(logits), targets.long(), float(gamma), float(alpha))
    loss: Tensor = _kernels.focal_forward(logits, targets, float(gamma), float(alpha))
    return loss


class SigmoidFocalLoss(nn.Module):
    """The sum of `sigmoid_focal_loss`."""

    def __init__(self, gamma: float, alpha: float) -> None:
        super().__init__()
        self.gamma = gamma
        self.alpha = alpha

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        return sigmoid_focal_loss(logits, targets, self.gamma, self.alpha).sum()

    def extra_repr(self) -> str:
        return f"gamma={self.gamma}, alpha={self.alpha}"


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    logits, targets, ctx.gamma, ctx.alpha = inputs
    ctx.save_for_backward(logits, targets)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
    logits, targets = ctx.saved_tensors
    if torch.is_grad_enabled():  # create_graph=True: only the reference is differentiable.
        result = reference.focal_backward(grad, widen(logits), targets.long(), ctx.gamma, ctx.alpha)
    else:
        result = _kernels.focal_backward(grad, logits, targets, ctx.gamma, ctx.alpha)
    return result.to(logits.dtype), None, None, None


_kernels.focal_forward.register_autograd(_backward, setup_context=_save)
_kernels.register_autocast("sigmoid_focal_loss")
