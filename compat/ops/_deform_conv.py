"""Deformable convolution, v1 and v2."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _kernels
from ._backends import reference
from ._checks import check_deform_conv
from ._geometry import Geometry
from ._precision import as_layer_output, autocast_off, cast, compute_dtype
from ._transforms import is_transformed


def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = (1, 1),
    padding: int | Sequence[int] = (0, 0),
    dilation: int | Sequence[int] = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`torchvision.ops.deform_conv2d`, computed in fp32.

    With G deformable groups, `input` is `[N, C, H, W]`, `weight` `[O, C / groups, kh, kw]`,
    `offset` `[N, 2 * G * kh * kw, out_h, out_w]` as (dy, dx) pairs in pixels, and `mask`
    `[N, G * kh * kw, out_h, out_w]`. The result is fp32 under autocast, else of the input's dtype.
    """
    geometry = Geometry.of(stride, padding, dilation)
    check_deform_conv(input, offset, weight, bias, mask, geometry)
    if is_transformed():
        dtype = compute_dtype(input, offset, weight, bias, mask)
        required = input.to(dtype), offset.to(dtype), weight.to(dtype)
        result = reference.deform_forward(*required, cast(bias, dtype), cast(mask, dtype), geometry)
    else:
        result = _kernels.deform_forward(input, offset, weight, bias, mask, *geometry)
    return as_layer_output(result, input)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    input, offset, weight, bias, mask, *geometry = inputs
    ctx.geometry = Geometry.of(*geometry)
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(input, offset, weight, mask)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    *needs, needs_bias, needs_mask = ctx.needs_input_grad[:5]
    needs.append(needs_mask)
    with autocast_off(grad.device):
        if torch.is_grad_enabled():  # create_graph=True: only the reference is differentiable.
            input, offset, weight, mask = (cast(each, grad.dtype) for each in saved)
            gradients = reference.deform_backward(
                grad, input, offset, weight, mask, ctx.geometry, needs
            )
        else:
            gradients = _kernels.deform_backward(grad, *saved, *ctx.geometry, needs)
        d_bias = grad.sum((0, 2, 3)).to(ctx.bias_dtype) if needs_bias else None
    d_input, d_offset, d_weight, d_mask = (
        cast(gradient, tensor.dtype) if needed else None
        for gradient, tensor, needed in zip(gradients, saved, needs, strict=True)
    )
    return d_input, d_offset, d_weight, d_bias, d_mask, None, None, None


_kernels.deform_forward.register_autograd(_backward, setup_context=_save)
_kernels.register_autocast("deform_conv2d")
