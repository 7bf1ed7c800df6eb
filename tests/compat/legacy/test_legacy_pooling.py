"""Deformable PS-RoI pooling, through both extensions and DCNv2's modules."""

import functools
import math

import pytest
import torch

from ampmigrate.compat.legacy import dcn_v2, dcn_v2_ext, maskrcnn
from tests.compat.legacy import loops
from tests.compat.legacy.loops import assert_rounded, exact

# Corners that round at a half, over the edge, outside, and reversed.
ROIS = torch.tensor(
    [[1, 0.5, 2.5, 12.5, 9], [0, -4.5, -2, 21, 15], [1, 60, 60, 70, 70], [0, 9, 7, 2, 3]]
)
# no_trans, scale, output_dim, group_size, pooled_size, part_size, sample_per_part, trans_std
SETTINGS = {
    "plain": (1, 0.5, 2, 1, 2, 2, 2, 0.0),
    "shifted": (0, 0.5, 2, 1, 3, 3, 3, 0.125),
    "classes, groups and parts": (0, 0.5, 4, 2, 3, 2, 2, 0.25),
    "on whole pixels": (0, 0.5, 2, 1, 2, 4, 2, 0.5),
}
every_setting = pytest.mark.parametrize("name", SETTINGS)


@functools.cache
def reference(name):
    torch.manual_seed(1)
    settings = no_trans, _, outputs, groups, _, parts, _, _ = SETTINGS[name]
    input = exact(2, outputs * groups**2, 6, 8).requires_grad_()
    trans = exact(0) if no_trans else exact(len(ROIS), outputs, parts, parts)
    if name == "on whole pixels":
        trans.zero_()
    output, counts = loops.psroi_pool(input, ROIS, trans.requires_grad_(), *settings)
    assert {0, settings[6] ** 2} < set(counts.flatten().tolist())
    grad = exact(*output.shape)
    gradients = loops.gradients(output, grad, input, trans)
    return (input.detach(), trans.detach(), grad), (output, counts, *gradients)


def case(name, dtype):
    tensors, expected = reference(name)
    return [tensor.to(dtype, copy=True) for tensor in tensors], expected


@every_setting
def test_into_buffers(name, dtype):
    (input, trans, grad), (output, counts, d_input, d_trans) = case(name, dtype)
    buffers = out, count, *gradients = [
        torch.ones_like(each) for each in (grad, grad, input, trans)
    ]

    maskrcnn.deform_psroi_pooling_forward(input, ROIS, trans, out, count, *SETTINGS[name])
    maskrcnn.deform_psroi_pooling_backward(
        grad, input, ROIS, trans, count, *gradients, *SETTINGS[name]
    )

    for buffer, expected in zip(buffers, (output, counts, 1 + d_input, 1 + d_trans), strict=True):
        assert_rounded(buffer, expected, dtype)


@every_setting
def test_as_new_tensors(name, dtype):
    (input, trans, grad), expected = case(name, dtype)
    tensors = input.contiguous(memory_format=torch.channels_last), ROIS, trans

    out, count = dcn_v2_ext.dcn_v2_psroi_pooling_forward(*tensors, *SETTINGS[name])
    gradients = dcn_v2_ext.dcn_v2_psroi_pooling_backward(grad, *tensors, count, *SETTINGS[name])

    for result, wanted in zip((out, count, *gradients), expected, strict=True):
        assert_rounded(result, wanted, dtype)
    assert out.is_contiguous()


@every_setting
def test_through_autograd(name, dtype):
    (input, trans, grad), (output, _, *gradients) = case(name, dtype)
    no_trans, scale, outputs, groups, bins, *rest = SETTINGS[name]
    layer = dcn_v2.DCNv2Pooling(scale, bins, outputs, no_trans, groups, *rest)

    out = layer(input.requires_grad_(), ROIS, trans.requires_grad_())

    results = (out, *loops.gradients(out, grad, input, trans))
    for result, wanted in zip(results, (output, *gradients), strict=True):
        assert_rounded(result, wanted, dtype)


def test_spare_offset_rows_and_channels_are_not_read():
    (input, trans, grad), (output, _, _, d_trans) = case("shifted", torch.float32)
    longer = torch.cat([trans, trans]).requires_grad_()
    out = dcn_v2.dcn_v2_pooling(input, ROIS, longer, 0.5, 3, 2, False, 1, None, 3, 0.125)
    assert_rounded(
        *loops.gradients(out, grad, longer), torch.cat([d_trans, 0 * d_trans]), out.dtype
    )

    wider, out = torch.cat([input, input + 1], dim=1), torch.empty_like(grad)
    maskrcnn.deform_psroi_pooling_forward(wider, ROIS, trans, out, grad, *SETTINGS["shifted"])
    assert_rounded(out, output, torch.float32)


