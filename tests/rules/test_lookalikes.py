"""Programs that look like those for which an edit is left out, and that need it."""

import pytest

from tests.support.migrating import migrated
from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

PROGRAM = """\
import sys
import numpy as np
import torch
import torch.nn.functional as F
from apex import amp
from torch import nn

import nets

torch.manual_seed(0)
{before}
model = {model}.cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="{level}", verbosity=0)
x = torch.randn(4, 4).cuda()
with amp.scale_loss({loss}, optimizer) as scaled:
    scaled.backward()
optimizer.zero_grad()
with torch.no_grad():
    {evaluation}
"""
NETS = """\
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn


class Pair(nn.Module):
    def __init__(self, has_second):
        super().__init__()
        self.layer, self.has_second = nn.Linear(4, 4), has_second

    def forward(self, x):
        if self.has_second:
            return self.layer(x), self.layer(-x)
        return self.layer(x), None


class Cosine(nn.Linear):
    def forward(self, x):
        return super().forward(F.normalize(x)) * 16


class Keeping(nn.Linear):
    def forward(self, x):
        self.kept = F.linear(x, self.weight)
        return self.kept


class Headless(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.head = nn.LayerNorm(4), nn.Identity()

    def forward(self, x):
        return self.head(self.norm(x))


class Holder(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.layer, self.inner = nn.Linear(4, 4), inner

    def forward(self, x):
        return self.inner(self.layer(x))


class Entropy(nn.Module):
    def forward(self, x):
        return F.binary_cross_entropy(torch.sigmoid(x.float()), torch.ones(4, 4).cuda())


class Tabulating(nn.Linear):
    def forward(self, x):
        table = np.ones((4, 4))
        self.table = torch.from_numpy(np.eye(4)) @ table
        return super().forward(x)


class Mixing(nn.Linear):
    def forward(self, x):
        half = super().forward(x)
        wide = half.float()
        first = (wide @ wide.T).softmax(-1).to(half.dtype) @ self.weight
        return first + F.linear(torch.matmul(wide, wide.T).type_as(half), self.weight)


class Attention(nn.Module):
    def forward(self, x):
        return self.attend(x)

    def attend(self, x):
        scores = torch.einsum("id,jd->ij", x, x)
        return scores.masked_fill(torch.eye(4).cuda().bool(), -1e9).softmax(-1)
"""
SQUARES = "print(((1000 * model(x).cpu().numpy()) ** 2).sum())"
USUAL = {"before": "", "model": "nn.Linear(4, 4)", "level": "O1", "loss": "model(x).mean()"}
CASES = {
    "a result that is None unless a later test passes": {
        "model": "nets.Pair(len(sys.argv) > 1)",
        "level": "O2",
        "loss": "model(x)[0].mean()",
        "evaluation": """for batch in [x]:
        first, second = model(batch)
        print(first.sum().item())
        if len(sys.argv) == 1:
            continue
        print(second.abs().sum().item())""",
    },
    "the forward of a layer's base class": {"model": "nets.Cosine(4, 4)", "evaluation": SQUARES},
    "a placeholder that is replaced": {
        "before": "net = nets.Headless()\nnet.add_module('head', nn.Linear(4, 4))",
        "model": "net",
        "evaluation": SQUARES,
    },
    "writes into what a layer has kept": {
        "model": "nets.Keeping(4, 4)",
        "evaluation": """model(x)
    model.kept[:2] = 5
    model.kept[3] += 20
    model.kept.view(-1)[8:12].fill_(7)
    print(model.kept.sum().item())""",
    },
    "a class that eval finds": {
        "model": "nets.Holder(eval('nets.' + 'Entropy')())",
        "level": "O2",
        "evaluation": "print(model(x).item())",
    },
    "a class that is unpickled": {
        "before": "teacher = torch.load('teacher.pt', weights_only=False)",
        "loss": "F.mse_loss(model(x), teacher(x))",
        "evaluation": "print(model(x).sum().item())",
    },
    "a method of a class that is unpickled": {
        "before": "teacher = torch.load('teacher.pt', weights_only=False)",
        "loss": "F.mse_loss(model(x), teacher.attend(model(x).float()))",
        "evaluation": "print(model(x).sum().item())",
    },
    **{
        f"an unpickled part of {model}": {
            "before": "part = torch.load('part.pt', weights_only=False)",
            "model": model,
            "level": "O2",
            "evaluation": "print(model(x).item())",
        }
        for model in ("nets.Holder(part)", "nn.Sequential(nn.Linear(4, 4), part)")
    },
    "a product of float64 and an array": {
        "model": "nets.Tabulating(4, 4)",
        "level": "O2",
        "evaluation": "print(model(x).sum().item())",
    },
    "a function that a star import brings in place of its namesake": {
        "before": "from metrics import *\nif sys.argv[1:]:\n    from other import energy",
        "evaluation": "print(energy(model(x)))",
    },
    "an output that is changed in place": {
        "level": "O2",
        "evaluation": "print(model(x).mul_(1e6).std().item())",
    },
    "an item of an output that is changed in place": {
        "model": "nets.Pair(True)",
        "level": "O2",
        "loss": "model(x)[0].mean()",
        "evaluation": "pair = model(x)\n    print(pair[0].mul_(1e6).std().item())",
    },
    "an output for a parameter named out": {
        "before": "def show(out):\n    print((out * 1e6).std().item())",
        "level": "O2",
        "evaluation": "show(out=model(x))",
    },
    "products in fp32 and in half precision in one statement": {
        "model": "nets.Mixing(4, 4)",
        "level": "O2",
        "evaluation": "print(model(x).abs().sum().item())",
    },
}
ENERGY = "def energy(y):\n    return ((1000 * y.cpu().numpy()) ** 2).sum()\n"
SAVE = """\
import torch, nets
torch.save(nets.Attention(), 'teacher.pt')
torch.save(nets.Entropy(), 'part.pt')
"""


