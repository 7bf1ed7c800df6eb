import pytest
import torch
import torchvision
from torch.nn import functional as F

from ampmigrate.compat import ops
from tests.support.ops import assert_agree, converted, focal_case, results


def torchvisions(logits, targets, gamma, alpha):
    one_hot = F.one_hot(targets.clamp(min=0), logits.shape[1] + 1)[:, 1:].to(logits.dtype)
    loss = torchvision.ops.sigmoid_focal_loss(logits, one_hot, alpha, gamma)
    return loss * (targets >= 0)[:, None]


def test_matches_torchvision_in_fp64_over_random_shapes(cpu_backend):
    for seed in range(40):
        tensors, options = focal_case(seed)
        tensors["logits"].clamp_(-15, 15)  # Further out, torchvision's 1 - p loses its digits.
        exact = results(torchvisions, converted(tensors, torch.float64), options)
        assert_agree(results(ops.sigmoid_focal_loss, tensors, options), exact)


@pytest.mark.parametrize("gamma", [0, 0.5, 2, 3])
@pytest.mark.parametrize("label", [0, 1])
def test_each_element_keeps_its_relative_accuracy(cpu_backend, gamma, label):
    logits = torch.cat([torch.linspace(-20, 20, 4001), torch.tensor([-1e4, -90, 90, 1e4])])[:, None]
    options = {"targets": torch.full((len(logits),), label), "gamma": gamma, "alpha": 0.25}
    found = results(ops.sigmoid_focal_loss, {"logits": logits}, options)
    exact = results(ops.sigmoid_focal_loss, {"logits": logits.double()}, options)
    for name in found:
        torch.testing.assert_close(found[name].double(), exact[name], rtol=1e-5, atol=1e-37)


def test_known_values(cpu_backend):
    loss = ops.sigmoid_focal_loss(torch.zeros(3, 2), torch.tensor([2, 0, -1]), 2, 0.25)
    weights = torch.tensor([[0.75, 0.25], [0.75, 0.75], [0, 0]])
    torch.testing.assert_close(loss, weights * 0.25 * 0.69314718)


def test_nan_shows_unless_its_row_is_ignored(cpu_backend):
    options = {"targets": torch.tensor([1, -1]), "gamma": 2, "alpha": 0.25}
    for value in results(
        ops.sigmoid_focal_loss, {"logits": torch.full((2, 2), torch.nan)}, options
    ).values():
        assert value[0].isnan().all() and not value[1].any()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_logits_give_an_fp32_loss_whose_sum_does_not_overflow(cpu_backend, half, autocast):
    logits = torch.full((400, 80), 12.0, dtype=half, requires_grad=True)
    with torch.autocast("cpu", half, enabled=autocast):
        loss = ops.SigmoidFocalLoss(2, 0.25)(logits, torch.zeros(400, dtype=torch.int32))
    loss.backward()
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(400 * 80 * 0.75 * 12, rel=1e-4)
    assert torch.equal(logits.grad, torch.full_like(logits, 0.75))


@pytest.mark.parametrize("reduce", [torch.sum, torch.mean, lambda x: x.sum(1), torch.t])
def test_strided_logits_targets_and_gradients(cpu_backend, reduce, set_threads):
    set_threads(3)
    torch.manual_seed(0)
    logits = torch.randn(33, 2000).t()
    options = {"targets": torch.randint(-1, 34, (4000,))[::2], "gamma": 2, "alpha": 0.25}
    found = results(lambda **a: reduce(ops.sigmoid_focal_loss(**a)), {"logits": logits}, options)
    exact = results(lambda **a: reduce(torchvisions(**a)), {"logits": logits.double()}, options)
    assert_agree(found, exact)


def test_empty_batch(cpu_backend):
    options = {"targets": torch.zeros(0, dtype=torch.long), "gamma": 2, "alpha": 0.25}
    found = results(ops.sigmoid_focal_loss, {"logits": torch.zeros(0, 3)}, options)
    assert found["output"].shape == found["logits"].shape == (0, 3)


@pytest.mark.parametrize("gamma", [0, 0.5, 2])
def test_gradcheck_and_gradgradcheck(gamma):
    torch.manual_seed(0)
    logits = 3 * torch.randn(5, 3, dtype=torch.float64)
    logits[0] = 0
    arguments = logits.requires_grad_(), torch.tensor([1, 0, 3, -1, 2]), gamma, 0.25
    assert torch.autograd.gradcheck(ops.sigmoid_focal_loss, arguments)
    assert torch.autograd.gradgradcheck(ops.sigmoid_focal_loss, arguments)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"logits": torch.ones(2)}, ValueError, r"logits must have shape \[N, C\]"),
        ({"logits": torch.ones(2, 3).int()}, TypeError, "logits must be a dense floating"),
        ({"targets": torch.ones(2)}, TypeError, "integer class ids, got torch.float32"),
        ({"targets": [1, 2]}, TypeError, "integer class ids, got list"),
        ({"targets": torch.ones(2, 3).long()}, ValueError, r"\[N\] = \[2\], got \[2, 3\]"),
        ({"targets": torch.ones(2, device="meta").long()}, ValueError, "targets is on meta"),
        ({"targets": torch.tensor([4, 1])}, ValueError, "label 4, but logits has 3 classes"),
        ({"gamma": -1}, ValueError, "gamma must be finite and at least 0"),
        ({"gamma": 0.25, "alpha": 2}, ValueError, r"The order is \(gamma, alpha\)"),
    ],
)
def test_wrong_arguments_are_named(change, error, message):
    good = {"logits": torch.ones(2, 3), "targets": torch.tensor([1, 2]), "gamma": 2, "alpha": 0.25}
    with pytest.raises(error, match=message):
        ops.sigmoid_focal_loss(**{**good, **change})
