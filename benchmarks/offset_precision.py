"""What half precision costs a `DCN` layer, as relative L2 error against fp64."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torchvision
from torch import Tensor

from ampmigrate.compat import ops

Layer = Callable[[ops.DCN, Tensor], Tensor]


def with_half_offsets(convolve_in: torch.dtype) -> Layer:
    """The offsets come out of an fp16 convolution, as they do under Apex or autocast."""

    def run(layer: ops.DCN, image: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.float16):
            offset, mask = layer.conv_offset_mask(image).split([18, 9], dim=1)
        tensors = image, offset, layer.weight, layer.bias, mask.sigmoid()
        *first, mask = (each.to(convolve_in) for each in tensors)
        return torchvision.ops.deform_conv2d(*first, padding=1, mask=mask)

    return run


def under_autocast(layer: ops.DCN, image: Tensor) -> Tensor:
    with torch.autocast("cpu", torch.float16):
        return layer(image)


def measure(run: Layer, side: int, spread: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The output, and the gradient of the weights that predict the offsets."""
    torch.manual_seed(0)
    layer = ops.DCN(16, 16, 3, 1, 1)
    image = torch.randn(1, 16, side, side).half()
    predictor = layer.conv_offset_mask.weight
    torch.nn.init.normal_(predictor[:18], std=spread / 12)  # 12 is the root of the fan-in.
    grad = torch.randn(1, 16, side, side).half()
    if dtype == torch.float64:
        layer, image = layer.double(), image.double()
    output = run(layer, image)
    output.backward(grad.to(output.dtype))
    return output.detach().double(), layer.conv_offset_mask.weight.grad[:18].double()


def main() -> None:
    ways = {
        "`ops.DCN`": under_autocast,
        "fp16 offsets, fp32 kernel": with_half_offsets(torch.float32),
        "fp16 kernel": with_half_offsets(torch.float16),
    }
    print("| Map | Offsets, px | Way | Output | Offset gradient |\n|---|---|---|---|---|")
    for side, spread in ((32, 2), (128, 2), (128, 16)):
        exact = measure(ops.DCN.__call__, side, spread, torch.float64)
        for name, run in ways.items():
            found = measure(run, side, spread, torch.float16)
            errors = [(a - b).norm() / b.norm() for a, b in zip(found, exact, strict=True)]
            print(f"| {side} | {spread} | {name} | {errors[0]:.1e} | {errors[1]:.1e} |")


if __name__ == "__main__":
    main()
