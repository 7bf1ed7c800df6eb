"""DCNv2's convolution modules, with its arguments and checkpoint keys."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ._deform_conv import deform_conv2d
from ._geometry import Geometry, pair
from ._precision import autocast_off, compute_dtype, widen


class DCNv2(nn.Module):
    """A modulated deformable convolution that is given its offsets and mask."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
    ) -> None:
        super().__init__()
        if deformable_groups < 1 or in_channels % deformable_groups:
            raise ValueError(
                f"deformable_groups ({deformable_groups}) must divide in_channels ({in_channels})"
            )
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.kernel_size = pair("kernel_size", kernel_size)
        self.stride, self.padding, self.dilation = Geometry.of(stride, padding, dilation)
        self.deformable_groups = deformable_groups
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, *self.kernel_size))
        self.bias = nn.Parameter(torch.empty(out_channels))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = 1 / math.sqrt(self.in_channels * math.prod(self.kernel_size))
        nn.init.uniform_(self.weight, -bound, bound)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, offset: Tensor, mask: Tensor) -> Tensor:
        channels = 2 * self.deformable_groups * self.kernel_size[0] * self.kernel_size[1]
        if offset.dim() == 4 and offset.shape[1] != channels:
            raise ValueError(
                f"offset must have {channels} channels for {self.deformable_groups} deformable"
                f" groups, got {offset.shape[1]}"
            )
        return deform_conv2d(
            input, offset, self.weight, self.bias, self.stride, self.padding, self.dilation, mask
        )

    def extra_repr(self) -> str:
        return (
            f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size},"
            f" stride={self.stride}, padding={self.padding}, dilation={self.dilation},"
            f" deformable_groups={self.deformable_groups}"
        )


class DCN(DCNv2):
    """A `DCNv2` that predicts its own offsets and mask, in fp32.

    With `extra_offset_mask` (FaPN), the input is `[features, source of the offsets]`. FaPN also
    passes `main_path`, which is not read.
    """

    _version = 2  # The extension's checkpoints have 1.

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int],
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int] = 1,
        deformable_groups: int = 1,
        extra_offset_mask: bool = False,
    ) -> None:
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, deformable_groups
        )
        self.extra_offset_mask = extra_offset_mask
        self.conv_offset_mask = nn.Conv2d(
            in_channels,
            3 * deformable_groups * math.prod(self.kernel_size),
            self.kernel_size,
            self.stride,
            self.padding,
            self.dilation,
        )
        self.init_offset()

    def init_offset(self) -> None:
        for parameter in self.conv_offset_mask.parameters():
            nn.init.zeros_(parameter)

    def forward(self, input: Tensor | Sequence[Tensor], main_path: object = None) -> Tensor:  # type: ignore[override]
        if isinstance(input, Tensor) == bool(self.extra_offset_mask):
            expected = "[features, offset source]" if self.extra_offset_mask else "one tensor"
            raise TypeError(
                f"DCN with extra_offset_mask={self.extra_offset_mask} takes {expected},"
                f" got {type(input).__name__}"
            )
        features, source = (input, input) if isinstance(input, Tensor) else input
        predicted = self._predict(source)
        samples = predicted.shape[1] // 3
        offset, mask = torch.split(predicted, [2 * samples, samples], dim=1)
        return super().forward(features, offset, mask.sigmoid())

    def _predict(self, source: Tensor) -> Tensor:
        conv = self.conv_offset_mask
        with autocast_off(source.device):
            source = source.to(compute_dtype(conv.weight))
            if conv.weight.dtype == source.dtype:
                predicted: Tensor = conv(source)  # Through the module, so that its hooks run.
                return predicted
            weight, bias = widen(conv.weight), widen(conv.bias)
            return F.conv2d(source, weight, bias, conv.stride, conv.padding, conv.dilation)

    def _load_from_state_dict(
        self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any
    ) -> None:
        if self.dilation != (1, 1) and metadata.get("version") != self._version:
            warnings.warn(
                f"{prefix}conv_offset_mask: the DCNv2 extension predicted offsets without the"
                f" layer's dilation {self.dilation}, and read them at the wrong pixels. If it wrote"
                " this checkpoint, the layer now computes differently and needs fine-tuning.",
                stacklevel=2,
            )
        super()._load_from_state_dict(state, prefix, metadata, *rest)