def numbers(folder, **how):
    return [float(word) for word in run_program(folder, emulate_cuda=True, **how).split()]


@pytest.mark.parametrize("case", CASES)
def test_it_prints_what_it_did_under_apex(case, tmp_path):
    script = PROGRAM.format(**USUAL | CASES[case])
    write_files(tmp_path, {"train.py": script, "nets.py": NETS, "save.py": SAVE})
    write_files(tmp_path, {"metrics.py": ENERGY, "other.py": ENERGY})
    run_program(tmp_path, "save.py")
    before = numbers(tmp_path, redirect_apex=True)

    assert [setup["outcome"] for setup in rewrite(tmp_path)["setups"]] == ["native"]

    assert before
    assert numbers(tmp_path) == pytest.approx(before, rel=0.01)


def test_bfloat16_is_cast_before_it_is_written_into_an_array(tmp_path):
    evaluation = "rows[:4] = model(x).cpu()\nprint(rows.any() * 1)"
    parts = {"before": "rows = np.zeros((8, 4))", "evaluation": evaluation}
    write_files(tmp_path, {"train.py": PROGRAM.format(**USUAL | parts), "nets.py": NETS})
    rewrite("--dtype=bfloat16", tmp_path)
    assert numbers(tmp_path) == [1]


ENGINE = """\
from apex import amp


def train_epoch(model, optimizer, x):
    out = model(x)
    with amp.scale_loss(out.mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    print(1)
"""
LOOKING_UP = """\
import importlib
import sys
import torch
from apex import amp

import engine as stages

model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
if __name__ == "__main__":
    stages.train_epoch(model, optimizer, torch.ones(4).cuda())
    name = "train_" + sys.argv[1]
    {}(model, optimizer, torch.ones(4).cuda())
"""


@pytest.mark.parametrize(
    "lookup",
    [
        "getattr(stages, name)",
        "stages.__dict__[name]",
        "vars(stages)[name]",
        "getattr(importlib.import_module(sys.argv[2]), name)",
    ],
)
def test_a_function_that_is_also_looked_up_keeps_its_signature(lookup, tmp_path):
    write_files(tmp_path, {"train.py": LOOKING_UP.format(lookup), "engine.py": ENGINE})
    rewrite(tmp_path)
    assert numbers(tmp_path, args=["epoch", "engine"]) == [1, 1]


SCALING = """\
import argparse
import torch
from apex import amp

parser = argparse.ArgumentParser()
parser.add_argument("--loss-scale", type=float, default=0)
{}
model = torch.nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, loss_scale=args.loss_scale)
with amp.scale_loss(model(torch.ones(4).cuda()).mean(), optimizer) as scaled:
    scaled.backward()
"""


@pytest.mark.parametrize(
    "parsing",
    [
        "parser.set_defaults(loss_scale=None)\nargs = parser.parse_args()",
        "args = parser.parse_args()\nargs.loss_scale, args.fixed = 'dynamic', False",
        "args = parser.parse_args()\n"
        "if not args.loss_scale:\n    args = argparse.Namespace(loss_scale='dynamic')",
    ],
)
def test_a_numeric_option_may_still_ask_for_a_dynamic_scale(parsing, tmp_path):
    script = migrated({"train.py": SCALING.format(parsing)}).texts["train.py"]
    write_files(tmp_path, {"train.py": script + "print(scaler.get_growth_factor())\n"})
    assert numbers(tmp_path) == [2]


