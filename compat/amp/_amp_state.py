"""The process-wide state, under the names that code written for Apex reads."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from ._properties import Properties
    from .handle import AmpHandle
    from .scaler import LossScaler


class AmpState:
    # Absent until `initialize`: callers use hasattr to learn whether it has run.
    opt_properties: Properties
    loss_scalers: list[LossScaler]
    handle: AmpHandle

    def __init__(self) -> None:
        self.hard_override = False
        self.allow_incoming_model_not_fp32 = False
        self.verbosity = 1


_amp_state = AmpState()


def master_params(optimizer: Any) -> Iterator[torch.Tensor]:
    """Yield the tensors that `optimizer` updates: the master weights, where there are any."""
    for group in optimizer.param_groups:
        yield from group["params"]


def maybe_print(message: str, rank0: bool = False) -> None:
    """Print unless `verbosity` is 0. With `rank0`, only the first process of a group prints."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    if _amp_state.verbosity > 0 and not (rank0 and distributed and torch.distributed.get_rank()):
        print(message)


def warn_or_err(message: str) -> None:
    """Refuse a setting, unless the user has set `_amp_state.hard_override`."""
    if not _amp_state.hard_override:
        raise RuntimeError(message)
    print(f"Warning: {message}")
