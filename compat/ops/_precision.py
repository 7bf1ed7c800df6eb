"""The dtypes that the ops compute in and return."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor

from ._tf32 import tf32_off
from ._transforms import is_transformed

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)

# Not torch.amp.is_autocast_available, which torch.compile cannot trace in torch 2.4.
AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


def autocast_is_on(device: torch.device) -> bool:
    return device.type in AUTOCAST_DEVICES and torch.is_autocast_enabled(device.type)


def autocast_off(device: torch.device) -> AbstractContextManager[Any]:
    return torch.autocast(device.type, enabled=False) if autocast_is_on(device) else nullcontext()


def compute_dtype(*tensors: Tensor | None) -> torch.dtype:
    """fp32, unless the caller asks for more."""
    double = any(each is not None and each.dtype == torch.float64 for each in tensors)
    return torch.float64 if double else torch.float32


def cast(tensor: MaybeTensor, dtype: torch.dtype) -> MaybeTensor:
    return tensor if tensor is None else tensor.to(dtype)


def widen(tensor: MaybeTensor) -> MaybeTensor:
    return cast(tensor, compute_dtype(tensor))


def as_layer_output(result: Tensor, input: Tensor) -> Tensor:
    """Under autocast the next op casts for itself. Outside, it expects the input's dtype."""
    return result if autocast_is_on(input.device) else result.to(input.dtype)


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, whose derivatives stay fp32 even if `backward()` runs under autocast."""
    result: Tensor = _multiply(left, right) if is_transformed() else _Product.apply(left, right)
    return result


def _multiply(left: Tensor, right: Tensor) -> Tensor:
    with autocast_off(left.device), tf32_off() if left.is_cuda else nullcontext():
        return left @ right


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _multiply(left, right)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        d_left, d_right = product(grad, right.mT), product(left.mT, grad)
        return d_left.sum_to_size(left.shape), d_right.sum_to_size(right.shape)
