"""What only a GPU can show. test_triton.py also runs on one, where there is one."""

import pytest
import torch

from ampmigrate.compat import ops

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def operands(batch=2, channels=64, size=56, groups=1, device="cuda"):
    torch.manual_seed(0)
    shapes = [
        (batch, channels, size, size),
        (batch, 18 * groups, size, size),
        (channels, channels, 3, 3),
        (batch, 9 * groups, size, size),
    ]
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def step(convolve, input, offset, weight, mask):
    output = convolve(input, offset, weight, padding=1, mask=mask)
    return output, *torch.autograd.grad(output.square().mean(), (input, offset, weight, mask))


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert (got.cpu() - wanted.cpu()).norm() <= 1e-5 * wanted.cpu().norm()


def needs_memory(gibibytes):
    if torch.cuda.mem_get_info()[0] < gibibytes * 2**30:
        pytest.skip(f"needs {gibibytes} GiB of GPU memory")


def test_triton_is_chosen():
    assert ops.backend("cuda") == "triton"


def test_a_step_can_be_captured_so_it_keeps_to_the_stream_and_never_synchronises():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        tensors = operands()
        expected = [each.detach() for each in step(ops.deform_conv2d, *tensors)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        actual = step(ops.deform_conv2d, *tensors)
    graph.replay()
    assert_same(actual, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensors_need_not_be_on_the_current_device():
    actual = step(ops.deform_conv2d, *operands(device="cuda:1"))
    assert_same(actual, step(ops.deform_conv2d, *operands(device="cuda:0")))


@pytest.mark.parametrize("shape", [(2, 64, 56, 1), (1, 128, 64, 8)])
def test_peak_memory_is_within_torchvisions(shape):
    torchvision = pytest.importorskip("torchvision")
    tensors = operands(*shape)

    def peak(convolve):
        step(convolve, *tensors)
        torch.cuda.reset_peak_memory_stats()
        step(convolve, *tensors)
        return torch.cuda.max_memory_allocated()

    assert peak(ops.deform_conv2d) <= peak(torchvision.ops.deform_conv2d)


def test_focal_past_two_billion_elements():
    needs_memory(20)
    rows = 2**31 // 80 + 1000
    logits = torch.randn(rows, 80, device="cuda")
    targets = torch.randint(81, (rows,), device="cuda")
    actual = ops.sigmoid_focal_loss(logits, targets, 2.0, 0.25)[-9:]
    assert_same([actual], [ops.sigmoid_focal_loss(logits[-9:], targets[-9:], 2.0, 0.25)])


def test_deform_past_two_billion_elements():
    needs_memory(12)
    input = torch.randn(1, 33, 8192, 8192, device="cuda")
    weight = torch.randn(2, 33, 1, 1, device="cuda")
    offset = torch.zeros(1, 2, 16, 16, device="cuda")
    expected = torch.nn.functional.conv2d(input[:, :, ::512, ::512].cpu(), weight.cpu())
    assert_same([ops.deform_conv2d(input, offset, weight, stride=512)], [expected])
