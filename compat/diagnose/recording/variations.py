"""Changes to a run that a correct script should not mind. They show what rounding alone does."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ..._patching import wrap
from ..importing import after_import


def jitter(size: float, seed: int) -> Callable[[Tensor], None] | None:
    """A function that moves each element by up to `size` of itself, as another rounding would."""
    if not size:
        return None
    generators: dict[torch.device, torch.Generator] = {}

    def move(tensor: Tensor) -> None:
        device = tensor.device
        if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided:
            return
        if device not in generators:
            generators[device] = torch.Generator(device).manual_seed(seed)
        factors = torch.empty(tensor.shape, dtype=torch.float32, device=device)
        factors.uniform_(1 - size, 1 + size, generator=generators[device])
        tensor.data.copy_(factors.mul_(tensor.data))

    return move


def keep_master_weights(undo: ExitStack) -> None:
    """O3 also rounds each update into half weights. Running without that measures its effect."""

    def resolve(original: Any, opt_level: str, **overrides: Any) -> Any:
        if opt_level == "O3":
            overrides["master_weights"] = True
        return original(opt_level, **overrides)

    name = "ampmigrate.compat.amp.frontend"
    after_import(name, lambda: wrap(undo, sys.modules[name], "resolve", resolve))


def limit_loss_scale(undo: ExitStack, limit: float) -> None:
    """Keep dynamic loss scales away from the edge of overflow."""

    def scale(original: Any, scaler: Any, outputs: Any) -> Any:
        if scaler.is_enabled():
            scaler._init_scale = min(scaler._init_scale, limit)
            if scaler._scale is not None:
                scaler._scale.clamp_(max=limit)
        return original(scaler, outputs)

    def loss_scale(original: Any, scaler: Any) -> Any:
        scaler._loss_scale = min(scaler._loss_scale, limit)
        return original(scaler)

    def limit_apex(name: str) -> None:
        after_import(
            name, lambda: wrap(undo, sys.modules[name].LossScaler, "loss_scale", loss_scale)
        )

    wrap(undo, torch.amp.GradScaler, "scale", scale)
    limit_apex("ampmigrate.compat.amp.scaler")
    limit_apex("apex.amp.scaler")
