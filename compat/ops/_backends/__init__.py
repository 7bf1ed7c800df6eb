"""Chooses the back end for a device."""

from __future__ import annotations

import functools
import importlib
import os
import warnings
from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from .._geometry import Geometry
from . import cpp, reference

_SETTING = "AMPMIGRATE_BACKEND"


class Backend(Protocol):
    """Arguments are checked and fp32, with int64 targets. Results are new and contiguous."""

    __name__: str

    def focal_forward(
        self, logits: Tensor, targets: Tensor, gamma: float, alpha: float
    ) -> Tensor: ...

    def focal_backward(
        self, grad: Tensor, logits: Tensor, targets: Tensor, gamma: float, alpha: float
    ) -> Tensor: ...

    def deform_forward(
        self,
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        mask: Tensor | None,
        geometry: Geometry,
    ) -> Tensor: ...

    def deform_backward(
        self,
        grad: Tensor,
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        geometry: Geometry,
        needs: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        """The gradients of input, offset, weight and mask, or None where `needs` says so."""


def backend(device: torch.device | str = "cpu") -> str:
    """What computes focal loss and deformable convolution there: cpp, triton or reference."""
    device = torch.device(device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError(f"There is no device {device}: torch finds no CUDA GPU")
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    return _for_device(device).__name__.rpartition(".")[2]


def serving(tensor: Tensor) -> Backend:
    if tensor.dtype != torch.float32 or tensor.numel() == 0:
        return reference
    return _for_device(tensor.device)


def _for_device(device: torch.device) -> Backend:
    setting = os.environ.get(_SETTING) or "auto"
    if setting not in ("auto", "reference"):
        raise ValueError(f"{_SETTING} must be auto or reference, got {setting!r}")
    return reference if setting == "reference" else _fastest(device)


@functools.cache
def _fastest(device: torch.device) -> Backend:
    if device.type == "cpu":
        name, problem = "cpp", cpp.problem()
    elif device.type == "cuda":
        name, problem = "triton", _triton_problem(device)
    else:
        return reference
    if problem is None:
        return _load(name)
    warnings.warn(
        f"ampmigrate.compat.ops uses its slower reference on {device}, and not the {name} back"
        f" end: {problem}. Set {_SETTING}=reference to choose that without a warning.",
        RuntimeWarning,
        stacklevel=2,
    )
    return reference


def _load(name: str) -> Backend:
    return importlib.import_module(f"{__name__}.{name}")


def _triton_problem(device: torch.device) -> str | None:
    from . import selfcheck

    try:
        return selfcheck.disagreement(_load("triton"), device)
    except Exception as error:  # Triton may be missing, or fail to compile in many ways.
        return f"{type(error).__name__}: {error}"
