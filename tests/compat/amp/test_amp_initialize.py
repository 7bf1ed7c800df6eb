"""`initialize`: its arguments and errors, and what it does to a model."""

import copy
import inspect
import io
import pickle
import warnings
from collections import OrderedDict, namedtuple

import pytest
import torch
from torch import nn

from ampmigrate.compat import amp
from tests.support.amp import (
    FLOAT,
    HALF,
    LEVELS,
    batch,
    compute_dtype,
    initialized,
    network,
    sgd,
    train,
)

Pair = namedtuple("Pair", "first second")


class Echo(nn.Module):
    def forward(self, value, extra=None):
        self.seen = value, extra
        return value


class Batch:
    def __init__(self, tensor):
        self.tensor = tensor

    def to(self, dtype):
        return Batch(self.tensor.to(dtype))


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    ("level", "weight", "batchnorm", "compute", "output", "scale"),
    [
        ("O0", FLOAT, FLOAT, FLOAT, FLOAT, 1),
        ("O1", FLOAT, FLOAT, HALF, HALF, 2**16),
        ("O2", HALF, FLOAT, HALF, FLOAT, 2**16),
        ("O3", HALF, HALF, HALF, FLOAT, 1),
    ],
)
def test_levels(level, weight, batchnorm, compute, output, scale):
    model, optimizer = initialized(level)
    assert (model[0].weight.dtype, model[1].running_mean.dtype) == (weight, batchnorm)
    assert (compute_dtype(model), model.forward(batch()).dtype) == (compute, output)
    assert amp._amp_state.loss_scalers[0].loss_scale() == scale
    losses = train(model, optimizer, 8)
    assert losses[-1] < 0.7 * losses[0]
    assert {value.dtype for value in model.state_dict().values()} == {FLOAT, torch.long}


@pytest.mark.parametrize("enabled", [True, False])
def test_return_shapes(enabled):
    def call(*args):
        return amp.initialize(*args, enabled=enabled, verbosity=0)

    model = network()
    first, second = sgd(model), sgd(model)
    assert call(model) is model
    assert call([model]) == [model]
    assert call(model, []) == (model, [])
    assert call([], first) == ([], first)
    assert call([model], [second]) == ([model], [second])
    assert compute_dtype(model) == (HALF if enabled else FLOAT)


def test_disabled_leaves_everything_alone():
    model, optimizer = initialized("nonsense", enabled=False)
    loss = model(batch()).sum()
    with amp.scale_loss(loss, optimizer) as scaled, amp.disable_casts():
        assert scaled is loss
    amp.load_state_dict({"loss_scaler0": {"loss_scale": 2.0, "unskipped": 0}})
    assert amp.state_dict() == {}
    assert not hasattr(optimizer, "_amp_stash")
    assert not hasattr(amp._amp_state, "loss_scalers")


def test_overrides_take_strings():
    model, _ = initialized("O2", keep_batchnorm_fp32="False", loss_scale="128.0")
    assert model[1].weight.dtype == HALF
    assert amp._amp_state.opt_properties.loss_scale == 128.0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"opt_level": "01"}, RuntimeError, "letter O"),
        ({"keep_batchnorm_fp32": False}, RuntimeError, "keep_batchnorm_fp32"),
        ({"master_weights": True}, RuntimeError, "master_weights"),
        ({"cast_model_type": HALF}, RuntimeError, "cast_model_type"),
        ({"opt_level": "O2", "patch_torch_functions": True}, RuntimeError, "O1"),
        ({"opt_level": "O2", "keep_batchnorm_fp32": "yes"}, AssertionError, "'True'"),
        ({"models": (network(),)}, TypeError, "tuple"),
        ({"optimizers": (sgd(network()),)}, TypeError, "tuple"),
        ({"models": network().half()}, RuntimeError, r"\.half\(\)"),
        ({"models": nn.DataParallel(network())}, RuntimeError, "DataParallel"),
        ({"optimizers": [type("FP16_Optimizer", (), {})()]}, RuntimeError, "plain optimizer"),
    ],
)
def test_refused_arguments_change_nothing(options, error, message):
    with pytest.raises(error, match=message):
        amp.initialize(**{"models": network(), **options})
    assert not hasattr(amp._amp_state, "opt_properties")
    assert compute_dtype(network()) == FLOAT


