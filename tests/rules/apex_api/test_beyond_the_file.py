"""Apex that is reached through globals, left to an old torch, or started by a package's users."""

import pytest

from tests.support.migrating import migrated
from tests.support.projects import write_files
from tests.support.running import run_program

LAZY = """
import torch

def load():
    from apex import amp
    globals()["amp"] = amp

def main():
    load()
    net = torch.nn.Linear(4, 4).cuda()
    opt = torch.optim.SGD(net.parameters(), lr=0.1)
    net, opt = amp.initialize(net, opt, verbosity=0)
    net.register_forward_hook(lambda *given: print(given[2].dtype))
    out = net(torch.ones(4).cuda())
    with amp.scale_loss(out.mean(), opt) as scaled:
        scaled.backward()
    opt.step()

main()
"""


def test_an_import_that_is_put_into_the_globals_is_found(tmp_path):
    done = migrated({"train.py": LAZY})

    assert done.outcomes == ["native"]
    assert run_program(write_files(tmp_path, done.texts), emulate_cuda=True) == "torch.float16\n"


BY_VERSION = """
import torch
native = legacy = False
if torch.__version__ < "1.6":
    from apex import amp
    legacy = True
else:
    {native}

def fit(self, net, opt, fp16):
    if fp16 and legacy:
        net, opt = amp.initialize(net, opt)
    self.backward_in_base_class(net, opt)
    if fp16 and native:
        self.scaler.unscale_(opt)
    elif {test}:
        clip(amp.master_params(opt))
"""


@pytest.mark.parametrize(
    ("native", "test", "is_dead"),
    [
        ("native = True", "fp16", True),
        ("if wanted(): native = True", "fp16", False),
        ("native = True", "self.clips", False),
    ],
)
def test_an_arm_that_the_native_one_always_precedes(native, test, is_dead):
    done = migrated({"train.py": BY_VERSION.format(native=native, test=test)})

    assert ("clip(" not in done.texts["train.py"]) == is_dead
    assert ("apex" not in done.texts["train.py"]) == is_dead


LOOP = """
from apex import amp

def fit(net, opt, data):
    for x in data:
        opt.zero_grad()
        with amp.scale_loss(net(x).sum(), opt) as scaled:
            scaled.backward()
        opt.step()
"""
START = """
import torch
from apex import amp
from kit.loop import fit
net = torch.nn.Linear(4, 4)
opt = torch.optim.SGD(net.parameters(), lr=0.1)
net, opt = amp.initialize(net, opt)
fit(net, opt, torch.ones(2, 4))
"""


@pytest.mark.parametrize("strategy", ["auto", "shim"])
@pytest.mark.parametrize(
    ("script", "build", "is_noted"),
    [
        ("train.py", "setup.py", True),
        ("kit/cli.py", "setup.py", False),
        ("train.py", "x.py", False),
    ],
)
def test_users_of_a_package_who_start_apex_themselves(script, build, is_noted, strategy):
    files = {"kit/__init__.py": "", "kit/loop.py": LOOP, script: START, build: ""}

    assert (("AMP257", "note") in migrated(files, strategy=strategy).findings) == is_noted


OPTIONAL = """
try:
    from apex.optimizers import FusedLAMB
except ImportError:
    print("Apex is not installed, please refer to"
          " https://example.org/apex.")

def build(parameters):
    return FusedLAMB(parameters)
"""


def test_a_sentence_loses_the_words_that_led_to_apexs_address():
    assert 'print("ampmigrate is not installed.")' in migrated({"a.py": OPTIONAL}).texts["a.py"]


def test_amp_stays_in_a_container_that_is_saved_whole(tmp_path):
    saving = (
        "parts = {}\n    parts['amp'] = amp\n    print(*[p.state_dict() for p in parts.values()])"
    )
    script = LAZY.replace("    load()\n", "    from apex import amp\n")
    done = migrated({"train.py": script.replace("opt.step()", f"opt.step()\n    {saving}")})

    assert "loss_scaler0" in run_program(write_files(tmp_path, done.texts), emulate_cuda=True)


ASKING = """
try:
    from apex import amp
    _found = True
except ImportError:
    _found = False

def is_apex_available():
    return _found

def start(net, opt):
    if not is_apex_available():
        raise ImportError("no mixed precision")
    return amp.initialize(net, opt)
"""


def test_a_question_that_is_now_about_the_shim_is_not_answered_again():
    text = migrated({"a.py": ASKING}, strategy="shim").texts["a.py"]

    assert "if not is_apex_available():" in text
    assert migrated({"a.py": text}).texts["a.py"] == text


@pytest.mark.parametrize("imports", ["", "import saving"])
def test_a_file_that_no_initialize_leads_to(imports):
    saving = "from apex import amp\n\ndef resume(saved):\n    amp.load_state_dict(saved['amp'])\n"
    files = {"train.py": imports + START, "kit/loop.py": LOOP, "saving.py": saving}

    assert (("AMP257", "note") in migrated(files).findings) == (not imports)
