"""Time and peak memory of the ops against their peers, forward plus backward, on a CPU or a GPU."""

from __future__ import annotations

import argparse
import ctypes
import re
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torchvision
from torch import Tensor
from torch.nn import functional as F

from ampmigrate.compat import ops

Step = Callable[[], object]
OURS = "ampmigrate"
GAMMA, ALPHA = 2.0, 0.25


def deform_steps(batch: int, channels: int, side: int, groups: int) -> dict[str, Step]:
    image = torch.randn(batch, channels, side, side)
    weight, bias = torch.randn(channels, channels, 3, 3) / channels, torch.randn(channels)
    offset = 2 * torch.randn(batch, 18 * groups, side, side)
    mask = torch.rand(batch, 9 * groups, side, side)
    grad = torch.randn_like(image)
    leaves = [each.requires_grad_() for each in (image, weight, bias, offset, mask)]

    def deformable(function: Callable[..., Tensor]) -> Step:
        return lambda: torch.autograd.grad(
            function(image, offset, weight, bias, padding=1, mask=mask), leaves, grad
        )

    def plain() -> object:
        return torch.autograd.grad(F.conv2d(image, weight, bias, padding=1), leaves[:3], grad)

    return {
        OURS: deformable(ops.deform_conv2d),
        "torchvision": deformable(torchvision.ops.deform_conv2d),
        "conv2d": plain,
    }


def eager_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    labels = targets[:, None]
    positive = labels == torch.arange(1, logits.shape[1] + 1, device=logits.device)
    wrongness = torch.where(positive, -logits, logits)
    weight = torch.where(positive, ALPHA, 1 - ALPHA) * (labels >= 0)
    return (weight * wrongness.sigmoid() ** GAMMA * F.softplus(wrongness)).sum()


def focal_steps(rows: int, classes: int) -> dict[str, Step]:
    logits = (2 * torch.randn(rows, classes) - 2).requires_grad_()
    targets = torch.randint(-1, classes + 1, (rows,))

    def step(loss: Callable[[Tensor, Tensor], Tensor]) -> Step:
        return lambda: torch.autograd.grad(loss(logits, targets), logits)

    return {
        OURS: step(lambda *inputs: ops.sigmoid_focal_loss(*inputs, GAMMA, ALPHA).sum()),
        "eager": step(eager_focal_loss),
        "torch.compile": step(torch.compile(eager_focal_loss, fullgraph=True)),
    }


CASES: dict[str, Callable[[], dict[str, Step]]] = {
    "deform N=2 64x56x56 G=1": lambda: deform_steps(2, 64, 56, 1),
    "deform N=1 128x64x64 G=8": lambda: deform_steps(1, 128, 64, 8),
    "focal 200000x80": lambda: focal_steps(200_000, 80),
}


def seconds(step: Step, device: torch.device) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    step()  # As in a training loop, the memory that the step needs was in use a moment ago.
    wait()
    started = time.perf_counter()
    step()
    wait()
    return time.perf_counter() - started


def peak_megabytes(step: Step, device: torch.device) -> float:
    """How far one step raises the memory in use. NaN where the system cannot tell."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return (torch.cuda.max_memory_allocated() - before) / 1e6
    if sys.platform != "linux":
        return float("nan")
    ctypes.CDLL(None).malloc_trim(0)  # Or the step would reuse pages that are counted already.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = resident_bytes("VmRSS")
    step()
    return (resident_bytes("VmHWM") - before) / 1e6


def resident_bytes(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)


def compare(name: str, steps: dict[str, Step], device: torch.device, runs: int) -> None:
    results = {peer: step() for peer, step in steps.items()}  # Also the warm-up.
    for peer in results.keys() - {OURS, "conv2d"}:
        for ours, theirs in zip(results[OURS], results[peer], strict=True):
            # Loose, since a sample that rounds onto the image's edge has another offset gradient.
            if not (ours - theirs).norm() <= 1e-2 * theirs.norm():
                sys.exit(f"{name}: our gradients differ from those of {peer}")
    del results
    times: dict[str, list[float]] = {peer: [] for peer in steps}
    for _ in range(runs):  # In turns, so that a slow moment of the machine hits all alike.
        for peer, step in steps.items():
            times[peer].append(seconds(step, device))
    ours = statistics.median(times[OURS])
    for peer, step in steps.items():
        median = statistics.median(times[peer])
        memory = peak_megabytes(step, device)
        print(f"| {name} | {peer} | {1e3 * median:.1f} | {median / ours:.2f} | {memory:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--runs", type=int, default=15)
    parser.add_argument("--only", default="", help="run the cases whose name holds this text")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # conv2d should compute in fp32, like the others.
    print(f"torch {torch.__version__}, {args.threads} threads, back end {ops.backend(args.device)}")
    print(
        "\n| Case | Implementation | Median, ms | Time / ours | Peak, MB |\n|---|---|---|---|---|"
    )
    for name, make_steps in CASES.items():
        if args.only in name:
            with args.device:
                steps = make_steps()
            compare(name, steps, args.device, args.runs)


if __name__ == "__main__":
    main()
