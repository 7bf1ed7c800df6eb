"""What each opt level means, and which of its settings may be overridden."""

from __future__ import annotations

from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from ._amp_state import warn_or_err


@dataclass
class Properties:
    enabled: bool = False
    opt_level: str | None = None
    cast_model_type: torch.dtype | None = None
    patch_torch_functions: bool = False
    keep_batchnorm_fp32: bool | None = None
    master_weights: bool | None = None
    loss_scale: float | str = 1.0

    @property
    def options(self) -> dict[str, Any]:
        return asdict(self)


opt_levels = {
    "O0": Properties(True, "O0", torch.float32, False, None, False, 1.0),
    "O1": Properties(True, "O1", None, True, None, None, "dynamic"),
    "O2": Properties(True, "O2", torch.float16, False, True, True, "dynamic"),
    "O3": Properties(True, "O3", torch.float16, False, False, False, 1.0),
}


def resolve(opt_level: str, **keywords: Any) -> Properties:
    """The settings of `opt_level`, overridden by each keyword that is not None."""
    if opt_level not in opt_levels:
        raise RuntimeError(
            f"Unexpected optimization level {opt_level!r}. The levels are 'O0', 'O1', 'O2' and "
            "'O3', each starting with the capital letter O."
        )
    overrides = {name: value for name, value in keywords.items() if value is not None}
    _check_fit(opt_level, overrides)
    if "keep_batchnorm_fp32" in overrides:
        overrides["keep_batchnorm_fp32"] = _parse_keep_batchnorm(overrides["keep_batchnorm_fp32"])
    if overrides.get("loss_scale", "dynamic") != "dynamic":
        overrides["loss_scale"] = float(overrides["loss_scale"])
    return replace(opt_levels[opt_level], **overrides)


def _check_fit(opt_level: str, overrides: dict[str, Any]) -> None:
    if opt_level != "O1":
        if overrides.get("patch_torch_functions"):
            warn_or_err(f"patch_torch_functions=True needs opt_level='O1', not {opt_level!r}.")
        return
    for name in ("cast_model_type", "keep_batchnorm_fp32", "master_weights"):
        keeps_float32 = name == "cast_model_type" and overrides.get(name) in (False, torch.float32)
        if name in overrides and not keeps_float32:
            warn_or_err(
                f"O1 casts operations and keeps the weights in float32, so {name} must be None, "
                f"not {overrides[name]!r}. Use O2 to cast the weights."
            )


def _parse_keep_batchnorm(value: object) -> bool:
    if value not in (True, False, "True", "False"):
        # The type that Apex raised.
        raise AssertionError(
            f"keep_batchnorm_fp32 must be a bool, 'True', 'False' or None, not {value!r}."
        )
    return value in (True, "True")
