import warnings

import pytest
import torch
import torchvision

from ampmigrate.compat import ops
from tests.support.ops import relative_error


def old_checkpoint():
    torch.manual_seed(0)
    return {
        "weight": torch.randn(6, 4, 3, 3),
        "bias": torch.randn(6),
        "conv_offset_mask.weight": torch.randn(54, 4, 3, 3),
        "conv_offset_mask.bias": torch.randn(54),
    }


def loaded(**options):
    layer = ops.DCN(4, 6, (3, 3), stride=1, padding=1, deformable_groups=2, **options)
    layer.load_state_dict(old_checkpoint())
    return layer


def expected(features, source):
    weight, bias, *predictor = (tensor.double() for tensor in old_checkpoint().values())
    predicted = torch.conv2d(source.double(), *predictor, padding=1)
    offset, mask = predicted[:, :36], predicted[:, 36:].sigmoid()
    return torchvision.ops.deform_conv2d(features.double(), offset, weight, bias, 1, 1, mask=mask)


def test_dcn_loads_an_old_checkpoint_and_predicts_its_offsets_in_fp32():
    layer, image = loaded(), torch.randn(2, 4, 9, 9).half()
    with torch.autocast("cpu", torch.float16):
        assert layer.conv_offset_mask(image).dtype == torch.float16
        assert relative_error(layer(image), expected(image, image)) < 1e-5


def test_fapn_takes_its_offsets_from_a_second_input():
    layer = loaded(extra_offset_mask=True)
    features, source = torch.randn(2, 1, 4, 9, 9)
    assert relative_error(layer([features, source], None), expected(features, source)) < 1e-5
    with pytest.raises(TypeError, match=r"takes \[features, offset source\]"):
        layer(features)


def test_a_half_dcn_still_forms_its_offsets_in_fp32():
    layer, image = loaded().half(), torch.randn(1, 4, 9, 9).half()
    output = layer(image)
    output.sum().backward()
    assert output.dtype == layer.conv_offset_mask.weight.grad.dtype == torch.float16
    assert relative_error(output, layer.double()(image.double())) < 3e-4


def test_a_fresh_dcn_is_half_a_plain_convolution_with_any_dilation():
    layer, image = ops.DCN(4, 6, 3, 1, 2, dilation=2), torch.randn(1, 4, 9, 9)
    plain = torch.conv2d(image, layer.weight, padding=2, dilation=2)
    torch.testing.assert_close(layer(image), plain / 2)
    assert 0.9 / 6 < layer.weight.abs().max() <= 1 / 6


def test_only_an_old_checkpoint_of_a_dilated_dcn_warns():
    with pytest.warns(UserWarning, match="read them at the wrong pixels"):
        layer = loaded(dilation=2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        layer.load_state_dict(layer.state_dict())
        loaded()


def test_dcnv2_holds_its_offsets_to_its_deformable_groups():
    layer = ops.DCNv2(4, 6, 3, 1, 1, deformable_groups=2)
    assert list(layer.state_dict()) == ["weight", "bias"]
    with pytest.raises(ValueError, match="offset must have 36 channels"):
        layer(torch.ones(1, 4, 5, 5), torch.ones(1, 18, 5, 5), torch.ones(1, 9, 5, 5))
