"""Batch normalisation in fp32.

With half activations torch forms the second derivative in half, where it overflows once a channel
has some ten thousand elements. Its fp32 kernels are right and fast, so this op is built on them.
"""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from . import _kernels
from ._checks import check_shape, check_tensors
from ._precision import as_layer_output, autocast_off, cast, compute_dtype
from ._transforms import is_transformed


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`torch.nn.functional.batch_norm`, computed in fp32.

    The result is fp32 under autocast, else of the input's dtype.
    """
    tensors = running_mean, running_var, weight, bias
    check_batch_norm(input, *tensors, training)
    if is_transformed():
        with autocast_off(input.device):
            result = in_fp32(input, *tensors, training, momentum, eps)
    else:
        result = torch.ops.ampmigrate.batch_norm(input, *tensors, training, momentum, eps)
    return as_layer_output(result, input)


def check_batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
) -> None:
    op = "batch_norm"
    per_channel = {
        "running_mean": running_mean,
        "running_var": running_var,
        "weight": weight,
        "bias": bias,
    }
    check_tensors(op, input=input, **per_channel)
    if input.dim() < 2:
        raise ValueError(f"{op}: input must have shape [N, C, ...], got {list(input.shape)}")
    for name, tensor in per_channel.items():
        check_shape(op, name, tensor, "[C]", input.shape[1])
    if (running_mean is None) != (running_var is None) or (running_mean is None and not training):
        raise ValueError(f"{op}: give running_mean and running_var, or in training neither")


def in_fp32(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    normalize: Callable[..., Tensor] = F.batch_norm,
) -> Tensor:
    dtype = compute_dtype(input, running_mean, running_var, weight, bias)
    mean, var, weight, bias = (cast(t, dtype) for t in (running_mean, running_var, weight, bias))
    result = normalize(input.to(dtype), mean, var, weight, bias, training, momentum, eps)
    for running, updated in ((running_mean, mean), (running_var, var)):
        if training and running is not None and updated is not None and running.dtype != dtype:
            running.copy_(updated)
    return result


# A composite op gets its fake kernel and every derivative from the ops that it calls.
_kernels.LIBRARY.define(
    "batch_norm(Tensor input, Tensor(a!)? running_mean, Tensor(b!)? running_var, Tensor? weight,"
    " Tensor? bias, bool training, float momentum, float eps) -> Tensor"
)
_kernels.LIBRARY.impl("batch_norm", in_fp32, "CompositeImplicitAutograd")
_kernels.register_autocast("batch_norm")
