"""Float32 master weights, which stand in for half parameters inside an optimizer."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

HALF_DTYPES = (torch.float16, torch.bfloat16)


class MasterWeights:
    """The lists carry the names that they had on Apex's `_amp_stash`."""

    def __init__(self) -> None:
        self.fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp16_groups: list[list[Tensor]] = []
        self.fp32_from_fp32_groups: list[list[Tensor]] = []
        self.all_fp16_params: list[Tensor] = []
        self.all_fp32_from_fp16_params: list[Tensor] = []
        self.all_fp32_from_fp32_params: list[Tensor] = []

    def adopt_new_groups(self, optimizer: Any) -> None:
        """Swap masters into the parameter groups that have none yet."""
        for group in optimizer.param_groups[len(self.fp16_groups) :]:
            halves, masters, floats = [], [], []
            for index, param in enumerate(group["params"]):
                if param.dtype not in HALF_DTYPES:
                    floats.append(param)
                    continue
                master = param.detach().float().requires_grad_(param.requires_grad)
                # In place, since a wrapper may share the list with the optimizer inside it.
                group["params"][index] = master
                if param in optimizer.state:
                    optimizer.state[master] = optimizer.state.pop(param)
                    cast_state(optimizer, master)
                halves.append(param)
                masters.append(master)
            self.fp16_groups.append(halves)
            self.fp32_from_fp16_groups.append(masters)
            self.fp32_from_fp32_groups.append(floats)
            self.all_fp16_params += halves
            self.all_fp32_from_fp16_params += masters
            self.all_fp32_from_fp32_params += floats

    def copy_masters_to_model(self) -> None:
        _copy(self.all_fp16_params, self.all_fp32_from_fp16_params)

    def copy_model_to_masters(self) -> None:
        _copy(self.all_fp32_from_fp16_params, self.all_fp16_params)


def cast_state(optimizer: Any, param: Tensor) -> None:
    """Give the state of `param` its dtype, as `Optimizer.load_state_dict` would."""
    state = optimizer.state.get(param, {})
    for name, value in state.items():
        if name != "step" and isinstance(value, Tensor) and value.is_floating_point():
            state[name] = value.to(param.dtype)


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        with torch.no_grad():
            torch._foreach_copy_(targets, sources)
