import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from ampmigrate.compat import ops
from tests.support.ops import relative_error
from tests.support.projects import FIXTURES
from tests.support.running import run_program


def second_derivatives(normalize, input, weight):
    input, weight = input.detach().requires_grad_(), weight.detach().requires_grad_()
    generator = torch.Generator().manual_seed(1)
    first, second = (torch.randn(input.shape, generator=generator).half() for _ in range(2))
    output = normalize(input, None, None, weight, None, True)
    (slope,) = torch.autograd.grad(output, input, first.to(output.dtype), create_graph=True)
    return torch.autograd.grad(slope, (input, weight), second.to(slope.dtype))


@pytest.mark.parametrize("autocast", [False, True])
def test_double_backward_is_right_where_torchs_overflows(autocast):
    torch.manual_seed(0)
    input, weight = torch.randn(32, 4, 64, 64).half(), torch.rand(4) + 0.5
    exact = second_derivatives(F.batch_norm, input.double(), weight.double())
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        native = second_derivatives(F.batch_norm, input, weight)
        d_input, d_weight = second_derivatives(ops.batch_norm, input, weight)
    assert not native[0].isfinite().all()
    assert (d_input.dtype, d_weight.dtype) == (torch.float16, torch.float32)
    assert relative_error(d_input, exact[0]) < 1e-3
    assert relative_error(d_weight, exact[1]) < 1e-5


@pytest.mark.parametrize("training", [False, True])
def test_gradcheck_and_gradgradcheck(training):
    torch.manual_seed(0)
    shapes = (4, 2, 3), (2,), (2,)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def normalize(input, weight, bias):
        return ops.batch_norm(input, torch.zeros(2), torch.ones(2), weight, bias, training)

    assert torch.autograd.gradcheck(normalize, leaves)
    assert torch.autograd.gradgradcheck(normalize, leaves)


@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False}, {"track_running_stats": False}]
)
@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("BatchNorm1d", (5, 3)),
        ("BatchNorm2d", (2, 3, 4, 4)),
        ("BatchNorm2d", (0, 3, 4, 4)),
        ("BatchNorm3d", (2, 3, 2, 2, 2)),
        ("SyncBatchNorm", (2, 3, 4)),
    ],
)
def test_modules_equal_torchs_in_fp32_and_share_its_checkpoints(name, shape, options):
    torch.manual_seed(0)
    theirs, ours = getattr(nn, name)(3, **options), getattr(ops, name)(3, **options)
    for training in (True, True, False):
        input = 3 * torch.randn(shape) + 1
        assert torch.equal(ours.train(training)(input), theirs.train(training)(input))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    ours.load_state_dict(theirs.state_dict())


def test_a_half_layer_keeps_its_dtype_and_updates_its_statistics():
    layer = ops.BatchNorm1d(2, momentum=0.5).half()
    output = layer(torch.tensor([[1.0, 10], [3, 30]]).half())
    assert output.dtype == layer.running_mean.dtype == torch.float16
    assert layer.running_mean.tolist() == [1, 10]
    assert layer.running_var.tolist() == [1.5, 100.5]


class NormThenRelu(nn.BatchNorm2d):
    def forward(self, input):
        return super().forward(input).relu()


def test_converter_changes_a_model_in_place_subclasses_included():
    model = nn.Sequential(
        nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2), nn.Conv2d(2, 2, 1), NormThenRelu(2)
    )
    layers, parameters, keys = list(model), list(model.parameters()), list(model.state_dict())
    assert ops.convert_batchnorm(ops.convert_batchnorm(model)) is model
    assert all(
        a is b for a, b in zip([*layers, *parameters], [*model, *model.parameters()], strict=True)
    )
    assert list(model.state_dict()) == keys
    assert len(model[3]._forward_pre_hooks) == 1
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        value, dtypes = torch.randn(2, 2, 3, 3), []
        with torch.autocast("cpu", torch.float16):
            for layer in twin:
                value = layer(value)
                dtypes.append(value.dtype)
        assert dtypes == [torch.float16, torch.float32] * 2
        assert value.min() == 0


def test_sync_batchnorm_over_two_ranks_differentiates_twice_like_one_big_batch(tmp_path):
    output = run_program(tmp_path, FIXTURES / "distributed/sync_double_backward.py")
    assert output.count("agrees") == 2


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.ones(3)}, ValueError, r"input must have shape \[N, C, ...\]"),
        ({"input": torch.ones(2, 3).long()}, TypeError, "input must be a dense floating"),
        ({"weight": torch.ones(4)}, ValueError, r"weight must have shape \[C\] = \[3\]"),
        ({"bias": torch.ones(3, device="meta")}, ValueError, "bias is on meta"),
        ({"running_var": None}, ValueError, "give running_mean and running_var"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    good = {"input": torch.ones(2, 3), "running_mean": torch.ones(3), "running_var": torch.ones(3)}
    with pytest.raises(error, match=message):
        ops.batch_norm(**{**good, **change})
