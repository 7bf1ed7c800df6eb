"""The Triton back end against the fp64 reference: on a GPU, or with TRITON_INTERPRET=1."""

import itertools
import os
import random

import pytest
import torch

from ampmigrate.compat.ops._backends import reference, selfcheck
from ampmigrate.compat.ops._geometry import Geometry

pytest.importorskip("triton")

from ampmigrate.compat.ops._backends import triton as backend
from ampmigrate.compat.ops._backends.triton import chunks

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if INTERPRETED else "cuda"
ALL = (True,) * 4

pytestmark = [
    pytest.mark.skipif(not INTERPRETED and not torch.cuda.is_available(), reason="needs a GPU"),
    # The interpreter computes with numpy, which warns about infinities.
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


@pytest.fixture(autouse=True)
def _accesses_stay_within_the_arguments(monkeypatch):
    if not INTERPRETED:
        return
    from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

    spans = []
    launch = GridExecutor.__call__

    def record(self, *args, **kwargs):
        spans.clear()
        for tensor in filter(torch.is_tensor, (*args, *kwargs.values())):
            last = sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
            spans.append((tensor.data_ptr(), tensor.data_ptr() + last * tensor.element_size()))
        launch(self, *args, **kwargs)

    def guard(name, pointers, mask):
        access = getattr(InterpreterBuilder, name)

        def checked(self, *args):
            used = args[pointers].data[args[mask].data.astype(bool)]
            assert sum((first <= used) & (used <= last) for first, last in spans).all(), name
            return access(self, *args)

        monkeypatch.setattr(InterpreterBuilder, name, checked)

    monkeypatch.setattr(GridExecutor, "__call__", record)
    guard("create_masked_load", 0, 1)
    guard("create_masked_store", 0, 2)
    guard("create_atomic_rmw", 1, 3)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, device=DEVICE)


def compare(name, *arguments, rtol=1e-5, atol=2e-5):
    def wide(each):
        return each.cpu().double() if each.is_floating_point() else each.cpu()

    expected = getattr(reference, name)(*(wide(a) if torch.is_tensor(a) else a for a in arguments))
    actual = getattr(backend, name)(*arguments)
    torch.testing.assert_close(
        actual,
        expected,
        rtol=rtol,
        atol=atol,
        equal_nan=True,
        check_dtype=False,
        check_device=False,
    )
    for result in [actual] if torch.is_tensor(actual) else actual:
        assert result is None or (result.is_contiguous() and result.dtype == torch.float32)
    return actual


def compare_focal(grad, logits, targets, gamma=2.0, alpha=0.25):
    """Every element to its own size, down to where fp32 ends."""
    return (
        compare("focal_forward", logits, targets, gamma, alpha, rtol=2e-5, atol=1e-36),
        compare("focal_backward", grad, logits, targets, gamma, alpha, rtol=2e-5, atol=1e-36),
    )


def labels(rows, classes):
    return torch.randint(-1, classes + 1, (rows,), device=DEVICE)


@pytest.mark.parametrize(("rows", "classes"), [(1, 1), (1025, 1), (37, 80), (45, 91), (3, 1203)])
@pytest.mark.parametrize("gamma", [0.0, 0.5, 2.0])
def test_focal_matches(rows, classes, gamma):
    compare_focal(normal(rows, classes), normal(rows, classes) * 8, labels(rows, classes), gamma)


@pytest.mark.parametrize("shape", [(1, 1), (30, 1), (1, 7), (30, 14)])
def test_focal_takes_strided_and_expanded_tensors(shape):
    grad = normal(*shape)[:, ::2] if shape[1] == 14 else normal(*shape).expand(30, 7)
    compare_focal(grad, normal(7, 30).T, labels(60, 7)[::2])


@pytest.mark.parametrize("gamma", [0.0, 2.0])
def test_focal_is_finite_and_accurate_at_extreme_logits(gamma):
    sizes = torch.tensor([0, 1e-20, 1e-3, 9, 17, 25, 60, 104, 1e4], device=DEVICE)
    logits = torch.cat([sizes, -sizes])[:, None].repeat(1, 2)
    targets = torch.ones(18, dtype=torch.int64, device=DEVICE)
    for result in compare_focal(normal(18, 2), logits, targets, gamma):
        assert result.isfinite().all()


def test_focal_shows_nan_unless_the_row_is_ignored():
    logits = torch.full((3, 2), torch.nan, device=DEVICE)
    for result in compare_focal(normal(3, 2), logits, torch.tensor([1, 0, -1], device=DEVICE)):
        assert result[:2].isnan().all()
        assert (result[2] == 0).all()


