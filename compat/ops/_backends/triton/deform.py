"""Deformable convolution: sample a chunk into columns, then multiply by the weight."""

import warnings
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from ..._geometry import Geometry
from ..._tf32 import tf32_off
from . import chunks, deform_kernels


def deform_forward(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    mask: Tensor | None,
    geometry: Geometry,
) -> Tensor:
    sampler = _Sampler(input, offset, weight, mask, geometry, copies=1)
    output = input.new_empty(sampler.out_shape)
    for images in sampler.plan.images:
        source = sampler.source(images)
        for rows in sampler.plan.rows:
            sampler.run(source, images, rows)
            with tf32_off():
                product = torch.bmm(sampler.filters, sampler.columns(images, rows))
            target = output[images, :, rows].transpose(0, 1)
            if bias is None:
                target.copy_(product.view(target.shape))
            else:
                torch.add(product.view(target.shape), bias[:, None, None, None], out=target)
            del product  # before the next is allocated
        del source
    return output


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
    if needs_input:
        _alert_not_deterministic()
    sampler = _Sampler(input, offset, weight, mask, geometry, copies=2 if needs_input else 1)
    d_input = input.new_empty(input.shape) if needs_input else None
    d_offset = offset.new_empty(offset.shape) if needs_offset else None
    d_weight = weight.new_zeros(weight.shape) if needs_weight else None
    d_mask = mask.new_empty(mask.shape) if needs_mask and mask is not None else None
    filters = sampler.filters

    for images in sampler.plan.images:
        source = sampler.source(images)
        d_source = None
        if d_input is not None:
            copied = sampler.plan.channels_last
            d_source = torch.zeros_like(source) if copied else d_input[images].zero_()
        for rows in sampler.plan.rows:
            columns = sampler.columns(images, rows)
            d_product = grad[images, :, rows].transpose(0, 1).reshape(*filters.shape[:2], -1)
            if any(wanted is not None for wanted in (d_input, d_offset, d_mask)):
                with tf32_off():
                    torch.bmm(filters.mT, d_product, out=columns)
            sampler.run(
                source, images, rows, d_source, d_offset, d_mask, write_columns=needs_weight
            )
            if d_weight is not None:
                with tf32_off():
                    d_weight.view(filters.shape).baddbmm_(d_product, columns.mT)
            del d_product  # before the next is allocated
        if d_input is not None and d_source is not None and sampler.plan.channels_last:
            d_input[images] = d_source.permute(0, 3, 1, 2)
        del source, d_source
    return d_input, d_offset, d_weight, d_mask


class _Sampler:
    """One call's column buffer, and the kernel launches that fill it chunk by chunk."""

    def __init__(
        self,
        input: Tensor,
        offset: Tensor,
        weight: Tensor,
        mask: Tensor | None,
        geometry: Geometry,
        copies: int,
    ) -> None:
        batch, channels = input.shape[:2]
        out_channels, filter_channels, kernel_h, kernel_w = weight.shape
        groups = channels // filter_channels
        self.filters = weight.reshape(groups, out_channels // groups, -1)
        self.out_shape = (batch, out_channels, *offset.shape[2:])
        self._taps = kernel_h * kernel_w
        self.plan = chunks.plan(input.shape, self.out_shape, self._taps, copies)

        self._input = input
        self._offset = offset.contiguous()
        self._mask = None if mask is None else mask.contiguous()
        self._sizes = (
            *input.shape[2:],
            *offset.shape[2:],
            kernel_h,
            kernel_w,
            *geometry.stride,
            *geometry.padding,
            *geometry.dilation,
        )
        largest = self._samples(self.plan.images[0], self.plan.rows[0])
        self._pitch = triton.cdiv(largest, chunks.ALIGNMENT) * chunks.ALIGNMENT
        self._buffer = input.new_empty(groups, filter_channels * self._taps, self._pitch)

    def source(self, images: slice) -> Tensor:
        """Those images, laid out as the plan wants them."""
        part = self._input[images]
        return (part.permute(0, 2, 3, 1) if self.plan.channels_last else part).contiguous()

    def columns(self, images: slice, rows: slice) -> Tensor:
        return self._buffer[:, :, : self._samples(images, rows)]

    def run(
        self,
        source: Tensor,
        images: slice,
        rows: slice,
        d_source: Tensor | None = None,
        d_offset: Tensor | None = None,
        d_mask: Tensor | None = None,
        write_columns: bool = True,
    ) -> None:
        groups = self._offset.shape[1] // (2 * self._taps)
        group_channels = self._input.shape[1] // groups
        # 32 channels are one cache line.
        block_c = min(triton.next_power_of_2(group_channels), 32)
        # One 4-float vector for each of the 128 threads. With two, backward nears 255 registers.
        block_s = min(512 // block_c, 128)
        samples = self._samples(images, rows)
        with torch.cuda.device(source.get_device()):
            deform_kernels.sample[(triton.cdiv(samples, block_s) * groups * self._taps,)](
                self._buffer,
                source,
                self._offset,
                self._mask,
                d_source,
                d_offset,
                d_mask,
                self._pitch,
                samples,
                images.start,
                rows.start,
                rows.stop - rows.start,
                *self._sizes,
                GROUPS=groups,
                GROUP_CHANNELS=group_channels,
                CHANNELS_LAST=self.plan.channels_last,
                WRITE_COLUMNS=bool(write_columns),
                BLOCK_C=block_c,
                BLOCK_S=block_s,
                num_stages=1,
            )

    def _samples(self, images: slice, rows: slice) -> int:
        return int((images.stop - images.start) * (rows.stop - rows.start) * self.out_shape[3])


def _alert_not_deterministic() -> None:
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = (
        "The input gradient of ampmigrate's deform_conv2d does not have a deterministic "
        "implementation in Triton, but you set torch.use_deterministic_algorithms(True). "
        "Set AMPMIGRATE_BACKEND=reference to use torch's own operations."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=2)
