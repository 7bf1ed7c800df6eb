"""What people who never had Apex get from the rewrite. Each program is run before and after."""

import sys

import pytest

from tests.support.migrating import migrated

NORMS = """
import functools
import torch
from torch import nn

class Own(nn.Module):
    def __init__(self, size, eps=1e-12):
        super().__init__()
        self.eps = eps

    def forward(self, x):
        return (x - x.mean()) / (x.var(unbiased=False) + self.eps).sqrt()

{choice}
result = round(norm(torch.tensor([0.0, 0.001]))[1].item(), 3)
"""
IMPORT = "from apex.normalization import FusedLayerNorm"
RENAMED = f"try:\n    {IMPORT} as Norm\nexcept ImportError:\n    {{}}\nnorm = Norm(2)"
FLAG = f"try:\n    {IMPORT}\n    FUSED = True\nexcept ImportError:\n    FUSED = False\n"
CHOICES = {
    "defined there": RENAMED.format(
        "class Norm(Own):\n        def forward(self, x):\n            return super().forward(x)"
    ),
    "assigned": RENAMED.format("Norm = Own"),
    "partial": RENAMED.format("Norm = functools.partial(nn.LayerNorm, eps=1e-12)"),
    "torch's": RENAMED.format("Norm = nn.LayerNorm"),
    "torch's, imported": RENAMED.format("from torch.nn import LayerNorm as Norm"),
    "built in the handler": (
        f"try:\n    {IMPORT}\n    norm = FusedLayerNorm(2)\nexcept ImportError:\n    norm = Own(2)"
    ),
    "other arm": FLAG + "if FUSED:\n    norm = FusedLayerNorm(2)\nelse:\n    norm = Own(2)",
    "other arguments": FLAG + "norm = FusedLayerNorm(2) if FUSED else nn.LayerNorm(2, eps=1e-12)",
    "same arguments": FLAG + "norm = FusedLayerNorm(2) if FUSED else nn.LayerNorm(2)",
    "other class": FLAG + "Norm = FusedLayerNorm if FUSED else Own\nnorm = Norm(2)",
    "returned below": (
        f"def make():\n    try:\n        {IMPORT}\n        return FusedLayerNorm(2)\n"
        "    except ImportError:\n        pass\n    return Own(2)\nnorm = make()"
    ),
}
ADAM = """
import torch
try:
    from apex.optimizers import FusedAdam as Adam
except ImportError:
    from torch.optim import {fallback} as Adam
weight = torch.ones(1, requires_grad=True)
optimizer = Adam([weight], lr=0.1{options})
weight.sum().backward()
optimizer.step()
result = round(weight.item(), 5)
"""


@pytest.fixture(autouse=True)
def _no_apex(monkeypatch):
    for name in ["apex", *(name for name in sys.modules if name.startswith("apex."))]:
        monkeypatch.setitem(sys.modules, name, None)


def run(text):
    names = {}
    exec(text, names)
    return names


def notes(done, code):
    return [finding.message for finding in done.result.findings if finding.code == code]


def differs_and_is_noted(source):
    done = migrated({"a.py": source})
    assert "apex" not in done.texts["a.py"]
    return run(source)["result"] != run(done.texts["a.py"])["result"], bool(notes(done, "AMP240"))


@pytest.mark.parametrize("name", CHOICES)
def test_a_norm_that_stood_in_is_noted_exactly_where_it_differs(name):
    differs = not name.startswith(("torch's", "same"))
    assert differs_and_is_noted(NORMS.format(choice=CHOICES[name])) == (differs, differs)


def test_the_note_says_which_epsilon_to_pass():
    done = migrated({"a.py": NORMS.format(choice=CHOICES["assigned"])})
    assert "pass `eps=1e-12` at line 17" in notes(done, "AMP240")[0]


@pytest.mark.parametrize(
    ("fallback", "options", "differs"),
    [
        ("Adam", "", False),
        ("Adam", ", weight_decay=0.5", True),
        ("AdamW", "", True),
        ("AdamW", ", weight_decay=0.5", False),
    ],
)
def test_an_optimizer_that_stood_in_is_noted_exactly_where_it_differs(fallback, options, differs):
    source = ADAM.format(fallback=fallback, options=options)
    assert differs_and_is_noted(source) == (differs, differs)


TRY = "try:\n    from apex import amp\n    {0} True\nexcept ImportError:\n    {0} False\n"
FIND = 'importlib.util.find_spec("apex") is not None'
GETTERS = {
    "global": TRY.format("_found =") + "def {name}():\n    return _found\n",
    "returns": "def {name}():\n    " + TRY.format("return").replace("\n", "\n    ") + "\n",
    "returns more": "on = True\ndef {name}():\n    "
    + TRY.format("return on and").replace("\n", "\n    ")
    + "\n",
    "global and more": TRY.format("_found =")
    + "on = True\ndef {name}():\n    return _found and on\n",
    "probe": f"import importlib.util\ndef {{name}}():\n    return {FIND}\n",
    "global probe": f"import importlib.util\n_found = {FIND}\ndef {{name}}():\n    return _found\n",
}
TRAIN = """
import torch
from lib.checks import {name}
if {name}():
    from apex import amp
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if not {name}():
    raise ImportError("install Apex")
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
output = model(torch.ones(2))
with amp.scale_loss(output.sum(), optimizer) as scaled:
    scaled.backward()
optimizer.step()
"""


