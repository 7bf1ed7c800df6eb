"""`FP16_Optimizer` and the helpers for master weights by hand."""

import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from ampmigrate.compat import fp16_utils
from ampmigrate.compat.fp16_utils import FP16_Optimizer, network_to_half
from tests.support.projects import write_files
from tests.support.running import run_program


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1))


def loss_of(model):
    return model(torch.arange(32.0).view(8, 4).sin()).float().square().mean()


def make_half(**options):
    model = network_to_half(make_model())
    inner = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    return model, FP16_Optimizer(inner, **options)


def step(model, optimizer, factor=1.0):
    optimizer.zero_grad()
    optimizer.backward(loss_of(model) * factor)
    norm = optimizer.clip_master_grads(0.5)
    optimizer.step()
    return norm


@pytest.mark.parametrize(
    "options",
    [
        {"static_loss_scale": 128.0},
        {"dynamic_loss_scale": True, "dynamic_loss_args": {"init_scale": 64.0, "scale_window": 2}},
    ],
)
def test_trains_like_float32(options):
    model, optimizer = make_half(**options)
    reference = make_model()
    plain = torch.optim.SGD(reference.parameters(), lr=0.05, momentum=0.9)
    for _ in range(4):
        plain.zero_grad()
        loss_of(reference).backward()
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5)
        plain.step()
        assert_close(step(model, optimizer), norm, atol=1e-2, rtol=0)
    assert_close(
        [*model.parameters()], [*reference.parameters()], atol=2e-3, rtol=0, check_dtype=False
    )
    assert optimizer.loss_scale == (256 if optimizer.dynamic_loss_scale else 128)


def test_overflow_skips_the_step_and_halves_the_scale():
    model, optimizer = make_half(dynamic_loss_scale=True)
    before = [param.clone() for param in model.parameters()]
    assert step(model, optimizer, torch.inf) == -1
    assert (optimizer.overflow, optimizer.loss_scale) == (True, 2**15)
    assert_close([*model.parameters()], before, atol=0, rtol=0)


def test_closure_is_retried_until_it_is_finite():
    model, optimizer = make_half(dynamic_loss_scale=True)
    optimizer.loss_scale = 2.0**24

    def closure():
        optimizer.zero_grad()
        optimizer.backward(loss := loss_of(model))
        return loss

    assert optimizer.step(closure) > loss_of(model)
    assert optimizer.loss_scale < 2**24


def test_resumes_exactly_through_a_default_torch_load():
    model, optimizer = make_half(dynamic_loss_scale=True)
    for factor in (torch.inf, torch.inf, torch.inf, 1.0):
        step(model, optimizer, factor)
    torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
    resumed = make_half(dynamic_loss_scale=True)
    for each, state in zip(resumed, torch.load(io.BytesIO(file.getvalue())), strict=True):
        each.load_state_dict(state)

    step(model, optimizer)
    step(*resumed)

    assert resumed[1].loss_scale == optimizer.loss_scale
    assert_close(resumed[1].fp32_from_fp16_groups, optimizer.fp32_from_fp16_groups, atol=0, rtol=0)


def test_reads_a_scaler_pickled_under_apex_names(tmp_path):
    # An apex.amp.scaler.LossScaler with a scale of 512.
    pickled = b"capex.amp.scaler\nLossScaler\n)\x81(dVdynamic\nI01\nsV_loss_scale\nF512.0\nsb."
    program = f"""\
import pickle, torch
from apex.fp16_utils import FP16_Optimizer
inner = torch.optim.SGD(torch.nn.Linear(1, 1).half().parameters(), lr=1)
optimizer = FP16_Optimizer(inner, dynamic_loss_scale=True)
optimizer.load_state_dict({{**optimizer.state_dict(), "loss_scaler": pickle.loads({pickled})}})
print(optimizer.loss_scale)
"""
    write_files(tmp_path, {"train.py": program})
    assert run_program(tmp_path, redirect_apex=True) == "512.0\n"


@pytest.mark.parametrize(
    ("convert", "prefix"), [(network_to_half, "1."), (fp16_utils.FP16Model, "network.")]
)
def test_conversion_spares_batchnorm_and_prefixes_keys(convert, prefix):
    model = convert(make_model())
    state = model.state_dict()
    assert state[f"{prefix}0.weight"].dtype == model(torch.ones(2, 4)).dtype == torch.float16
    assert (
        state[f"{prefix}1.weight"].dtype == state[f"{prefix}1.running_var"].dtype == torch.float32
    )


@pytest.mark.parametrize("flat", [False, True])
def test_master_weights_by_hand(flat):
    model = network_to_half(make_model())
    params, masters = fp16_utils.prep_param_lists(model, flat)
    loss_of(model).backward()
    expected = [(param.float() - param.grad.float()).to(param.dtype) for param in params]

    fp16_utils.model_grads_to_master_grads(params, masters, flat)
    torch.optim.SGD(masters, lr=1).step()
    fp16_utils.master_params_to_model_params(params, masters, flat)

    assert_close(params, expected)


def test_dynamic_loss_scaler_backs_off_and_grows():
    scaler = fp16_utils.DynamicLossScaler(init_scale=8, scale_window=2)
    param, scales = torch.ones(2, requires_grad=True), []
    for factor in (torch.nan, 1.0, 1.0):
        param.grad = None
        scaler.backward(param.sum() * factor)
        scaler.update_scale(scaler.has_overflow([param]))
        scales.append(scaler.loss_scale)
    assert scales == [4, 4, 8]
