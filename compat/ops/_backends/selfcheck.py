"""Compares a back end with the reference, on the device where it is about to be used."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from .._geometry import Geometry
from .._precision import autocast_off
from . import reference

# Well above fp32's rounding, and below TF32's.
_TOLERANCE = 3e-5

# DataParallel checks its devices at once, and each check saves and restores a global mode.
_lock = threading.Lock()

_Call = tuple[str, tuple[object, ...]]


def disagreement(backend: Any, device: torch.device | str) -> str | None:
    """How `backend` differs from the reference, or None. The back end's exceptions pass through.

    The reference runs on the CPU in fp64, where neither TF32 nor the device can affect it.
    """
    device, cpu = torch.device(device), torch.device("cpu")
    with _lock, torch.no_grad(), autocast_off(device), autocast_off(cpu), _atomics_allowed():
        for name, arguments in _calls(torch.Generator().manual_seed(0)):
            expected = getattr(reference, name)(*_moved(arguments, cpu, torch.float64))
            actual = getattr(backend, name)(*_moved(arguments, device, torch.float32))
            if isinstance(expected, Tensor):
                results = [("result", actual, expected)]
            else:
                labels = ("d_input", "d_offset", "d_weight", "d_mask")
                results = list(zip(labels, actual, expected, strict=True))
            for label, got, wanted in results:
                if fault := _fault(got, wanted, elementwise=name.startswith("focal")):
                    return f"{name}: {label} {fault}"
    return None


@contextmanager
def _atomics_allowed() -> Iterator[None]:
    """Nothing computed here reaches the user, who may never ask for an input gradient."""
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode(0)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def _calls(generator: torch.Generator) -> Iterator[_Call]:
    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    def offsets(*shape: int) -> Tensor:
        # Eighths are exact, so fp32 and fp64 choose the same pixels. Some fall on the border.
        offset = (normal(*shape) * 16).round() / 8
        offset.view(-1)[::37] = 3e9
        offset.view(-1)[::41] = -torch.inf
        return offset

    logits = normal(7, 151).T * 6
    logits[1:3, :2] = 1e4
    logits[3:5, 2:4] = -1e4
    targets = torch.arange(151, device="cpu") % 9 - 1
    yield "focal_forward", (logits, targets, 1.5, 0.25)
    yield "focal_backward", (normal(151, 7), logits, targets, 1.5, 0.25)
    yield "focal_backward", (normal().expand(151, 7), logits, targets, 0.0, 0.6)

    # Modulated, with both kinds of group and more channels than one tile.
    geometry = Geometry(stride=(2, 1), padding=(1, 2), dilation=(1, 2))
    operands = normal(2, 80, 7, 5), offsets(2, 24, 4, 7), normal(12, 20, 3, 2)
    mask = normal(2, 12, 4, 7)
    yield "deform_forward", (*operands, normal(12), mask, geometry)
    yield "deform_backward", (normal(2, 12, 4, 7), *operands, mask, geometry, [True] * 4)

    # Plain, on an image so much larger than its columns that it is read where it lies.
    geometry = Geometry(stride=(41, 53), padding=(0, 0), dilation=(1, 1))
    operands = normal(1, 5, 200, 203), offsets(1, 4, 5, 4), normal(3, 5, 1, 2)
    needs = [True, True, True, False]
    yield "deform_forward", (*operands, None, None, geometry)
    yield "deform_backward", (normal(1, 3, 5, 4), *operands, None, geometry, needs)


def _moved(arguments: tuple[object, ...], device: torch.device, dtype: torch.dtype) -> list[object]:
    def move(tensor: Tensor) -> Tensor:
        if not any(tensor.stride()):  # `to` would materialise an expanded scalar
            return tensor.as_strided((), ()).to(device, dtype).expand(tensor.shape)
        return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

    return [move(each) if isinstance(each, Tensor) else each for each in arguments]


def _fault(actual: Tensor | None, expected: Tensor | None, elementwise: bool) -> str | None:
    if expected is None:
        return None if actual is None else "was not asked for"
    if actual is None:
        return "is missing"
    if actual.shape != expected.shape or actual.dtype != torch.float32:
        return f"is {actual.dtype} {list(actual.shape)}, not torch.float32 {list(expected.shape)}"
    # A tiny loss must be right in itself. A sum that cancels is as good as its terms allow.
    size = expected.abs() + 1e-30 if elementwise else expected.abs().max()
    error = float(((actual.cpu().double() - expected).abs() / size).max())
    return None if error <= _TOLERANCE else f"has a relative error of {error:.1e}"