@pytest.mark.parametrize("name", ["is_apex_available", "can_mix"])
@pytest.mark.parametrize("form", GETTERS)
def test_a_public_test_for_apex_stays_true_or_is_noted(form, name, monkeypatch):
    files = {"lib/__init__.py": "", "lib/checks.py": GETTERS[form].format(name=name)}
    done = migrated(files | {"train.py": TRAIN.format(name=name)}, device="cpu")
    checks = type(sys)("lib.checks")
    vars(checks).update(run(done.texts["lib/checks.py"]))
    monkeypatch.setitem(sys.modules, "lib.checks", checks)

    assert str(run(done.texts["train.py"])["output"].dtype) == "torch.float16"
    assert getattr(checks, name)() == bool(notes(done, "AMP255"))
    if form == "global" or (name == "is_apex_available" and form in ("returns", "probe")):
        assert not getattr(checks, name)()
    assert not migrated(done.texts, device="cpu").result.changes


@pytest.mark.parametrize("form", GETTERS)
@pytest.mark.parametrize(
    "asking", ["from lib.checks import is_apex_available as ask", "ask = lambda: checks.can_mix()"]
)
def test_mixed_precision_stays_on_behind_a_test_that_cannot_be_traced(form, asking, monkeypatch):
    name = "can_mix" if "can_mix" in asking else "is_apex_available"
    train = TRAIN.replace("from lib.checks import {name}", asking).format(name="ask")
    train = f"import sys\nchecks = sys.modules['lib.checks']{train}"
    files = {"lib/__init__.py": "", "lib/checks.py": GETTERS[form].format(name=name)}
    done = migrated(files | {"train.py": train}, device="cpu")
    monkeypatch.setitem(sys.modules, "lib.checks", checks := type(sys)("lib.checks"))
    vars(checks).update(run(done.texts["lib/checks.py"]))

    assert str(run(done.texts["train.py"])["output"].dtype) == "torch.float16"


@pytest.mark.parametrize(
    ("name", "is_own"),
    [
        ('".".join(["lib", kind])', True),
        ('"lib." + kind', True),
        ('f"lib.{kind}"', True),
        ('"lib.%s" % kind', True),
        ('"lib.{}".format(kind)', True),
        ("kind", False),
        ('kind + ".amp"', False),
        ('"{}.amp".format(kind)', False),
    ],
)
def test_a_module_of_the_projects_own_may_be_called_apex(name, is_own):
    loader = (
        f'import importlib\nfor kind in ["ddp", "apex"]:\n    importlib.import_module({name})\n'
    )
    done = migrated({"lib/__init__.py": loader, "lib/ddp.py": "", "lib/apex.py": IMPORT})
    assert bool(notes(done, "AMP310")) != is_own


LIBRARY = """
try:
    from apex import amp
    HAS_AMP = True
except ImportError:
    HAS_AMP = False

def fit(net, optimizer, x):
    net, optimizer = amp.initialize(net, optimizer, cast_model_type=None, patch_torch_functions=1)
    with amp.scale_loss(net(x).sum(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
"""
SCORING = """
import torch
from apex import amp
import library

net = torch.nn.Linear(2, 2)
if {}:
    net = amp.initialize(net)
net(torch.ones(2))
"""


@pytest.mark.parametrize(
    "switch, is_optional", [("len(__name__)", True), ("library.HAS_AMP", False)]
)
def test_the_shim_stays_optional_beside_a_native_setup_that_does_not_ask(switch, is_optional):
    result = migrated({"library.py": LIBRARY, "score.py": SCORING.format(switch)})
    assert sorted(result.outcomes) == ["native", "shim"]
    assert ("except ImportError" in result.texts["library.py"]) == is_optional


@pytest.mark.parametrize("home", ["library.py", "options.py"])
@pytest.mark.parametrize(
    "choice", ["FP16 = int(HAS_AMP)", "FP16 = 0\nif HAS_AMP:\n    FP16 = 1", "FP16 = HAS_AMP"]
)
def test_the_shim_is_not_optional_where_its_flag_makes_a_native_setups_default(home, choice):
    script = SCORING.format("options.FP16").replace("import library", "import options")
    files = {"library.py": LIBRARY, "options.py": "from library import *\n", "score.py": script}
    result = migrated(files | {home: f"{files[home]}{choice}\n"})
    assert sorted(result.outcomes) == ["native", "shim"]
    assert "except ImportError" not in result.texts["library.py"]
