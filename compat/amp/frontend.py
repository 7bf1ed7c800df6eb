"""`initialize`, and the saving and loading of loss scales."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from itertools import chain
from typing import Any

import torch
from torch import nn

from . import _checks, _model, _o1, _optimizer
from ._amp_state import _amp_state, maybe_print
from ._properties import Properties, opt_levels, resolve
from .handle import AmpHandle
from .scaler import LossScaler

__all__ = ["Properties", "initialize", "load_state_dict", "opt_levels", "state_dict"]


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
) -> Any:
    """Set up mixed precision, changing `models` and `optimizers` (each one, or a list) in place.

    Returns `models` if `optimizers` is None, and otherwise both. A keyword that is not None
    overrides the opt level's setting. Call this before wrapping a model for data parallelism.
    """
    result = models if optimizers is None else (models, optimizers)
    _amp_state.verbosity = verbosity
    if not enabled:
        _amp_state.opt_properties = Properties()
        return result

    properties = resolve(
        opt_level,
        cast_model_type=cast_model_type,
        patch_torch_functions=patch_torch_functions,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        master_weights=master_weights,
        loss_scale=loss_scale,
    )
    optimizer_list = _checks.listed_optimizers(optimizers)
    model_list = _checks.listed_models(models)
    maybe_print(f"Selected optimization level {opt_level}:", rank0=True)
    for name, value in properties.options.items():
        maybe_print(f"{name:22} : {value}", rank0=True)

    _amp_state.opt_properties = properties
    _amp_state.loss_scalers = [
        LossScaler(
            properties.loss_scale, min_loss_scale=min_loss_scale, max_loss_scale=max_loss_scale
        )
        for _ in range(num_losses)
    ]
    for model in model_list:
        _cast_model(model, properties, cast_model_outputs)
    for optimizer in optimizer_list:
        _optimizer.attach(optimizer, bool(properties.master_weights))
    if properties.patch_torch_functions:
        _o1.switch_on(_device_types(model_list, optimizer_list))
        _amp_state.handle = AmpHandle(properties.loss_scale)
    return result


def state_dict(destination: dict[str, Any] | None = None) -> dict[str, Any]:
    """The state of each loss scaler, in Apex's format. Empty while mixed precision is off."""
    state = OrderedDict() if destination is None else destination
    for index, scaler in enumerate(getattr(_amp_state, "loss_scalers", ())):
        state[f"loss_scaler{index}"] = {
            "loss_scale": scaler.loss_scale(),
            "unskipped": scaler._unskipped,
        }
    return state


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Restore the loss scalers, in the order of the entries. Call it after `initialize`."""
    if not hasattr(_amp_state, "opt_properties"):
        raise RuntimeError("amp.load_state_dict was called before amp.initialize.")
    if not _amp_state.opt_properties.enabled:
        return
    if unexpected := [key for key in state_dict if "loss_scaler" not in key]:
        raise RuntimeError(
            f"Unexpected key(s) in state_dict: {', '.join(map(repr, unexpected))}. "
            "amp.load_state_dict takes what amp.state_dict returned."
        )
    scalers = _amp_state.loss_scalers
    if len(state_dict) != len(scalers):
        print(f"Warning: state_dict has {len(state_dict)} loss scalers, but {len(scalers)} exist.")
    for scaler, saved in zip(scalers, state_dict.values(), strict=False):
        scaler._loss_scale = saved["loss_scale"]
        scaler._unskipped = saved["unskipped"]


def _cast_model(model: nn.Module, properties: Properties, outputs: torch.dtype | None) -> None:
    if dtype := properties.cast_model_type:
        _model.cast_weights(model, dtype, bool(properties.keep_batchnorm_fp32))
        _model.cast_forward(model, dtype, outputs or torch.float32)
    elif outputs is not None:
        _model.cast_forward(model, None, outputs)


def _device_types(models: list[nn.Module], optimizers: list[Any]) -> set[str]:
    tensors = chain(
        *(model.parameters() for model in models),
        *(optimizer._amp_stash.params() for optimizer in optimizers),
    )
    found = {tensor.device.type for tensor in tensors}
    # Beside a GPU, a part kept on the CPU stays float32, as under Apex.
    return found - {"cpu"} or found
