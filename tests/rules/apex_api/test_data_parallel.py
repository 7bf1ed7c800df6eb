"""Where torch's DistributedDataParallel takes the place of Apex's, the result is run on it."""

import sys
from types import SimpleNamespace

import pytest
import torch

from tests.support.migrating import migrated

PROGRAM = """
import torch
from torch import nn
{imports}

class Settings:
    def __init__(self):
        self.weight_of_loss = 2 * 1

class Net(nn.Module):
    def __init__(self, settings):
        super().__init__()
        self.settings = settings
        self.body, self.head = nn.Linear(2, 2), nn.Linear(2, 2)

    def forward(self, x):
        return {forward}

class Loss:
    def __init__(self, settings, layer, optimizer):
        self.settings, self.layer, self.optimizer = settings, layer, optimizer

    def plain(self, output):
        return output.sum() * self.settings.weight_of_loss

    def projected(self, output):
        return self.layer(output).sum()

def first(rows, unused):
    return next(iter(rows))

net = DDP(Net(Settings()))
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
losses = Loss(net.module.settings, net.module.head, optimizer)
if not net.training:
    first(net)
for _ in range(2):
    output = net(torch.ones(2))
    {lines}
    loss.backward()
"""
APEX = "from apex.parallel import DistributedDataParallel as DDP"
TORCH = "from torch.nn.parallel import DistributedDataParallel as DDP"
HARMLESS = [
    "log = {}; log.update(a=output.sum(), b=net.module.head.weight.sum()); loss = log['a']",
    "loss = losses.plain(output)",
    "loss = output.sum() * net.module.settings.weight_of_loss",
    "loss = output.sum() / len(list(net.parameters()))",
    "loss = output.sum() * first([1.0], net)",
    "log = {'loss': output.sum()}; log['norm'] = net.module.head.weight.sum(); loss = log['loss']",
]
OUTSIDE = [
    "log = {}; log.update(a=output.sum(), b=net.module.head.bias[0]); loss = sum(log.values())",
    "log = {}; log.update({'a': output.sum() + net.module.head.weight.sum()}); loss = log['a']",
    "log = {'a': output.sum()}; log.update({}, a=net.module.head(output).sum()); loss = log['a']",
    "loss = losses.projected(output)",
    "loss = net.module.head(output).sum()",
    "log = {}; log['loss'] = output.sum() + net.module.head.weight.sum(); loss = log['loss']",
]


def program(lines, imports=APEX, forward="self.body(x)"):
    return PROGRAM.format(imports=imports, lines=lines, forward=forward)


def trained(text):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
        try:
            exec(text, names := {})
        finally:
            torch.distributed.destroy_process_group()
    return names["net"]


@pytest.mark.parametrize("lines", HARMLESS)
def test_what_takes_no_gradient_from_the_model_is_no_obstacle(lines):
    net = trained(migrated({"a.py": program(lines)}).texts["a.py"])
    assert type(net) is torch.nn.parallel.DistributedDataParallel
    assert net.module.body.weight.grad.any()


@pytest.mark.parametrize("lines", OUTSIDE)
def test_the_shim_stays_where_torchs_raises(lines):
    assert migrated({"a.py": program(lines)}).findings == {("AMP303", "shim")}
    by_hand = program(lines, TORCH).replace("()))\nopt", "()), find_unused_parameters=True)\nopt")
    with pytest.raises(RuntimeError, match="ready only once"):
        trained(by_hand)


@pytest.mark.parametrize("use", ["sum(net.module.head.centers)", "metric.pull(net.module.head)"])
def test_a_librarys_layer_has_parameters_of_any_name(use, monkeypatch):
    def build():
        return torch.nn.ParameterDict({"centers": torch.nn.Parameter(torch.ones(2))})

    library = SimpleNamespace(Centers=build, pull=lambda layer: layer.centers.sum())
    monkeypatch.setitem(sys.modules, "metric", library)
    source = "import metric" + program(f"loss = output.sum() + {use}")
    source = source.replace(", nn.Linear(2, 2)", ", metric.Centers()")

    assert migrated({"a.py": source}).findings == {("AMP303", "shim")}
    by_hand = source.replace("()))\nopt", "()), find_unused_parameters=True)\nopt")
    with pytest.raises(RuntimeError, match="ready only once"):
        trained(by_hand.replace(APEX, TORCH))


def test_one_script_does_not_hold_back_another():
    texts = migrated({"a.py": program(HARMLESS[0]), "b.py": program(OUTSIDE[0])}).texts
    assert ["ampmigrate" in texts[name] for name in ("a.py", "b.py")] == [False, True]


def test_a_project_that_ran_on_torchs_needs_no_search_for_unused_parameters():
    imports = f"try:\n    {APEX}\nexcept ImportError:\n    {TORCH}"
    source = program(HARMLESS[0], imports, "self.head(self.body(x))")
    assert not trained(migrated({"a.py": source}).texts["a.py"]).find_unused_parameters

    delayed = source.replace("()))\nopt", "()), delay_allreduce=True)\nopt")
    assert trained(migrated({"a.py": delayed}).texts["a.py"]).find_unused_parameters