COUNTING_DOWN = """\
import sys
import torch
from apex import amp

model = torch.nn.Linear(4, 4).cuda()
model.register_forward_hook(lambda layer, given, out: print(out.element_size()))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
level = int(sys.argv[1])
if level > 0:
    level -= 1
    model, optimizer = amp.initialize(model, optimizer, opt_level=f"O{level}")
with amp.scale_loss(model(torch.ones(4).cuda()).mean(), optimizer) as scaled:
    scaled.backward()
"""


def test_a_level_that_changes_after_its_test_may_be_o0(tmp_path):
    write_files(tmp_path, {"train.py": COUNTING_DOWN})
    rewrite(tmp_path)
    assert numbers(tmp_path, args=[1]) + numbers(tmp_path, args=[2]) == [4, 2]


SEEDING = """\
import torch

torch.manual_seed(0)
try:
    import apex
    HAS_APEX = True
except ImportError:
    HAS_APEX = False
"""


def test_a_module_that_sets_things_up_is_still_imported(tmp_path):
    before = "from environment import HAS_APEX\nassert HAS_APEX"
    script = PROGRAM.format(**USUAL | {"before": before, "evaluation": SQUARES})
    script = script.replace("torch.manual_seed(0)", "") + "print(torch.initial_seed())\n"
    write_files(tmp_path, {"train.py": script, "nets.py": NETS, "environment.py": SEEDING})
    rewrite(tmp_path)
    assert numbers(tmp_path)[-1] == 0


SAMPLING = """\
import torch
from apex import amp

class Batch:
    def __init__(self, x):
        self.x = x

    def to(self, dtype):
        return Batch(self.x.to(dtype))

class Net(torch.nn.Linear):
    def forward(self, batch):
        print(int(batch.x.dtype == torch.half))
        return super().forward(batch.x)

    def sample(self, x, guide):
        return guide(self(Batch(x)))

model, guide = Net(4, 4).cuda(), torch.nn.Linear(4, 4).cuda()
model = amp.initialize(model, opt_level="O3")
print(int(model.sample(torch.ones(4).cuda(), guide).dtype == torch.half))
"""


def test_a_halved_model_gets_a_batch_of_its_own_class_in_half_precision(tmp_path):
    write_files(tmp_path, {"train.py": SAMPLING})
    rewrite(tmp_path)
    assert numbers(tmp_path) == [1, 0]


THAWING = """\
import torch
from apex.parallel import DistributedDataParallel

model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).cuda()
first = list(model[0].parameters())
x = torch.ones(4).cuda()

{freeze}
wrapped = DistributedDataParallel(model)
{thaw}
wrapped(x).sum().backward()
"""
BY_LIST = "def allow(flag):\n    for each in first:\n        each.requires_grad = flag\n"
BY_LAYER = "def allow(layer, flag):\n    layer.requires_grad_(flag)\n"


@pytest.mark.parametrize(
    ("freeze", "thaw", "is_torchs"),
    [
        (BY_LIST + "allow(False)", "allow(True)", False),
        (BY_LAYER + "allow(model[0], False)", "allow(model[0], True)", False),
        ("model[0].requires_grad_(False)", "x.requires_grad_(True)", True),
    ],
)
def test_torchs_ddp_is_not_used_for_weights_that_thaw(freeze, thaw, is_torchs):
    text = migrated({"train.py": THAWING.format(freeze=freeze, thaw=thaw)}).texts["train.py"]
    assert ("ampmigrate.compat" not in text) == is_torchs


HALVING = """\
import torch
from apex import amp
from torch import nn

def halve(layer):
    if isinstance(layer, nn.BatchNorm1d):
        layer.half()

model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
teacher = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
{}
loss = model(torch.randn(4, 4).cuda()).mean()
with amp.scale_loss(loss, optimizer) as scaled:
    scaled.backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("statement", "outcome"),
    [
        ("model.apply(halve)", "shim"),
        ("model[1].half()", "shim"),
        ("model[1] = model[1].half()", "shim"),
        ("for layer in model.modules():\n    halve(layer)", "shim"),
        ("for name, layer in model.named_children():\n    layer.half()", "shim"),
        ("teacher.apply(halve)", "native"),
        ("copy = model[0].weight.half()", "native"),
    ],
)
def test_a_layer_that_is_halved_by_hand_is_not_trained_with_a_scaler(statement, outcome):
    assert migrated({"train.py": HALVING.format(statement)}).outcomes == [outcome]
