"""Manual casts, and the old `amp.init`."""

from __future__ import annotations

from .. import casts
from ..casts import float_function, half_function, promote_function
from . import _o1
from ._amp_state import _amp_state
from .handle import AmpHandle

__all__ = [
    "float_function",
    "half_function",
    "init",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
]


def register_float_function(module: object, name: str) -> None:
    """Have the next O1 `initialize` replace `module.name` with its `float_function`."""
    _o1.queue(casts.register_float_function, module, name)


def register_half_function(module: object, name: str) -> None:
    """Have the next O1 `initialize` replace `module.name` with its `half_function`."""
    _o1.queue(casts.register_half_function, module, name)


def register_promote_function(module: object, name: str) -> None:
    """Have the next O1 `initialize` replace `module.name` with its `promote_function`."""
    _o1.queue(casts.register_promote_function, module, name)


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle:
    """Switch O1's casts on, for CUDA if there is a GPU and otherwise for the CPU.

    `allow_banned` runs `binary_cross_entropy` on half operands in float32 instead of refusing it.
    `enable_caching` and `verbose` have no effect: casts are neither cached nor logged.
    """
    handle = AmpHandle(loss_scale, bool(enabled))
    if enabled:
        _o1.switch_on(set(), allow_banned)
        _amp_state.handle = handle
    return handle
