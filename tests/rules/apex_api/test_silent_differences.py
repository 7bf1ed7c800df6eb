"""Where the rewritten program trains differently, a note says so. Each case is run to show it."""

import sys
from textwrap import dedent, indent

import pytest

from ampmigrate import compat
from tests.support.migrating import migrated

SYNC_BN = """
import torch
from torch import nn
from apex import parallel

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
        {in_constructor}

    def forward(self, x):
        return self.layers(x)

def optimizer_of(net):
    return torch.optim.SGD(net.parameters(), lr=0.1)

def distribute(net):
    return parallel.convert_syncbn_model(net)

net = Net()
{before}
net = distribute(net)
{after}
net(torch.arange(12.0).view(4, 3)).sum().backward()
optimizer.step()
result = (bool(net.layers[1].bias.any()), bool(net.layers[1].running_mean.any()))
"""
BUILD = "optimizer = optimizer_of(net)"
HISTORIES = {
    "nothing": ("", "print(sum(p.numel() for p in net.parameters()))", BUILD),
    "optimizer from another function": ("", BUILD, ""),
    "frozen by the caller": ("", "net.layers[1].requires_grad_(False)", BUILD),
    "frozen by the constructor": ("self.layers[1].bias.requires_grad = False", "", BUILD),
    "eval mode": ("", "net.layers[1].eval()", BUILD),
    "eval mode by train": ("", "net.train(False)", BUILD),
}


def result_of(text, monkeypatch, apex=None):
    monkeypatch.setitem(sys.modules, "apex", apex)
    names = {}
    exec(dedent(text), names)
    return names["result"]


def noted(done, code):
    return [finding.excerpt.strip() for finding in done.result.findings if finding.code == code]


@pytest.mark.parametrize("name", HISTORIES)
def test_sync_batchnorm_is_noted_exactly_where_training_differs(name, monkeypatch):
    in_constructor, before, after = HISTORIES[name]
    source = SYNC_BN.format(in_constructor=in_constructor, before=before, after=after)
    done = migrated({"a.py": source})

    differs = result_of(source, monkeypatch, compat) != result_of(done.texts["a.py"], monkeypatch)
    assert differs == bool(noted(done, "AMP304")) == (name != "nothing")


@pytest.mark.parametrize("model", ["zoo.build()", "zoo.prepare(Net())", "MODELS[name]()"])
def test_sync_batchnorm_of_a_model_from_elsewhere_is_noted(model):
    source = SYNC_BN.format(in_constructor="", before="", after=BUILD)
    assert noted(
        migrated({"a.py": "import zoo" + source.replace("= Net()", f"= {model}")}), "AMP304"
    )


@pytest.mark.parametrize("name", ["nothing", "frozen by the constructor"])
@pytest.mark.parametrize("start", ["net = vars()['Net']()", "net = Net()"])
def test_sync_batchnorm_of_a_new_model_in_each_round(name, start, monkeypatch):
    source = SYNC_BN.format(in_constructor=HISTORIES[name][0], before="", after=BUILD)
    head, _, rounds = source.partition("net = Net()")
    source = f"{head}for _ in range(2):\n{indent(start + rounds, '    ')}"
    done = migrated({"a.py": source})

    differs = result_of(source, monkeypatch, compat) != result_of(done.texts["a.py"], monkeypatch)
    assert differs == bool(noted(done, "AMP304")) == (name != "nothing")


GUARDS = {
    "true above": "mixed = True\ntry:\n    from apex import amp\nexcept:\n    mixed = False",
    "set in the try": (
        "try:\n    from apex import amp\n    mixed = True\nexcept ImportError:\n    mixed = False"
    ),
    "false above the try": (
        "mixed = False\ntry:\n    from apex import amp\n    mixed = True\nexcept:\n    pass"
    ),
}
DISTILL = """
import torch
{guard}
net, teacher = torch.nn.Linear(2, 2), torch.nn.Dropout()
optimizer = torch.optim.SGD(net.parameters(), lr=0.1)

def prepare(frozen):
    if frozen:
        {in_function}

if mixed:
    print("with Apex")
    net, optimizer = amp.initialize(net, optimizer, opt_level="O1")
    {beside}
prepare(mixed)
loss = net(torch.ones(2)).sum() / 64
if mixed:
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
else:
    loss.backward()
optimizer.step()
result = teacher.training
"""


@pytest.mark.parametrize("strategy", ["auto", "shim"])
@pytest.mark.parametrize("place", ["beside", "in_function", "nowhere"])
@pytest.mark.parametrize("guard", GUARDS.values(), ids=GUARDS)
def test_line_that_a_flag_also_decides_is_named(guard, place, strategy, monkeypatch):
    lines = {"beside": "", "in_function": "pass", place: "teacher.eval()"}
    source = DISTILL.format(guard=guard, **lines)
    done = migrated({"a.py": source}, device="cpu", strategy=strategy)

    assert noted(done, "AMP255") == ([] if place == "nowhere" else ["teacher.eval()"])
    if strategy == "auto":  # The shim would patch this process.
        differs = result_of(source, monkeypatch) != result_of(done.texts["a.py"], monkeypatch)
        assert differs == (place != "nowhere")


@pytest.mark.parametrize(
    "line", ["size = 64 if mixed else 32", "data = zoo.Loader(drop_last=mixed)", "if mixed: n *= 2"]
)
def test_value_that_a_flag_also_decides_is_named(line):
    source = DISTILL.format(guard=GUARDS["true above"], beside="", in_function="pass")
    assert noted(migrated({"a.py": f"import zoo\nn = 1{source}{line}\n"}), "AMP255") == [line]
