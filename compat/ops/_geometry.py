"""Where a convolution's taps fall."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

Pair = tuple[int, int]


def pair(name: str, value: int | Sequence[int]) -> Pair:
    if not isinstance(value, (int, Sequence)) and hasattr(value, "tolist"):
        value = value.tolist()  # An array or a tensor.
    values = tuple(value) if isinstance(value, Sequence) else (value, value)
    if len(values) != 2 or not all(isinstance(each, (int, Integral)) for each in values):
        raise TypeError(f"{name} must be an int or a pair of ints, got {value!r}")
    return int(values[0]), int(values[1])


class Geometry(NamedTuple):
    """Each pair is (height, width)."""

    stride: Pair
    padding: Pair
    dilation: Pair

    @classmethod
    def of(
        cls,
        stride: int | Sequence[int],
        padding: int | Sequence[int],
        dilation: int | Sequence[int],
    ) -> Geometry:
        return cls(pair("stride", stride), pair("padding", padding), pair("dilation", dilation))

    def output_size(self, image: Sequence[int], kernel: Sequence[int]) -> Pair:
        height, width = (
            (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1
            for size, taps, stride, padding, dilation in zip(image, kernel, *self, strict=True)
        )
        return height, width
