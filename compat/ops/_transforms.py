"""`torch.func` and forward-mode differentiation, under which the ops run as plain torch.

torch refuses a registered op under `torch.func.grad`, and silently gives it a tangent of zero.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    if forward_ad._current_level >= 0:
        return True
    return not torch.compiler.is_compiling() and torch._C._are_functorch_transforms_active()


def unwrapped(tensor: Tensor) -> Tensor:
    """The values of every sample, since `vmap` lets none be read."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor
