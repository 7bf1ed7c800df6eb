"""maskrcnn-benchmark's focal loss kernels."""

import pytest
import torch

from ampmigrate.compat.legacy import maskrcnn
from tests.compat.legacy import loops
from tests.compat.legacy.loops import assert_rounded, exact


def test_loss_and_gradient_with_every_kind_of_label(dtype):
    logits, grad = exact(6, 3, spread=3).requires_grad_(), exact(6, 3)
    targets = torch.tensor([1, 3, 0, -1, 4, 900], dtype=torch.int32)
    expected = loops.focal_loss(logits, targets, 1.5, 0.25)

    losses = maskrcnn.sigmoid_focalloss_forward(logits.to(dtype), targets, 3, 1.5, 0.25)
    gradient = maskrcnn.sigmoid_focalloss_backward(logits.to(dtype), targets, grad, 3, 1.5, 0.25)

    assert_rounded(losses, expected, torch.promote_types(dtype, torch.float32))
    assert_rounded(gradient, *loops.gradients(expected, grad, logits), dtype)
    assert not losses.requires_grad
    assert targets[-1] == 900


def test_no_rows():
    logits, targets = torch.empty(0, 4), torch.empty(0, dtype=torch.int32)
    assert maskrcnn.sigmoid_focalloss_forward(logits, targets, 4, 2, 0.25).shape == (0, 4)
    assert maskrcnn.sigmoid_focalloss_backward(logits, targets, logits, 4, 2, 0.25).shape == (0, 4)


def test_wrong_arguments():
    logits, targets = torch.zeros(2, 3), torch.tensor([0, 1])
    with pytest.raises(ValueError, match=r"logits must have shape \[N, 4\], not \[2, 3\]"):
        maskrcnn.sigmoid_focalloss_forward(logits, targets, 4, 2, 0.25)
    with pytest.raises(TypeError, match="integer class ids"):
        maskrcnn.sigmoid_focalloss_forward(logits, targets.float(), 3, 2, 0.25)
    with pytest.raises(ValueError, match="grad must have shape"):
        maskrcnn.sigmoid_focalloss_backward(logits, targets, logits.T, 3, 2, 0.25)
    with pytest.raises(TypeError, match="takes a tensor first, not list"):
        maskrcnn.sigmoid_focalloss_forward([[0.0]], targets, 1, 2, 0.25)
