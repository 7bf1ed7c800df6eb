"""The kernels in plain torch, for any device and dtype.

The backward functions are themselves differentiable, and so give every higher derivative.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from .._geometry import Geometry
from .._precision import product


def focal_forward(logits: Tensor, targets: Tensor, gamma: float, alpha: float) -> Tensor:
    wrongness, _, weight = _focal_terms(logits, targets, gamma, alpha)
    return (-weight * F.logsigmoid(-wrongness)).contiguous()


def focal_backward(
    grad: Tensor, logits: Tensor, targets: Tensor, gamma: float, alpha: float
) -> Tensor:
    wrongness, positive, weight = _focal_terms(logits, targets, gamma, alpha)
    log_right = F.logsigmoid(-wrongness)
    slope = weight * (wrongness.sigmoid() - gamma * log_right.exp() * log_right)
    result = grad * torch.where(positive, -slope, slope)
    return result.masked_fill(targets[:, None] < 0, 0).contiguous()


def _focal_terms(
    logits: Tensor, targets: Tensor, gamma: float, alpha: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The logit of the wrong answer, where the positives are, and the cross entropy's weight."""
    labels = targets[:, None]
    positive = labels == torch.arange(1, logits.shape[1] + 1, device=logits.device)
    wrongness = torch.where(positive, -logits, logits).masked_fill(labels < 0, 0)
    weight = torch.full_like(logits, 1 - alpha).masked_fill(positive, alpha) * (labels >= 0)
    if gamma:
        weight = weight * (gamma * F.logsigmoid(wrongness)).exp()
    return wrongness, positive, weight


class _Tap(NamedTuple):
    """One kernel position's samples. Tensors broadcast to [N, G, C / G, pixels]."""

    corners: list[Tensor]  # Indices into the framed image: top left, top right, then the bottom.
    values: list[Tensor]
    down: Tensor
    right: Tensor
    mask: Tensor | float

    def shares(self) -> list[Tensor]:
        up, left = 1 - self.down, 1 - self.right
        return [up * left, up * self.right, self.down * left, self.down * self.right]

    def sample(self) -> Tensor:
        a, b, c, d = (v * share for v, share in zip(self.values, self.shares(), strict=True))
        return a + b + c + d

    def slopes(self) -> tuple[Tensor, Tensor]:
        a, b, c, d = self.values
        along_y = (c - a) * (1 - self.right) + (d - b) * self.right
        along_x = (b - a) * (1 - self.down) + (d - c) * self.down
        return along_y, along_x


def _taps(
    input: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None, geometry: Geometry
) -> Iterator[_Tap]:
    height, width = input.shape[2:]
    kernel_h, kernel_w = weight.shape[2:]
    taps = kernel_h * kernel_w
    # A frame of zeros stands for the corners outside. Samples that are outside altogether read
    # its two bottom rows.
    image = _split(F.pad(input, (1, 1, 1, 2)).flatten(2), 1, offset.shape[1] // (2 * taps), -1)
    row = width + 2
    first_y, first_x = (
        torch.arange(size, device=input.device) * stride - padding
        for size, stride, padding, _ in zip(offset.shape[2:], *geometry, strict=True)
    )
    offsets = _split(offset, 1, -1, taps, 2, 1)
    masks = None if mask is None else _split(mask.flatten(2), 1, -1, taps, 1)
    for tap in range(taps):
        i, j = divmod(tap, kernel_w)
        y = (offsets[:, :, tap, 0] + (first_y[:, None] + i * geometry.dilation[0])).flatten(3)
        x = (offsets[:, :, tap, 1] + (first_x + j * geometry.dilation[1])).flatten(3)
        inside = (y > -1) & (y < height) & (x > -1) & (x < width)
        top = torch.where(inside, y.detach().floor(), height).long() + 1
        left = torch.where(inside, x.detach().floor(), -1).long() + 1
        corners = [
            (top * row + left + step).expand(-1, -1, image.shape[2], -1)
            for step in (0, 1, row, row + 1)
        ]
        values = [image.gather(3, corner) for corner in corners]
        modulation = 1.0 if masks is None else masks[:, :, tap]
        yield _Tap(corners, values, _fraction(y), _fraction(x), modulation)


def _fraction(coordinate: Tensor) -> Tensor:
    """NaN stays NaN, so that a diverged run shows."""
    finite = coordinate.masked_fill(coordinate.isinf(), 0)
    return finite - finite.detach().floor()


def _split(tensor: Tensor, dim: int, *sizes: int) -> Tensor:
    return torch.unflatten(tensor, dim, sizes)


def _regroup(tensor: Tensor, groups: int) -> Tensor:
    return _split(tensor.flatten(1, 2), 1, groups, -1)


def deform_forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    groups = input.shape[1] // weight.shape[1]
    filters = _split(weight.flatten(2), 0, groups, -1).unbind(3)
    output = input.new_zeros(len(input), len(weight), *offset.shape[2:])
    for tap, matrix in zip(_taps(input, offset, weight, mask, geometry), filters, strict=True):
        term = product(matrix, _regroup(tap.sample() * tap.mask, groups))
        output = output + term.reshape(output.shape)  # In place, `vmap` could not add its batch.
    return output if bias is None else output + bias[:, None, None]


def deform_backward(
    grad: Tensor,
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    mask: Tensor | None,
    geometry: Geometry,
    needs: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    needs_input, needs_offset, needs_weight, needs_mask = needs
    batch, channels, height, width = input.shape
    groups = channels // weight.shape[1]
    filters = _split(weight.flatten(2), 0, groups, -1).unbind(3)
    grad = _split(grad.flatten(2), 1, groups, -1)
    d_image = input.new_zeros(batch, channels, (height + 3) * (width + 2))
    d_offsets, d_filters, d_masks = [], [], []
    for tap, matrix in zip(_taps(input, offset, weight, mask, geometry), filters, strict=True):
        sample = tap.sample()
        d_column = _regroup(product(matrix.mT, grad), sample.shape[1])
        d_sample = d_column * tap.mask
        if needs_input:
            for corner, share in zip(tap.corners, tap.shares(), strict=True):
                d_image.scatter_add_(2, corner.flatten(1, 2), (d_sample * share).flatten(1, 2))
        if needs_offset:
            d_offsets += [(d_sample * slope).sum(2) for slope in tap.slopes()]
        if needs_weight:
            d_filters.append(product(grad, _regroup(sample * tap.mask, groups).mT).sum(0))
        if needs_mask:
            d_masks.append((d_column * sample).sum(2))
    d_input = _split(d_image, 2, height + 3, width + 2)[:, :, 1:-2, 1:-1]
    return (
        d_input.clone(memory_format=torch.contiguous_format) if needs_input else None,
        _joined(d_offsets, 2, offset),
        _joined(d_filters, 3, weight),
        _joined(d_masks, 2, mask),
    )


def _joined(parts: list[Tensor], dim: int, like: Tensor | None) -> Tensor | None:
    if not parts or like is None:
        return None
    return torch.stack(parts, dim).reshape(like.shape).contiguous()