def test_dcn_pooling_loads_an_old_checkpoint_and_predicts_in_fp32(dtype):
    state = {}
    for index, shape in ((0, (5, 8)), (2, (5, 5)), (4, (12, 5))):
        state[f"offset_mask_fc.{index}.weight"] = exact(*shape, spread=0.5).requires_grad_()
        state[f"offset_mask_fc.{index}.bias"] = exact(shape[0]).requires_grad_()
    layer = dcn_v2.DCNPooling(0.5, 2, 2, False, trans_std=0.25, deform_fc_dim=5).to(dtype)
    layer.load_state_dict(state)
    input, grad = exact(2, 2, 6, 8).requires_grad_(), exact(4, 2, 2, 2)
    scalars, parameters = (0.5, 2, 1, 2, 2, 4, 0.25), list(state.values())
    hidden = loops.psroi_pool(input, ROIS, None, True, *scalars)[0].flatten(1)
    for index in (0, 2, 4):
        hidden = (hidden.relu() if index else hidden) @ parameters[index].T + parameters[index + 1]
    offset, mask = hidden.view(4, 3, 2, 2).split([2, 1], dim=1)
    expected = loops.psroi_pool(input, ROIS, offset, False, *scalars)[0] * mask.sigmoid()

    given = input.detach().to(dtype).requires_grad_()
    output = layer(given, ROIS)

    assert_rounded(output, expected, dtype)
    with torch.autocast("cpu", enabled=False):
        gradients = loops.gradients(output, grad.to(dtype), given, *layer.parameters())
    wanted = loops.gradients(expected, grad, input, *parameters)
    for result, reference_gradient in zip(gradients, wanted, strict=True):
        assert_rounded(result, reference_gradient, dtype)


def test_a_fresh_dcn_pooling_halves_the_plain_one():
    input = torch.randn(2, 2, 6, 8)
    plain = dcn_v2.DCNPooling(0.5, 2, 2, True)
    fresh = dcn_v2.DCNPooling(0.5, 2, 2, False, trans_std=0.1, deform_fc_dim=5)
    assert not plain.state_dict()
    torch.testing.assert_close(fresh(input, ROIS), plain(input, ROIS) / 2)


@pytest.mark.parametrize("images", [0, 2])
def test_no_rois(images):
    input = torch.ones(images, 2, 6, 8, requires_grad=True)
    output = dcn_v2.DCNPooling(0.5, 3, 2, False, deform_fc_dim=5)(input, ROIS[:0])
    output.sum().backward()
    assert output.shape == (0, 2, 3, 3)
    assert torch.equal(input.grad, torch.zeros_like(input))


@pytest.mark.parametrize(("shift", "value"), [(math.nan, math.nan), (math.inf, 0), (-1e30, 0)])
def test_wild_offsets_stay_in_their_bin(shift, value):
    input, trans = torch.ones(2, 1, 6, 8, requires_grad=True), torch.zeros(1, 2, 2, 2)
    trans[0, 0, 1, 1] = shift
    output = dcn_v2.dcn_v2_pooling(input, ROIS[:1], trans, 0.5, 2, 1, False, trans_std=0.1)
    output.sum().backward()
    torch.testing.assert_close(output.flatten(), torch.tensor([1.0, 1, 1, value]), equal_nan=True)
    assert input.grad.isnan().any() == math.isnan(shift)


@pytest.mark.parametrize(
    ("input", "rois", "trans", "message"),
    [
        ((2, 3, 6, 8), ROIS, (4, 2, 3, 3), "input has 3 channels"),
        ((2, 1, 6, 8), ROIS, (4, 2, 3, 3), "input has 1 channels"),
        ((1, 2, 6, 8), ROIS, (4, 2, 3, 3), "rois name image 1"),
        ((2, 2, 6, 8), ROIS[:, 1:], (4, 2, 3, 3), "rois must have shape"),
        ((2, 2, 6, 8), ROIS, (4, 2, 2, 2), "trans must have shape"),
        ((2, 2, 6, 8), ROIS, (3, 2, 3, 3), "a row for each of the 4 RoIs"),
        ((2, 2, 6, 8), ROIS, (4, 6, 3, 3), "the classes divide output_dim"),
    ],
)
def test_wrong_shapes(input, rois, trans, message):
    with pytest.raises(ValueError, match=message):
        dcn_v2.dcn_v2_pooling(torch.ones(input), rois, torch.ones(trans), 0.5, 3, 2, False)
