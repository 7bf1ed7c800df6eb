"""Helpers for training a half model with float32 master weights by hand."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

clip_grad_norm = nn.utils.clip_grad_norm_


class tofp16(nn.Module):
    """A layer that casts its input to float16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """Holds `network` in float16, apart from affine batchnorm, and casts its inputs."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Tensor) -> Any:
        return self.network(*(each.half() if each.is_floating_point() else each for each in inputs))


def _stays_float(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast every affine batchnorm in `module` to float32."""
    for batchnorm in filter(_stays_float, module.modules()):
        batchnorm.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """Put `network` in float16 behind an input cast. Its state keys gain the prefix `1.`."""
    return nn.Sequential(tofp16(), BN_convert_float(network.half()))


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the floating-point tensors of `module` itself, and not those of its children."""
    module._apply(  # type: ignore[no-untyped-call]
        lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, recurse=False
    )


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast `network` in place, apart from affine batchnorm."""
    for module in network.modules():
        if not _stays_float(module):
            convert_module(module, dtype)
    return network


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable parameters and their float32 copies, joined into one if `flat_master`."""
    params = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in params]
    if not flat_master:
        return params, [nn.Parameter(copy) for copy in copies]
    master = nn.Parameter(_flatten(copies))
    master.grad = torch.zeros_like(master)
    return params, [master]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    if flat_master:
        grads = [
            torch.zeros_like(each) if each.grad is None else each.grad for each in model_params
        ]
        master_params[0].grad = _flatten(grads).to(master_params[0])
        return
    for param, master in zip(model_params, master_params, strict=True):
        master.grad = None if param.grad is None else param.grad.to(master, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    params, masters = list(model_params), list(master_params)
    if flat_master:
        pieces = torch.split(masters[0], [param.numel() for param in params])
        masters = [piece.view_as(param) for piece, param in zip(pieces, params, strict=True)]
    if params:
        torch._foreach_copy_(params, masters)


def to_python_float(t: Any) -> Any:
    return t.item() if hasattr(t, "item") else t[0]


def _flatten(tensors: list[Tensor]) -> Tensor:
    return torch.cat([tensor.reshape(-1).float() for tensor in tensors])
