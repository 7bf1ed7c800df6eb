"""The ops among torch's other features, and on arguments of unusual types."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from ampmigrate.compat import ops
from tests.support.ops import relative_error
from tests.support.running import run_program


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


LOGITS, TARGETS = normal(5, 3), torch.tensor([0, 1, 2, 3, -1])
IMAGE, OFFSET, WEIGHT = normal(2, 4, 5, 5), normal(2, 18, 5, 5), normal(3, 4, 3, 3)
CASES = {
    "logits": (lambda x: ops.sigmoid_focal_loss(x, TARGETS, 2.0, 0.25), LOGITS),
    "image": (lambda x: ops.deform_conv2d(x, OFFSET, WEIGHT, padding=1), IMAGE),
    "offset": (lambda x: ops.deform_conv2d(IMAGE, x, WEIGHT, padding=1), OFFSET),
    "bias": (lambda x: ops.deform_conv2d(IMAGE, OFFSET, WEIGHT, x, padding=1), normal(3)),
    "batch_norm": (lambda x: ops.batch_norm(x, None, None, training=True) ** 3, IMAGE),
}
EACH_OP = pytest.mark.parametrize(("op", "x"), CASES.values(), ids=CASES)


def gradient(op, x):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(op(x).square().sum(), x)[0]


def assert_near(found, exact):
    assert relative_error(found, exact) < 1e-4


@EACH_OP
def test_per_sample_gradients(op, x):
    samples = torch.stack([x, x.flip(0)])
    found = torch.vmap(torch.func.grad(lambda x: op(x).square().sum()))(samples)
    assert_near(found, torch.stack([gradient(op, each) for each in samples]))
    assert_near(torch.vmap(op)(samples)[1], op(samples[1]))


@EACH_OP
def test_forward_mode_gives_the_true_tangent(op, x):
    direction = x.flip(0).cos()
    _, exact = torch.autograd.functional.jvp(op, x, direction)
    with torch.autocast("cpu", torch.float16):
        assert_near(torch.func.jvp(op, (x,), (direction,))[1], exact)
    with forward_ad.dual_level():
        dual = op(forward_ad.make_dual(x, direction))
        assert_near(forward_ad.unpack_dual(dual).tangent, exact)


def test_labels_are_checked_under_vmap():
    loss = torch.vmap(lambda targets: ops.sigmoid_focal_loss(LOGITS, targets, 2.0, 0.25))
    with pytest.raises(ValueError, match="label 4"):
        loss(torch.stack([TARGETS, TARGETS + 1]))


@EACH_OP
def test_modes_and_defaults_change_nothing(op, x):
    exact, slope = op(x), gradient(op, x)
    with torch.inference_mode():
        assert_near(op(x), exact)
    with torch.device("meta"):
        assert_near(gradient(op, x), slope)
    assert_near(op(torch._neg_view(-x)), exact)
    assert_near(gradient(lambda x: checkpoint(op, x, use_reentrant=False), x), slope)


def test_numpy_arguments():
    found = ops.deform_conv2d(IMAGE, OFFSET, WEIGHT, None, np.int64(1), np.array([1, 1]))
    assert torch.equal(found, CASES["image"][0](IMAGE))


def test_learned_gamma_is_refused():
    with pytest.raises(TypeError, match="gamma gets no gradient"):
        ops.sigmoid_focal_loss(LOGITS, TARGETS, nn.Parameter(torch.tensor(2.0)), 0.25)


@pytest.mark.parametrize("options", [{}, {"affine": True, "track_running_stats": True}], ids=str)
def test_converted_instance_norm_differentiates_twice(options):
    def penalty_gradient(model, half):
        x = normal(1, 3, 256, 256).requires_grad_()
        with torch.autocast("cpu", torch.float16, enabled=half):
            score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum() / 10, model[0].weight)[0]

    torch.manual_seed(0)
    norm = nn.InstanceNorm2d(4, **options)
    plain = nn.Sequential(nn.Conv2d(3, 4, 1), norm, nn.LeakyReLU(0.2), nn.Conv2d(4, 1, 1))
    converted = pickle.loads(pickle.dumps(ops.convert_batchnorm(copy.deepcopy(plain))))

    exact = penalty_gradient(plain, half=False)
    assert relative_error(penalty_gradient(converted, half=True), exact) < 0.02
    torch.testing.assert_close(converted.state_dict(), plain.state_dict(), rtol=0.01, atol=1e-3)
    assert not penalty_gradient(plain, half=True).isfinite().all()


FORKING = """
import os, signal, torch
from ampmigrate.compat import ops

torch.set_num_threads(2)
tensors = torch.ones(2, 4, 5, 5), torch.zeros(2, 18, 3, 3), torch.ones(1, 4, 3, 3)
ops.deform_conv2d(*tensors)
if os.fork() == 0:
    signal.alarm(20)
    print(ops.deform_conv2d(*tensors)[0, 0, 0, 0].item(), flush=True)
    os._exit(0)
os.wait()
"""


def test_forked_process_does_not_wait_for_its_parents_threads(tmp_path):
    (tmp_path / "train.py").write_text(FORKING)
    assert run_program(tmp_path) == "36.0\n"
