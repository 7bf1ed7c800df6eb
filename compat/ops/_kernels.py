"""The `torch.library` ops that hand checked, widened tensors to a back end.

They take any mix of floating dtypes and return fp32, so autograd keeps the caller's half tensors
and not fp32 copies. Each checks its arguments, since `torch.ops` lets anyone call it.
"""

from typing import Any, Sequence  # noqa: UP035 (torch 2.4 infers schemas from this Sequence only)

import torch
from torch import Tensor

from . import _backends
from ._checks import check_deform_conv, check_focal_loss, check_gradient, check_labels
from ._geometry import Geometry
from ._precision import autocast_off, cast, compute_dtype

LIBRARY: Any = torch.library.Library("ampmigrate", "FRAGMENT")  # type: ignore[no-untyped-call]


@torch.library.custom_op("ampmigrate::sigmoid_focal_loss", mutates_args=())
def focal_forward(logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    check_focal_loss(logits, targets, gamma, alpha)
    check_labels(targets, logits.shape[1])
    logits = logits.to(compute_dtype(logits))
    with autocast_off(logits.device):
        return _backends.serving(logits).focal_forward(logits, targets.long(), gamma, alpha)


@focal_forward.register_fake
def _(logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    check_focal_loss(logits, targets, gamma, alpha)
    return logits.new_empty(logits.shape, dtype=compute_dtype(logits))


@torch.library.custom_op("ampmigrate::sigmoid_focal_loss_backward", mutates_args=())
def focal_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, gamma: float, alpha: float
) -> Tensor:
    check_focal_loss(logits, targets, gamma, alpha)
    check_gradient("sigmoid_focal_loss", grad, logits, *logits.shape)
    dtype = compute_dtype(logits)
    grad, logits = grad.to(dtype), logits.to(dtype)
    with autocast_off(logits.device):
        return _backends.serving(logits).focal_backward(grad, logits, targets.long(), gamma, alpha)


@focal_backward.register_fake
def _(grad: Tensor, logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    return logits.new_empty(logits.shape, dtype=compute_dtype(logits))


@torch.library.custom_op("ampmigrate::deform_conv2d", mutates_args=())
def deform_forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
) -> Tensor:
    geometry = Geometry.of(stride, padding, dilation)
    tensors = input, offset, weight, bias, mask
    check_deform_conv(*tensors, geometry)
    dtype = compute_dtype(*tensors)
    input, offset, weight = input.to(dtype), offset.to(dtype), weight.to(dtype)
    with autocast_off(input.device):
        return _backends.serving(input).deform_forward(
            input, offset, weight, cast(bias, dtype), cast(mask, dtype), geometry
        )


@deform_forward.register_fake
def _(
    input: Tensor, offset: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor | None, *_: Any
) -> Tensor:
    dtype = compute_dtype(input, offset, weight, bias, mask)
    return input.new_empty(input.shape[0], weight.shape[0], *offset.shape[2:], dtype=dtype)


@torch.library.custom_op("ampmigrate::deform_conv2d_backward", mutates_args=())
def deform_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    needs: Sequence[bool],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of input, offset, weight and mask. One that is not needed is empty."""
    geometry = Geometry.of(stride, padding, dilation)
    check_deform_conv(input, offset, weight, None, mask, geometry)
    check_gradient("deform_conv2d", grad, input, len(input), len(weight), *offset.shape[2:])
    dtype = compute_dtype(grad, input, offset, weight, mask)
    grad, input, offset, weight = (each.to(dtype) for each in (grad, input, offset, weight))
    needs = [*needs[:3], needs[3] and mask is not None]
    with autocast_off(input.device):
        gradients = _backends.serving(input).deform_backward(
            grad, input, offset, weight, cast(mask, dtype), geometry, needs
        )
    d_input, d_offset, d_weight, d_mask = (
        input.new_empty(0) if each is None else each for each in gradients
    )
    return d_input, d_offset, d_weight, d_mask


@deform_backward.register_fake
def _(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    needs: Sequence[bool],
) -> tuple[Tensor, ...]:
    dtype = compute_dtype(grad, input, offset, weight, mask)
    return tuple(
        input.new_empty(each.shape if needed and each is not None else (0,), dtype=dtype)
        for each, needed in zip((input, offset, weight, mask), needs, strict=True)
    )


def register_autocast(name: str) -> None:
    """Give an op the rule "autocast ends here". It widens its own arguments.

    `torch.library.register_autocast` would save fp32 copies, and is newer than torch 2.4.
    """
    op = getattr(torch.ops.ampmigrate, name).default

    def without_autocast(first: Tensor, *rest: Any) -> Any:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            return op(first, *rest)

    for key in ("AutocastCPU", "AutocastCUDA"):
        LIBRARY.impl(name, without_autocast, key)
