"""What `initialize` accepts. Everything is checked before anything is changed."""

from __future__ import annotations

from itertools import chain
from typing import Any

import torch
from torch import nn

from ._amp_state import _amp_state, warn_or_err


def listed_models(models: object) -> list[nn.Module]:
    if not isinstance(models, nn.Module | list):
        raise TypeError(f"models must be a Module or a list, not {type(models).__name__}.")
    listed = models if isinstance(models, list) else [models]
    for model in listed:
        if _is_a(model, "DistributedDataParallel") or _is_a(model, "DataParallel"):
            raise RuntimeError(
                f"The model is already inside {type(model).__name__}. "
                "Call amp.initialize first, then wrap the model that it returns."
            )
        if not _amp_state.allow_incoming_model_not_fp32:
            _check_not_half(model)
    return listed


def listed_optimizers(optimizers: object) -> list[Any]:
    if optimizers is None:
        return []
    listed = optimizers if isinstance(optimizers, list) else [optimizers]
    for optimizer in listed:
        if _is_a(optimizer, "FP16_Optimizer"):
            raise RuntimeError(
                "amp.initialize does the work of FP16_Optimizer. Pass it the plain optimizer."
            )
        if hasattr(optimizer, "_amp_stash") or sum(each is optimizer for each in listed) > 1:
            raise RuntimeError("An optimizer may be passed to amp.initialize only once.")
    if not (isinstance(optimizers, torch.optim.Optimizer | list) or _is_a(optimizers, "LARC")):
        raise TypeError(
            f"optimizers must be an Optimizer, a LARC or a list, not {type(optimizers).__name__}."
        )
    return listed


def _check_not_half(model: nn.Module) -> None:
    for name, tensor in chain(model.named_parameters(), model.named_buffers()):
        if tensor.dtype == torch.float16:
            warn_or_err(
                f"{name} is float16, but amp.initialize needs a float32 model and casts it as "
                "the opt level requires. Remove the call to .half()."
            )


def _is_a(value: object, class_name: str) -> bool:
    """By name, since torch, this package and users' own trees each have such classes."""
    return any(base.__name__ == class_name for base in type(value).__mro__)
