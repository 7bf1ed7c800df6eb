"""The back end's allocations, on CPU tensors and without the kernels, which allocate nothing."""

import itertools

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from ampmigrate.compat.ops._geometry import Geometry

triton = pytest.importorskip("triton")
torchvision = pytest.importorskip("torchvision")

from ampmigrate.compat.ops._backends import triton as backend  # noqa: E402
from ampmigrate.compat.ops._backends.triton import chunks  # noqa: E402


def peak(function):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        function()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize(
    ("batch", "channels", "size", "kernel", "stride"),
    [(1, 32, 32, 3, 1), (2, 16, 32, 3, 1), (1, 32, 64, 3, 2), (1, 64, 128, 1, 2), (8, 64, 9, 3, 1)],
)
def test_peak_memory_is_within_torchvisions(monkeypatch, batch, channels, size, kernel, stride):
    monkeypatch.setattr(triton.JITFunction, "run", lambda *args, **kwargs: None)
    geometry = Geometry.of(stride, kernel // 2, 1)
    out = geometry.output_size((size, size), (kernel, kernel))
    input = torch.zeros(batch, channels, size, size, requires_grad=True)
    offset = torch.zeros(batch, 2 * kernel**2, *out, requires_grad=True)
    weight = torch.zeros(channels, channels, kernel, kernel, requires_grad=True)
    operands, grad = (input, offset, weight), torch.zeros(batch, channels, *out)

    def theirs():
        return torchvision.ops.deform_conv2d(*operands, None, *geometry)

    output = theirs()
    their_backward = peak(lambda: output.backward(grad))
    needs = [True, True, True, False]
    with torch.no_grad():
        forward = peak(lambda: backend.deform_forward(*operands, None, None, geometry))
        backward = peak(lambda: backend.deform_backward(grad, *operands, None, geometry, needs))
        assert forward <= peak(theirs)
    assert backward <= their_backward


@pytest.mark.parametrize(("batch", "size"), [(64, 200), (1, 4000), (4096, 7)])
def test_columns_stay_within_128_mib_however_large_the_input(batch, size):
    shape = batch, 256, size, size
    plan = chunks.plan(shape, shape, taps=9, copies=2)
    for slices, total in (plan.images, batch), (plan.rows, size):
        assert [i for each in slices for i in range(total)[each]] == list(range(total))
    assert 4 * 256 * 9 * plan.images[0].stop * plan.rows[0].stop * size <= 2**27
