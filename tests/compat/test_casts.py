import inspect
from collections import namedtuple
from types import SimpleNamespace

import pytest
import torch

from ampmigrate.compat import (
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)

HALF, FLOAT, DOUBLE = torch.float16, torch.float32, torch.float64
Pair = namedtuple("Pair", "first second")


def autocast(dtype=HALF, enabled=True):
    return torch.autocast("cpu", dtype, enabled=enabled)


def ones(dtype, **options):
    return torch.ones(2, 2, dtype=dtype, **options)


def dtypes(*args, **kwargs):
    """The dtypes that arrive."""
    return [value.dtype for value in (*args, *kwargs.values())]


def identity(value):
    return value


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize(
    ("decorator", "given", "expected"),
    [
        (float_function, [HALF, DOUBLE, torch.long], [FLOAT, FLOAT, torch.long]),
        (half_function, [FLOAT, DOUBLE, torch.bool], [HALF, HALF, torch.bool]),
        (promote_function, [HALF, torch.long, FLOAT], [FLOAT, torch.long, FLOAT]),
        (promote_function, [HALF, HALF], [HALF, HALF]),
        (promote_function, [DOUBLE, DOUBLE], [DOUBLE, DOUBLE]),
    ],
)
def test_casts_only_while_autocast_is_on(decorator, given, expected):
    function = decorator(dtypes)
    *args, last = map(ones, given)
    assert function(*args, last=last) == given
    with autocast():
        assert function(*args, last=last) == expected
        with autocast(enabled=False):
            assert function(*args, last=last) == given


def test_half_means_the_autocast_dtype():
    with autocast(torch.bfloat16):
        assert half_function(dtypes)(ones(FLOAT)) == [torch.bfloat16]
        assert promote_function(dtypes)(ones(torch.bfloat16), ones(FLOAT)) == [FLOAT, FLOAT]


def test_promote_refuses_other_mixes():
    with autocast(), pytest.raises(NotImplementedError, match="float64"):
        promote_function(dtypes)(ones(HALF), ones(DOUBLE))


def test_tensors_on_another_device_are_left_alone():
    with autocast():
        assert float_function(dtypes)(ones(HALF, device="meta"), ones(HALF)) == [HALF, FLOAT]


def test_autocast_stays_on_in_the_body():
    with autocast():
        assert float_function(lambda x: x @ x)(ones(HALF)).dtype == HALF


def test_nested_sequences_keep_their_types():
    x = ones(HALF)
    with autocast():
        result = float_function(identity)([(x,), Pair(x, x)])
    assert [type(each) for each in (result, *result)] == [list, tuple, Pair]
    assert dtypes(*result[0], *result[1]) == [FLOAT] * 3


@pytest.mark.parametrize(
    "value",
    [
        pytest.param([], id="empty list"),
        pytest.param([ones(FLOAT)], id="list that needs no cast"),
        pytest.param([ones(HALF), 1], id="mixed list"),
        pytest.param(Pair(ones(HALF), ones(torch.long)), id="mixed namedtuple"),
        pytest.param({"x": ones(HALF)}, id="dict"),
        pytest.param(range(3), id="range"),
        pytest.param(torch.Size([2]), id="size"),
        pytest.param(iter([ones(HALF)]), id="iterator"),
        pytest.param(torch.nn.Sequential(torch.nn.ReLU()), id="iterable module"),
    ],
)
def test_other_objects_arrive_as_they_are(value):
    with autocast():
        assert float_function(lambda x, other: other)(ones(HALF), value) is value


def test_gradients_reach_a_list_of_parameters():
    weight = torch.nn.Parameter(ones(FLOAT))
    with autocast():
        stacked = half_function(torch.stack)([weight, weight])
    stacked.sum().backward()
    assert stacked.dtype == HALF
    assert torch.equal(weight.grad, 2 * ones(FLOAT))


def test_second_derivative_through_a_function():
    x = torch.ones((), dtype=HALF, requires_grad=True)
    with autocast():
        square = float_function(Square.apply)(x)
    (first,) = torch.autograd.grad(square + x**3, x, create_graph=True)
    assert (square.dtype, torch.autograd.grad(first, x)[0].item()) == (FLOAT, 8.0)


def test_keeps_name_docstring_and_signature():
    wrapped = float_function(dtypes)
    assert (wrapped.__name__, wrapped.__doc__) == ("dtypes", dtypes.__doc__)
    assert inspect.signature(wrapped) == inspect.signature(dtypes)


def test_methods_of_every_kind():
    class Ops:
        method = float_function(lambda self, x: x)
        static_inside = float_function(staticmethod(identity))
        static_outside = staticmethod(float_function(identity))
        of_class = float_function(classmethod(lambda cls, x: x))

    names = ["method", "static_inside", "static_outside", "of_class"]
    with autocast():
        assert dtypes(*(getattr(Ops(), name)(ones(HALF)) for name in names)) == [FLOAT] * 4


@pytest.mark.parametrize(
    ("register", "expected"),
    [
        (register_float_function, FLOAT),
        (register_half_function, HALF),
        (register_promote_function, FLOAT),
    ],
)
def test_registering_patches_at_once_and_only_once(register, expected):
    module = SimpleNamespace(op=dtypes)
    register(module, "op")
    patched = module.op
    register(module, "op")
    assert module.op is patched
    with autocast():
        assert module.op(ones(HALF), ones(FLOAT)) == [expected] * 2


def test_latest_registration_wins():
    module = SimpleNamespace(op=dtypes)
    register_half_function(module, "op")
    register_float_function(module, "op")
    with autocast():
        assert module.op(ones(DOUBLE)) == [FLOAT]


def test_registering_on_a_class_keeps_each_binding():
    class Ops:
        builtin = torch.neg
        static = staticmethod(identity)
        of_class = classmethod(lambda cls, x: x)

        def method(self, x):
            return x

    names = ["builtin", "static", "of_class", "method"]
    for name in names * 2:
        register_float_function(Ops, name)
    with autocast():
        assert dtypes(*(getattr(Ops(), name)(ones(HALF)) for name in names)) == [FLOAT] * 4


def test_registering_apply_affects_only_that_function():
    class Registered(Square):
        pass

    register_float_function(Registered, "apply")
    with autocast():
        assert dtypes(Registered.apply(ones(HALF)), Square.apply(ones(HALF))) == [FLOAT, HALF]


def test_registering_a_torch_function_reaches_its_module(monkeypatch):
    monkeypatch.setattr(torch, "batch_norm", torch.batch_norm)
    register_float_function(torch, "batch_norm")
    norm = torch.nn.BatchNorm1d(2)
    with autocast():
        assert norm(ones(HALF)).dtype == FLOAT
    assert norm.running_mean.tolist() == pytest.approx([0.1, 0.1])


def test_registering_a_missing_name():
    with pytest.raises(ValueError, match="no function named 'nope'"):
        register_float_function(torch, "nope")
