"""The choices that shape a rewrite."""

from dataclasses import dataclass
from typing import Literal

Device = Literal["cuda", "cpu", "auto"]
Dtype = Literal["float16", "bfloat16"]


@dataclass(frozen=True)
class Options:
    device: Device = "cuda"
    dtype: Dtype = "float16"
