"""Checkpoints that were written under Apex still resume, or get a finding."""

import copy

import pytest
import torch

from ampmigrate.compat.optimizers import FusedAdam
from tests.support.migrating import migrated

SOURCE = """
import pickle
import torch
import zoo
from apex.normalization import FusedLayerNorm
from apex.optimizers import FusedAdam

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = {norm}(2)

def main(path):
    net = Net()
    thing = FusedAdam(net.parameters())
    {line}
    return thing
"""


def rewritten(line, norm="torch.nn.LayerNorm"):
    return migrated({"a.py": SOURCE.format(line=line, norm=norm)})


@pytest.mark.parametrize(
    "line",
    [
        "zoo.restore(path, thing)",
        "zoo.Saver({'a': thing})",
        "other = zoo.wrap(thing); other.load_state_dict(path)",
    ],
)
def test_optimizer_that_a_library_may_restore_takes_apexs_state(line):
    text = rewritten(line).texts["a.py"].replace(line, "").replace("import zoo", "")
    names = {}
    exec(text, names)
    optimizer = names["main"]("")
    saved = optimizer.state_dict()
    saved["param_groups"][0]["step"] = 7
    saved["state"] = {0: {"exp_avg": torch.zeros(2), "exp_avg_sq": torch.zeros(2)}}
    optimizer.load_state_dict(saved)
    assert optimizer.state_dict()["state"][0]["step"] == 7


REGISTRY = """
import torch
TABLE = {{}}
def register(name, maker):
    TABLE[name] = maker
try:
    from apex.optimizers import FusedAdam
    {}
except ImportError:
    print("Please install apex")
"""


@pytest.mark.parametrize(
    "line",
    ["register('a', FusedAdam)", "TABLE['a'] = FusedAdam", "TABLE.update({'a': FusedAdam})"],
)
@pytest.mark.parametrize("options", [{}, {"weight_decay": 0.5, "eps": 0.1}])
def test_registered_adam_resumes_and_steps_as_apexs(line, options):
    text = migrated({"a.py": REGISTRY.format(line)}).texts["a.py"]
    assert "ampmigrate" not in text and "apex" not in text
    exec(text, names := {})
    weights = [torch.ones(2, requires_grad=True) for _ in range(2)]
    old, new = FusedAdam(weights[:1], **options), names["TABLE"]["a"](weights[1:], **options)

    def step(optimizer, weight, slope):
        weight.grad = torch.full((2,), slope)
        optimizer.step()

    step(old, weights[0], 1.0), step(new, weights[1], 1.0)
    new.load_state_dict(copy.deepcopy(old.state_dict()))
    step(old, weights[0], -3.0), step(new, weights[1], -3.0)
    torch.testing.assert_close(*weights, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "line",
    [
        "register('a', FusedAdam); TABLE['a']([], bias_correction=False)",
        "zoo.register_by_its_name(FusedAdam)",
        "class Own(FusedAdam): pass",
    ],
)
def test_adam_that_must_stay_a_class_or_take_apexs_options_is_the_shims(line):
    assert ("AMP303", "shim") in migrated({"a.py": REGISTRY.format(line)}).findings


def test_optimizer_that_nothing_restores_stays_plain():
    line = "torch.optim.lr_scheduler.StepLR(thing, 2); print(thing); torch.save([thing], path)"
    assert "accept_apex_checkpoints" not in rewritten(line).texts["a.py"]


@pytest.mark.parametrize(
    ("line", "norm", "is_noted"),
    [
        ("torch.save(thing, path)", "torch.nn.LayerNorm", True),
        ("state = {'a': [thing]}; pickle.dump(state, path)", "torch.nn.LayerNorm", True),
        ("torch.save({'a': thing.state_dict(), 'b': net}, path)", "torch.nn.LayerNorm", False),
        ("torch.save(net, path)", "FusedLayerNorm", True),
        ("torch.save(net.state_dict(), path)", "FusedLayerNorm", False),
    ],
)
def test_pickled_class_of_apex_is_noted(line, norm, is_noted):
    assert (("AMP317", "note") in rewritten(line, norm).findings) == is_noted
