"""Sigmoid focal loss: one pass over the logits in each direction.

With z = -x in a row's positive column and z = x elsewhere, both halves of the loss are
weight * sigmoid(z)**gamma * softplus(z).
"""

# mypy: allow-untyped-decorators

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def focal_forward(logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    return _launch(_focal_forward, logits, targets, gamma, alpha)


def focal_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, gamma: float, alpha: float
) -> Tensor:
    # The gradient of a sum or a mean is one number, expanded.
    uniform = all(s == 0 or n == 1 for s, n in zip(grad.stride(), grad.shape, strict=True))
    grad = grad if uniform else grad.contiguous()
    return _launch(_focal_backward, logits, targets, gamma, alpha, grad=grad, UNIFORM=uniform)


def _launch(
    kernel: Any, logits: Tensor, targets: Tensor, gamma: float, alpha: float, **others: object
) -> Tensor:
    rows, classes = logits.shape
    result = logits.new_empty(rows, classes)
    with torch.cuda.device(logits.get_device()):
        kernel[(triton.cdiv(rows * classes, _BLOCK),)](
            result,
            logits.contiguous(),
            targets.contiguous(),
            rows,
            float(gamma),
            float(alpha),
            CLASSES=classes,
            BLOCK=_BLOCK,
            **others,
        )
    return result


@triton.jit
def _read(
    logits: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's run of the flattened logits, so that no lane idles whatever CLASSES is."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    index = start + tl.arange(0, BLOCK)
    present = index < rows.to(tl.int64) * CLASSES
    # Only the start is divided in 64 bits.
    local = (start % CLASSES).to(tl.int32) + tl.arange(0, BLOCK)
    label = tl.load(targets + start // CLASSES + local // CLASSES, mask=present, other=0)
    x = tl.load(logits + index, mask=present, other=0.0)
    positive = label == local % CLASSES + 1
    return index, present, tl.where(positive, -x, x), positive, label >= 0


@triton.jit
def _log1p(x: tl.tensor) -> tl.tensor:
    """log(1 + x) for x in [0, 1] by the series of 2 atanh(x / (2 + x)), good to 2e-8 of itself."""
    s = x / (2.0 + x)
    t = s * s
    tail = 2.0 / 7 + t * (2.0 / 9 + t * (2.0 / 11 + t * (2.0 / 13)))
    return s * (2.0 + t * (2.0 / 3 + t * (2.0 / 5 + t * tail)))


@triton.jit
def _terms(z: tl.tensor, gamma: tl.tensor) -> tuple[tl.tensor, ...]:
    """exp(-|z|), sigmoid(z)**gamma and softplus(z)."""
    decay = tl.exp(-tl.abs(z))
    excess = _log1p(decay)
    # Kept finite, so that gamma = 0 gives 1 at an infinite logit.
    minus_log = tl.minimum(tl.maximum(-z, 0.0), 3e38) + excess
    return decay, tl.exp(-gamma * minus_log), tl.maximum(z, 0.0) + excess


@triton.jit(do_not_specialize=["rows"])
def _focal_forward(
    result: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    gamma: tl.tensor,
    alpha: tl.tensor,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, present, z, positive, counted = _read(logits, targets, rows, CLASSES, BLOCK)
    _, focus, softplus = _terms(z, gamma)
    loss = tl.where(positive, alpha, 1.0 - alpha) * focus * softplus
    tl.store(result + index, tl.where(counted, loss, 0.0), mask=present)


@triton.jit(do_not_specialize=["rows"])
def _focal_backward(
    result: tl.tensor,
    logits: tl.tensor,
    targets: tl.tensor,
    rows: tl.tensor,
    gamma: tl.tensor,
    alpha: tl.tensor,
    grad: tl.tensor,
    UNIFORM: tl.constexpr,
    CLASSES: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    index, present, z, positive, counted = _read(logits, targets, rows, CLASSES, BLOCK)
    if UNIFORM:  # noqa: SIM108  (the branches differ in shape)
        upstream = tl.load(grad)
    else:
        upstream = tl.load(grad + index, mask=present, other=0.0)
    decay, focus, softplus = _terms(z, gamma)
    larger = 1.0 / (1.0 + decay)
    sigmoid = tl.where(z >= 0, larger, decay * larger)
    complement = tl.where(z >= 0, decay * larger, larger)
    slope = focus * (sigmoid + gamma * (complement * tl.minimum(softplus, 3e38)))
    d_logit = upstream * tl.where(positive, -alpha, 1.0 - alpha) * slope
    tl.store(result + index, tl.where(counted, d_logit, 0.0), mask=present)
