"""Checks of the ops' arguments. The kernels trust what passes here."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._geometry import Geometry

_FLOATING = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGER = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
# The kernels hold pixel coordinates in fp32, whose integers are exact up to here.
_LARGEST_COORDINATE = 2**24


def check_tensors(op: str, *required: str, **tensors: Tensor | None) -> None:
    """All are dense and floating, and on the first one's device."""
    (first_name, first), *_ = tensors.items()
    for name, tensor in tensors.items():
        if tensor is None and name not in (first_name, *required):
            continue
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.dtype not in _FLOATING or tensor.layout != torch.strided:
            raise TypeError(
                f"{op}: {name} must be a dense floating-point tensor, got {tensor.dtype}"
                f" with layout {tensor.layout}"
            )
        assert first is not None
        _check_device(op, name, tensor, first_name, first)


def check_shape(op: str, name: str, tensor: Tensor | None, meaning: str, *shape: int) -> None:
    if tensor is not None and tuple(tensor.shape) != shape:
        raise ValueError(
            f"{op}: {name} must have shape {meaning} = {list(shape)}, got {list(tensor.shape)}"
        )


def _check_device(op: str, name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(f"{op}: {name} is on {tensor.device}, but {other_name} on {other.device}")


def _check_rank(op: str, name: str, tensor: Tensor, meaning: str) -> None:
    if tensor.dim() != meaning.count(",") + 1:
        raise ValueError(f"{op}: {name} must have shape {meaning}, got {list(tensor.shape)}")


def check_focal_loss(logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> None:
    op = "sigmoid_focal_loss"
    check_tensors(op, logits=logits)
    _check_rank(op, "logits", logits, "[N, C]")
    if not isinstance(targets, Tensor) or targets.dtype not in _INTEGER:
        found = targets.dtype if isinstance(targets, Tensor) else type(targets).__name__
        raise TypeError(f"{op}: targets must be a tensor of integer class ids, got {found}")
    _check_device(op, "targets", targets, "logits", logits)
    check_shape(op, "targets", targets, "[N]", logits.shape[0])
    for name, value in (("gamma", gamma), ("alpha", alpha)):
        if isinstance(value, Tensor) and value.requires_grad:
            raise TypeError(f"{op}: {name} gets no gradient, so it cannot be a learned tensor")
    if not 0 <= gamma < math.inf:
        raise ValueError(f"{op}: gamma must be finite and at least 0, got {gamma}")
    if not 0 <= alpha <= 1:
        raise ValueError(
            f"{op}: alpha must be between 0 and 1, got {alpha}. The order is (gamma, alpha)."
        )


def check_labels(targets: Tensor, classes: int) -> None:
    # Reading a value would break a CUDA graph's capture. No label can take a kernel out of bounds.
    if targets.numel() == 0 or (targets.is_cuda and torch.cuda.is_current_stream_capturing()):
        return
    if (largest := int(targets.max())) > classes:
        raise ValueError(
            f"sigmoid_focal_loss: targets has the label {largest}, but logits has {classes}"
            f" classes. Labels are 1 to {classes}, 0 for background, or negative to ignore a row."
        )


def check_deform_conv(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    geometry: Geometry,
) -> None:
    op = "deform_conv2d"
    check_tensors(
        op, "offset", "weight", input=input, offset=offset, weight=weight, bias=bias, mask=mask
    )
    _check_rank(op, "input", input, "[N, C, H, W]")
    _check_rank(op, "offset", offset, "[N, 2 * G * kh * kw, out_h, out_w]")
    _check_rank(op, "weight", weight, "[O, C / groups, kh, kw]")
    if min(*geometry.stride, *geometry.dilation) < 1 or min(geometry.padding) < 0:
        raise ValueError(
            f"{op}: stride and dilation must be positive and padding at least 0, got {geometry}"
        )
    if weight.numel() == 0 or any(size == 0 for size in input.shape[1:]):
        raise ValueError(
            f"{op}: only the batch may be empty, got input {list(input.shape)} and weight"
            f" {list(weight.shape)}"
        )
    batch, channels = input.shape[:2]
    outputs, per_group, kernel_h, kernel_w = weight.shape
    if channels % per_group or outputs % (channels // per_group):
        raise ValueError(
            f"{op}: weight {list(weight.shape)} does not fit {channels} input channels: it must be"
            " [O, C / groups, kh, kw], with groups dividing C and O"
        )
    taps = kernel_h * kernel_w
    deformable_groups = offset.shape[1] // (2 * taps)
    if deformable_groups == 0 or offset.shape[1] % (2 * taps) or channels % deformable_groups:
        raise ValueError(
            f"{op}: offset must have 2 * G * {kernel_h} * {kernel_w} channels, with G dividing the"
            f" {channels} input channels, got {offset.shape[1]}"
        )
    size = geometry.output_size(input.shape[2:], (kernel_h, kernel_w))
    if size[0] < 1 or size[1] < 1:
        raise ValueError(
            f"{op}: input {list(input.shape)} is smaller than the {kernel_h}x{kernel_w} kernel"
            f" with {geometry}"
        )
    if any(input.shape[2 + i] + 2 * geometry.padding[i] >= _LARGEST_COORDINATE for i in (0, 1)):
        raise ValueError(f"{op}: a padded side must be under {_LARGEST_COORDINATE} pixels")
    samples = deformable_groups * taps
    check_shape(op, "offset", offset, "[N, 2*G*kh*kw, out_h, out_w]", batch, 2 * samples, *size)
    check_shape(op, "mask", mask, "[N, G*kh*kw, out_h, out_w]", batch, samples, *size)
    check_shape(op, "bias", bias, "[O]", outputs)


def check_gradient(op: str, grad: Tensor, input: Tensor, *output_shape: int) -> None:
    check_tensors(op, input=input, grad=grad)
    check_shape(op, "grad", grad, "of the output", *output_shape)
