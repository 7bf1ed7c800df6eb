"""Time an O1 training step on the shim against the same step written with torch.amp.

Usage: python -m benchmarks.shim_step [--rounds N] [--device cpu|cuda] [--without-convolutions]

The variants take turns in a shuffled order, so that drift reaches them alike. A second copy of the
torch.amp variant shows how much of a difference is noise.
"""

import argparse
import functools
import random
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

from ampmigrate.compat import amp

MAX_DEPTH = 64
CLASSES = 10
# Low enough that no step overflows, since a skipped step is cheaper.
LOSS_SCALE = 8.0
WARM_UP_STEPS = 1


def conv_norm(inputs, outputs, size, stride=1):
    conv = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.first = conv_norm(inputs, outputs, 3, stride)
        self.second = conv_norm(outputs, outputs, 3)
        self.shortcut = nn.Identity() if stride == 1 else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.second(F.relu(self.first(x))) + self.shortcut(x))


def resnet18():
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    model = nn.Sequential(
        conv_norm(3, 64, 7, 2),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        *map(Residual, widths, widths[1:]),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(512, CLASSES),
    )
    return model, torch.randn(4, 3, 32, 32)


def transformer():
    width, length = 128, 32
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True)
    model = nn.Sequential(
        nn.Embedding(1000, width),
        nn.TransformerEncoder(layer, 4),
        nn.Flatten(),
        nn.Linear(length * width, CLASSES),
    )
    return model, torch.randint(1000, (4, length))


class Variant:
    def __init__(self, model, inputs):
        # Shared, so that every variant computes with the same values in the same memory.
        self.model = model
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=1e-5, momentum=0.9)
        self.inputs = inputs
        self.labels = torch.arange(len(inputs), device=inputs.device) % CLASSES

    def loss(self):
        logits = self.model(self.inputs)
        assert logits.dtype == torch.float16
        return F.cross_entropy(logits, self.labels)


class Native(Variant):
    def __init__(self, model, inputs):
        super().__init__(model, inputs)
        self.scaler = torch.amp.GradScaler(inputs.device.type, init_scale=LOSS_SCALE)

    def step(self):
        self.optimizer.zero_grad()
        with torch.autocast(self.inputs.device.type, torch.float16):
            loss = self.loss()
        self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def measure(self, timer):
        seconds = timer(self)
        assert self.scaler.get_scale() == LOSS_SCALE, "a step was skipped"
        return seconds


class Shim(Variant):
    def __init__(self, model, inputs):
        super().__init__(model, inputs)
        amp.initialize(self.model, self.optimizer, max_loss_scale=LOSS_SCALE, verbosity=0)
        amp._amp_state.handle._deactivate()

    def step(self):
        self.optimizer.zero_grad()
        with amp.scale_loss(self.loss(), self.optimizer) as scaled_loss:
            scaled_loss.backward()
        self.optimizer.step()

    def measure(self, timer):
        # O1 is process-wide, and the other variants must run on an untouched torch.
        amp.initialize(self.model, max_loss_scale=LOSS_SCALE, verbosity=0)
        seconds = timer(self)
        amp._amp_state.handle._deactivate()
        assert amp._amp_state.loss_scalers[0].loss_scale() == LOSS_SCALE, "a step was skipped"
        return seconds


def whole_step(variant):
    on_gpu = variant.inputs.is_cuda
    clock = time.perf_counter if on_gpu else time.process_time
    start = clock()
    variant.step()
    if on_gpu:
        torch.cuda.synchronize()
    return clock() - start


def step_without_convolutions(variant):
    """On a CPU these kernels take most of a step, and vary by more than the shim costs."""
    with torch.profiler.profile() as profile, torch.profiler.record_function("step"):
        variant.step()
    others = [each for each in profile.key_averages() if "slow_conv" not in each.key]
    return sum(each.self_cpu_time_total for each in others) / 1e6


def at_stack_depth(depth, function):
    """The speed of torch's float16 CPU convolution moves by a tenth with the C stack's depth."""
    return next(map(at_stack_depth, [depth - 1], [function])) if depth else function()


def compare(build, device, rounds, timer):
    torch.manual_seed(0)
    model, inputs = (each.to(device) for each in build())
    kinds = {"torch.amp": Native, "torch.amp again": Native, "shim": Shim}
    variants = {name: kind(model, inputs) for name, kind in kinds.items()}
    times = {name: [] for name in variants}
    for _ in range(WARM_UP_STEPS + rounds):
        for name in random.sample(list(variants), len(variants)):
            measure = functools.partial(variants[name].measure, timer)
            times[name].append(at_stack_depth(random.randrange(MAX_DEPTH), measure))
    baseline = times["torch.amp"][WARM_UP_STEPS:]
    for name, all_seconds in times.items():
        seconds = all_seconds[WARM_UP_STEPS:]
        changes = [ours / theirs - 1 for ours, theirs in zip(seconds, baseline, strict=True)]
        low, median, high = statistics.quantiles(changes, n=4)
        print(
            f"{build.__name__:12} {name:16} {1000 * statistics.median(seconds):8.1f} ms  "
            f"{median:+.1%} (quartiles {low:+.1%}, {high:+.1%})",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--without-convolutions", action="store_true", help="CPU only")
    args = parser.parse_args()
    random.seed(0)
    torch.set_num_threads(1)
    if args.without_convolutions:
        compare(resnet18, args.device, args.rounds, step_without_convolutions)
    else:
        for build in (transformer, resnet18):
            compare(build, args.device, args.rounds, whole_step)


if __name__ == "__main__":
    main()
