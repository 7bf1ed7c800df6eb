"""Saving and resuming, also from files that Apex wrote."""

import copy

import pytest
import torch

from ampmigrate.compat import amp
from tests.support.amp import (
    FLOAT,
    HALF,
    LEVELS,
    compute_dtype,
    initialized,
    loss_of,
    network,
    sgd,
    train,
    weights,
)
from tests.support.projects import FIXTURES


def adam(model):
    return torch.optim.Adam(model.parameters())


@pytest.mark.parametrize("order", [("model", "optimizer"), ("optimizer", "model")])
@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.parametrize(("level", "make_optimizer"), [("O1", sgd), ("O2", adam)])
def test_apex_checkpoint_resumes(level, make_optimizer, load_first, order):
    saved = torch.load(FIXTURES / f"oracle/checkpoints/{level.lower()}.pt", weights_only=True)

    def loaded(model, optimizer):
        for name in order:
            target = model if name == "model" else optimizer
            target.load_state_dict(copy.deepcopy(saved[name]))
        return model, optimizer

    reference = network()
    reference, reference_optimizer = loaded(reference, make_optimizer(reference))
    start = weights(reference)
    for _ in range(3):
        reference_optimizer.zero_grad()
        loss_of(reference).backward()
        reference_optimizer.step()

    model = network()
    optimizer = make_optimizer(model)
    if load_first:
        loaded(model, optimizer)
    amp.initialize(model, optimizer, opt_level=level, num_losses=len(saved["amp"]), verbosity=0)
    if not load_first:
        loaded(model, optimizer)
    amp.load_state_dict(saved["amp"])
    assert amp.state_dict() == saved["amp"]
    state = optimizer.state_dict()["state"]
    torch.testing.assert_close(state, saved["optimizer"]["state"], rtol=0, atol=0)

    train(model, optimizer, 3)

    resumed = torch.cat([param.detach().flatten() for param in amp.master_params(optimizer)])
    assert (resumed - weights(reference)).norm() < 0.01 * (weights(reference) - start).norm()
    assert amp.state_dict()["loss_scaler0"] == {"loss_scale": 16384.0, "unskipped": 9}
    assert compute_dtype(model) == HALF


@pytest.mark.parametrize("load_first", [False, True])
@pytest.mark.parametrize("level", LEVELS)
def test_resumed_training_continues_the_run(level, load_first):
    model, optimizer = initialized(level)
    train(model, optimizer, 4)
    saved = copy.deepcopy([model.state_dict(), optimizer.state_dict(), amp.state_dict()])
    expected = train(model, optimizer, 4)

    model = network()
    optimizer = sgd(model)
    if not load_first:
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    model.load_state_dict(saved[0])
    optimizer.load_state_dict(saved[1])
    if load_first:
        amp.initialize(model, optimizer, opt_level=level, verbosity=0)
    amp.load_state_dict(saved[2])

    # Masters are not saved, so O2 resumes from rounded weights.
    assert train(model, optimizer, 4) == pytest.approx(expected, rel=2e-3 if level == "O2" else 0)
    assert compute_dtype(model) == (FLOAT if level == "O0" else HALF)


def test_masters_can_be_restored_by_hand():
    model, optimizer = initialized("O2")
    optimizer._lazy_init_maybe_master_weights()
    for master in amp.master_params(optimizer):
        master.data.fill_(1 + 2**-20)
    optimizer._master_params_to_model_params()
    optimizer.zero_grad()
    assert model[0].weight.unique().tolist() == [1]
    assert next(amp.master_params(optimizer)).unique().tolist() == [1 + 2**-20]


def test_scalers_load_by_order(capsys):
    with pytest.raises(RuntimeError, match=r"before amp\.initialize"):
        amp.load_state_dict({})
    initialized("O1", num_losses=2)
    amp.load_state_dict({"loss_scaler7": {"loss_scale": 8.0, "unskipped": 3}})
    assert "has 1 loss scalers, but 2 exist" in capsys.readouterr().out
    assert amp.state_dict({"kept": 1}) == {
        "kept": 1,
        "loss_scaler0": {"loss_scale": 8.0, "unskipped": 3},
        "loss_scaler1": {"loss_scale": 65536.0, "unskipped": 0},
    }
    with pytest.raises(RuntimeError, match="'scale'"):
        amp.load_state_dict({"scale": 2.0})
