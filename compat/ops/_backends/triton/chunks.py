"""Cuts a deformable convolution into chunks whose scratch memory is bounded."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Rows of the column matrix are padded to this many floats, for aligned, vectorised access.
ALIGNMENT = 16
# In floats. 128 MiB of columns keep any GPU busy, and cutting up 1 MiB only adds launches.
_MOST = 2**25
_LEAST = 2**18


class Plan(NamedTuple):
    """A chunk is one of `images` by one of `rows` (of the output). The first is the largest."""

    images: list[slice]
    rows: list[slice]
    channels_last: bool


def plan(input_shape: Sequence[int], out_shape: Sequence[int], taps: int, copies: int) -> Plan:
    """Fit a chunk's columns, its products and `copies` channels-last copies of its images into
    the memory that torchvision takes for its columns alone."""
    batch, channels, height, width = input_shape
    _, out_channels, out_height, out_width = out_shape
    # torchvision unfolds this many images at once.
    together = max(n for n in range(1, 33) if batch % n == 0)
    budget = channels * taps * (together * out_height * out_width - ALIGNMENT)
    budget = max(budget, _LEAST)

    copied = copies * channels * height * width
    # With a 1x1 kernel or a long stride, the copies would leave no room for the columns.
    channels_last = 4 * copied <= 3 * budget
    if not channels_last:
        copied = 0
    per_row = (channels * taps + out_channels) * out_width
    per_image = per_row * out_height
    images = min(budget // (per_image + copied), _MOST // per_image)
    rows = out_height if images else min(budget - copied, _MOST) // per_row
    return Plan(_split(batch, images), _split(out_height, rows), channels_last)


def _split(total: int, most: int) -> list[slice]:
    pieces = math.ceil(total / max(most, 1))
    size = math.ceil(total / pieces)
    return [slice(start, min(start + size, total)) for start in range(0, total, size)]
