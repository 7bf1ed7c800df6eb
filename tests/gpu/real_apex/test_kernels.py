"""The shim's optimizers, norms and `amp_C` compute what Apex's CUDA kernels do."""

import copy
from importlib import import_module

import pytest
import torch

from tests.gpu.device import HAS_APEX_KERNELS

pytestmark = pytest.mark.skipif(not HAS_APEX_KERNELS, reason="needs a GPU and Apex's extensions")

OPTIMIZERS = [
    ("FusedAdam", {}),
    ("FusedAdam", {"weight_decay": 0.1}),
    ("FusedAdam", {"weight_decay": 0.1, "adam_w_mode": False}),
    ("FusedAdam", {"weight_decay": 0.1, "bias_correction": False}),
    ("FusedLAMB", {}),
    ("FusedLAMB", {"weight_decay": 0.0}),
    ("FusedLAMB", {"weight_decay": 0.0, "use_nvlamb": True}),
    ("FusedLAMB", {"adam_w_mode": False, "max_grad_norm": 100.0}),
    ("FusedLAMB", {"grad_averaging": False, "bias_correction": False}),
    ("FusedSGD", {}),
    ("FusedSGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("FusedSGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("FusedSGD", {"momentum": 0.9, "weight_decay": 0.1, "wd_after_momentum": True}),
    ("FusedNovoGrad", {}),
    ("FusedNovoGrad", {"weight_decay": 0.1, "reg_inside_moment": True}),
    ("FusedNovoGrad", {"weight_decay": 0.1, "norm_type": 0, "init_zero": True}),
    ("FusedNovoGrad", {"grad_averaging": False, "bias_correction": False}),
    ("FusedAdagrad", {"weight_decay": 0.1}),
    ("FusedAdagrad", {"weight_decay": 0.1, "adagrad_w_mode": True}),
]
each_optimizer = pytest.mark.parametrize(("name", "options"), OPTIMIZERS, ids=str)


def both(module, name):
    return [
        getattr(import_module(f"{each}.{module}"), name) for each in ("apex", "ampmigrate.compat")
    ]


def tensors(seed, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    shapes = [(33, 17), (5,), (70_000,)]
    return [torch.randn(shape, generator=generator).to("cuda", dtype) for shape in shapes]


def assert_near(actual, expected, tolerance):
    for got, wanted in zip(actual, expected, strict=True):
        assert got.dtype == wanted.dtype
        assert (got.double() - wanted.double()).norm() <= tolerance * wanted.double().norm()


def changes(optimizer, seeds):
    weights = optimizer.param_groups[0]["params"]
    before = [each.detach().clone() for each in weights]
    for seed in seeds:
        for weight, gradient in zip(weights, tensors(seed), strict=True):
            weight.grad = gradient
        optimizer.step()
    return [new.detach() - old for new, old in zip(weights, before, strict=True)]


def built(kind, options, weights):
    return kind([each.detach().clone().requires_grad_() for each in weights], lr=0.05, **options)


@each_optimizer
def test_an_optimizer_moves_the_weights_alike(name, options):
    real, ours = (built(kind, options, tensors(0)) for kind in both("optimizers", name))

    assert_near(changes(ours, range(1, 7)), changes(real, range(1, 7)), 1e-4)


@each_optimizer
def test_an_optimizer_resumes_from_the_state_that_apex_saved(name, options):
    apex_kind, our_kind = both("optimizers", name)
    real = built(apex_kind, options, tensors(0))
    changes(real, range(1, 4))
    ours = built(our_kind, options, real.param_groups[0]["params"])

    ours.load_state_dict(copy.deepcopy(real.state_dict()))

    assert_near(changes(ours, range(4, 7)), changes(real, range(4, 7)), 1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float16, 2e-3)])
@pytest.mark.parametrize(
    "name", ["FusedLayerNorm", "FusedRMSNorm", "MixedFusedLayerNorm", "MixedFusedRMSNorm"]
)
def test_a_norm_gives_the_same_values_and_gradients(name, dtype, tolerance):
    def results(kind):
        layer = kind(17).to("cuda", dtype)
        with torch.no_grad():
            for index, parameter in enumerate(layer.parameters()):
                parameter.copy_(tensors(1)[0][index])
        # Small enough for eps to matter.
        x = (tensors(2, dtype)[0] / 100).requires_grad_()
        y = layer(x)
        return [y, *torch.autograd.grad(y, [x, *layer.parameters()], tensors(3, dtype)[0])]

    real, ours = map(results, both("normalization", name))

    assert_near(ours, real, tolerance)


@pytest.mark.parametrize("overflows", [False, True])
@pytest.mark.parametrize(
    ("name", "lists", "args"),
    [
        ("multi_tensor_scale", 2, (0.25,)),
        ("multi_tensor_axpby", 3, (0.5, -2.0, -1)),
        ("multi_tensor_axpby", 3, (0.5, -2.0, 1)),
        ("multi_tensor_l2norm", 1, (True,)),
        ("multi_tensor_sgd", 3, (0.1, 0.9, 0.2, 0.05, False, False, False, 0.5)),
        ("multi_tensor_adam", 4, (0.05, 0.9, 0.99, 1e-8, 3, 1, 1, 0.1)),
    ],
)
def test_a_function_of_amp_c(name, lists, args, overflows):
    def results(module):
        flag = torch.zeros(1, dtype=torch.int, device="cuda")
        operands = [[each.abs() for each in tensors(seed)] for seed in range(lists)]
        if overflows:
            operands[0][1][0] = float("inf")
        returned = getattr(import_module(module), name)(65536, flag, operands, *args)
        return flag.item(), [*(returned or ()), *operands[-1], *operands[lists // 2]]

    (real_flag, real), (our_flag, ours) = map(results, ["amp_C", "ampmigrate.compat.amp_C"])

    assert our_flag == real_flag
    if not overflows:
        assert_near(ours, real, 1e-5)
