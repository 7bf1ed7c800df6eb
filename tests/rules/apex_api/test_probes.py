"""Code that looks for Apex, as it runs for someone who never had it."""

import pytest

from tests.support.before_and_after import losses
from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

TRAINING = """
import torch
model = torch.nn.Linear(8, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model.register_forward_hook(lambda layer, given, made: print(f'"{{made.dtype}}"'))
if {test}:
    model, optimizer = amp.initialize(model, optimizer, opt_level="O1", verbosity=0)
for x in torch.randn(2, 16, 8).cuda():
    optimizer.zero_grad()
    loss = model(x).float().mean()
    if {test}:
        with amp.scale_loss(loss, optimizer{options}) as scaled:
            scaled.backward()
    else:
        loss.backward()
    optimizer.step()
    print(loss.item())
"""
GUARD = """\
import os
import sys
found = False
try:
    {path}
    from apex import amp
    found = True
except:
    print("Please install apex")
    found = False
"""
PATHS = [
    "sys.path.append('./apex')",
    "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'apex'))",
    "sys.path.append('./libraries')",
]


@pytest.mark.parametrize("path", PATHS)
def test_a_guard_that_extends_the_path_goes(tmp_path, path):
    text = GUARD.format(path=path) + TRAINING.format(test="found", options="")
    rewrite(write_files(tmp_path, {"train.py": text}))
    text = (tmp_path / "train.py").read_text()
    assert "apex" not in text and "try:" not in text and "found" not in text
    assert (path in text) == ("libraries" in path)
    assert len(losses(tmp_path)) == 2


PROBE = """\
import importlib.util

def has_it():
    return importlib.util.find_spec("apex") is not None

if has_it():
    from apex import amp

class Settings:
    def __init__(self):
        self.mixed = True
        self.stored = bool(has_it())

    @property
    def chosen(self):
        return self.mixed and has_it()

settings = Settings()
"""
OPTIONAL = (
    "try:\n    from apex import amp\n    found = True\nexcept ImportError:\n    found = False\n"
)
TESTS = {
    "has_it()": PROBE,
    "settings.chosen": PROBE,
    "settings.stored": PROBE,
    "found": OPTIONAL,
    "amp is not None": "try:\n    from apex import amp\nexcept ImportError:\n    amp = None\n",
}


@pytest.mark.parametrize("test", TESTS)
def test_a_choice_that_now_falls_on_the_shim_is_reported(tmp_path, test):
    text = TESTS[test] + TRAINING.format(test=test, options=", delay_overflow_check=False")
    text = text.replace("loss.backward()", "loss.backward()\n        model.bias.grad = None")
    write_files(tmp_path, {"train.py": text})
    assert "float16" not in run_program(tmp_path, emulate_cuda=True)
    report = rewrite(tmp_path)
    assert report["setups"][0]["outcome"] == "shim" and len(losses(tmp_path)) == 2
    choice = text.splitlines().index(f"    if {test}:") + 1
    assert ("AMP255", choice) in {(each["code"], each["line"]) for each in report["findings"]}