class Layer:
    """The operands of one deformable convolution."""

    def __init__(
        self,
        shape=(2, 6, 5, 7),
        kernel=(2, 2),
        geometry=((1, 1), (1, 1), (1, 1)),
        groups=1,
        offset_groups=1,
        masked=True,
    ):
        batch, channels, *size = shape
        self.geometry = Geometry(*geometry)
        out = [
            (n + 2 * pad - dilation * (k - 1) - 1) // stride + 1
            for n, k, stride, pad, dilation in zip(size, kernel, *geometry, strict=True)
        ]
        planes = offset_groups * kernel[0] * kernel[1]
        self.input = normal(*shape)
        # Exact in fp32, so that both precisions choose the same pixels.
        self.offset = (normal(batch, 2 * planes, *out) * 24).round() / 16
        self.mask = normal(batch, planes, *out) if masked else None
        self.weight = normal(3 * groups, channels // groups, *kernel) / channels**0.5
        self.bias = normal(3 * groups) if masked else None
        self.grad = normal(batch, 3 * groups, *out)

    def forward(self):
        operands = self.input, self.offset, self.weight, self.bias, self.mask
        return compare("deform_forward", *operands, self.geometry)

    def backward(self, needs=ALL):
        needs = (*needs[:3], needs[3] and self.mask is not None)
        operands = self.grad, self.input, self.offset, self.weight, self.mask
        return compare("deform_backward", *operands, self.geometry, needs)


@pytest.mark.parametrize("seed", range(12))
def test_deform_matches_on_random_shapes(seed):
    pick = random.Random(seed).choice
    groups, offset_groups = pick([(1, 1), (2, 1), (1, 2), (2, 3), (3, 3)])
    channels = groups * offset_groups * pick([1, 2, 5, 17, 35])
    layer = Layer(
        shape=(pick([1, 2, 3]), channels, pick([5, 6]), pick([5, 8])),
        kernel=pick([(1, 1), (3, 1), (2, 3), (1, 2)]),
        geometry=[(pick(range(low, 3)), pick(range(low, 3))) for low in (1, 0, 1)],
        groups=groups,
        offset_groups=offset_groups,
        masked=seed % 3 > 0,
    )
    layer.forward()
    layer.backward()


@pytest.mark.parametrize(
    ("shape", "kernel", "pieces", "channels_last"),
    [
        pytest.param((5, 4, 6, 6), (3, 2), (2, 1), True, id="several images"),
        pytest.param((1, 4, 9, 6), (3, 2), (1, 3), True, id="rows of one image"),
        pytest.param((2, 2, 1, 1), (1, 1), (2, 3), False, id="single rows, read in place"),
    ],
)
def test_deform_in_chunks(monkeypatch, shape, kernel, pieces, channels_last):
    monkeypatch.setattr(chunks, "_LEAST", 1)
    layer = Layer(shape, kernel, groups=2)
    plan = chunks.plan(shape, layer.grad.shape, kernel[0] * kernel[1], copies=2)
    assert (len(plan.images), len(plan.rows), plan.channels_last) == (*pieces, channels_last)
    layer.forward()
    layer.backward()


@pytest.mark.parametrize("layout", ["channels-last", "strided", "expanded"])
def test_deform_takes_any_layout_and_changes_no_operand(layout):
    layer = Layer(groups=2)
    for name in "input", "offset", "mask", "weight", "grad":
        tensor = getattr(layer, name)
        if layout == "channels-last":
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        elif layout == "strided":
            tensor = torch.stack([tensor, -tensor], -1)[..., 1]
        else:
            tensor = tensor[:1, :1, :1, :1].expand(tensor.shape)
        setattr(layer, name, tensor)
    before = {name: each.clone() for name, each in vars(layer).items() if torch.is_tensor(each)}
    layer.forward()
    layer.backward()
    assert all(torch.equal(getattr(layer, name), each) for name, each in before.items())


@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=4))[1:])
def test_deform_gives_the_gradients_asked_for(needs):
    results = Layer(shape=(1, 3, 4, 4), kernel=(1, 2)).backward(needs)
    assert tuple(result is not None for result in results) == needs


def test_zero_offsets_have_no_gradient_at_minus_one():
    layer = Layer(kernel=(3, 3))
    layer.offset.zero_()
    d_offset = layer.backward()[1]
    assert (d_offset[:, :2, 0] == 0).all()
    assert (d_offset[:, :2, 1:, 1:] != 0).all()


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, 3e38, 2.0**31, -(2.0**31), 2.0**32 + 512])
def test_huge_offsets_sample_nothing(value):
    layer = Layer()
    layer.offset.view(-1)[::5] = value
    assert all(result.isfinite().all() for result in (layer.forward(), *layer.backward()))


@pytest.mark.parametrize("pair", [(torch.nan, 0), (0, torch.nan), (torch.inf, torch.nan)])
def test_a_nan_offset_spoils_its_own_output_only(pair):
    layer = Layer()
    layer.offset[1, 2:4, 3, 4] = torch.tensor(pair)
    spoiled = layer.forward().isnan()
    assert spoiled[1, :, 3, 4].all()
    assert spoiled.sum() == spoiled.shape[1]
    assert layer.backward()[2].isnan().any()


def test_deterministic_mode_objects_to_the_input_gradient_only(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    layer = Layer()
    try:
        torch.set_deterministic_debug_mode("error")
        layer.forward()
        layer.backward((False, True, True, True))
        with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
            layer.backward()
        torch.set_deterministic_debug_mode("warn")
        with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
            layer.backward()
    finally:
        torch.set_deterministic_debug_mode("default")


def test_the_self_check_passes_in_deterministic_mode():
    try:
        torch.set_deterministic_debug_mode("error")
        assert selfcheck.disagreement(backend, DEVICE) is None
        assert torch.get_deterministic_debug_mode() == 2
    finally:
        torch.set_deterministic_debug_mode("default")


def test_products_stay_in_fp32_where_tf32_is_allowed(request):
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    request.addfinalizer(lambda: setattr(matmul, "allow_tf32", False))
    layer = Layer(shape=(1, 64, 4, 4))
    operands = layer.input, layer.offset, layer.weight
    settings = []

    def allows_tf32():
        is_newer = hasattr(matmul, "fp32_precision")
        return matmul.fp32_precision != "ieee" if is_newer else matmul.allow_tf32

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if "bmm" in func.__name__:
                settings.append(allows_tf32())
            return func(*args, **(kwargs or {}))

    with Watch():
        backend.deform_forward(*operands, None, None, layer.geometry)
        backend.deform_backward(layer.grad, *operands, layer.mask, layer.geometry, ALL)
    assert settings == [False] * 3
    assert matmul.allow_tf32
    layer.forward()
    layer.backward()