def test_second_initialize_resets_the_scalers_and_keeps_the_first_setup_training():
    first = initialized("O1", num_losses=2)
    amp._amp_state.loss_scalers[0]._loss_scale = 4.0
    second = initialized("O1")
    assert amp.state_dict() == {"loss_scaler0": {"loss_scale": 2**16, "unskipped": 0}}
    for model, optimizer in (first, second):
        losses = train(model, optimizer, 5)
        assert (losses[-1] < losses[0], compute_dtype(model)) == (True, HALF)
    with pytest.raises(RuntimeError, match="only once"):
        amp.initialize(*first)


def test_verbosity(capsys):
    amp.initialize(network(), verbosity=0)
    assert capsys.readouterr().out == ""
    amp.initialize(network(), opt_level="O2")
    assert "master_weights         : True" in capsys.readouterr().out


def test_only_affine_batchnorm_stays_float32():
    layers = [nn.BatchNorm1d(2), nn.BatchNorm1d(2, affine=False), nn.LayerNorm(2)]
    amp.initialize(nn.Sequential(*layers), opt_level="O2", verbosity=0)
    dtypes = layers[0].running_var.dtype, layers[1].running_var.dtype, layers[2].weight.dtype
    assert dtypes == (FLOAT, HALF, HALF)


def test_inputs_and_outputs_are_cast_inside_containers():
    model = amp.initialize(Echo(), opt_level="O2", verbosity=0)
    x, index = torch.ones(1), torch.arange(1)
    given = OrderedDict(pair=Pair(x, index), batch=[Batch(x)], name="text")
    output = model(given, extra=x.double())
    inside, extra = model.seen
    assert {inside["pair"].first.dtype, inside["batch"][0].tensor.dtype, extra.dtype} == {HALF}
    assert {output["pair"].first.dtype, output["batch"][0].tensor.dtype} == {FLOAT}
    assert (type(output), output["name"]) == (OrderedDict, "text")
    assert output["pair"].second is index
    assert given["pair"].first is x
    assert list(inspect.signature(model.forward).parameters) == ["value", "extra"]


@pytest.mark.parametrize(("level", "dtype"), [("O1", FLOAT), ("O2", HALF)])
def test_cast_model_outputs(level, dtype):
    model, _ = initialized(level, cast_model_outputs=dtype)
    assert (compute_dtype(model), model(batch()).dtype) == (HALF, dtype)


@pytest.mark.parametrize("level", LEVELS)
@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), saved_and_loaded]
)
def test_a_copy_runs_its_own_weights(duplicate, level):
    model, optimizer = initialized(level)
    twin = duplicate(model)
    before = model(batch())
    train(model, optimizer, 4)
    assert torch.equal(twin(batch()), before)
    assert not torch.equal(model(batch()), before)
    assert (type(twin), compute_dtype(twin)) == (nn.Sequential, FLOAT if level == "O0" else HALF)


def test_a_data_parallel_replica_runs_its_own_weights():
    model = amp.initialize(nn.Linear(2, 1), opt_level="O2", verbosity=0)
    # What torch.nn.parallel.replicate does for each GPU.
    replica = model._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.ones(1, 2, dtype=HALF), torch.ones(1, dtype=HALF)
    output = replica(torch.ones(2))
    assert (output.item(), output.dtype) == (3, FLOAT)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_scripted_model_at_o2():
    model, optimizer = initialized("O2", lambda: torch.jit.script(nn.Linear(8, 4)))
    losses = train(model, optimizer, 5)
    assert (losses[-1] < losses[0], model.weight.dtype) == (True, HALF)


def test_adam_in_pure_half_warns_once():
    def adam(eps):
        return lambda model: torch.optim.Adam(model.parameters(), eps=eps)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        initialized("O2", make_optimizer=adam(1e-8))
        initialized("O3", make_optimizer=adam(1e-4))
        assert caught == []
        initialized("O3", make_optimizer=adam(1e-8))
        initialized("O3", make_optimizer=adam(1e-8))
    (warning,) = caught
    assert "eps=1e-08 is 0 in float16" in str(warning.message)
    assert warning.filename.endswith("amp.py")


def test_import_paths_of_apex():
    from ampmigrate.compat.amp._amp_state import _amp_state

    assert amp._amp_state is _amp_state
    assert amp.handle.scale_loss is amp.scale_loss
    assert amp.frontend.initialize is amp.initialize
    assert amp.amp.init is amp.init
    assert amp.scaler.LossScaler("dynamic").loss_scale() == 2**16
    assert {"state_dict", "load_state_dict"} <= set(amp.__dict__)
