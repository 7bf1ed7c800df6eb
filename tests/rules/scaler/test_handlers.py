"""Training loops that go on after an error. Each is run on the shim and as it is rewritten."""

import shutil
from textwrap import indent

import pytest

from tests.support.before_and_after import losses
from tests.support.projects import rewrite, write_files

PROGRAM = """\
import contextlib
import torch
import torch.nn.functional as F
from apex import amp
from torch.nn.utils import clip_grad_norm_

def fail(gradient):
    if i == 2:
        raise RuntimeError("out of memory")

def check(norm):
    if i == 2:
        raise FloatingPointError(norm)

def apply():
    norm = clip_grad_norm_(model.parameters(), 1.0)
    if i == 2:
        raise FloatingPointError(norm)
    optimizer.step()

torch.manual_seed(0)
model = torch.nn.Linear(8, 4).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1", verbosity=0)
model.register_forward_hook(lambda layer, given, made: print(f'"{{made.dtype}}"'))
for i, x in enumerate(torch.randn(8, 16, 8).cuda()):
{start}
    loss = F.cross_entropy(model(x), x[:, :4].argmax(1))
    print(loss.item())
    loss.register_hook(fail)
{rest}
"""
SCALE = "with amp.scale_loss(loss, optimizer) as scaled:\n"
BACKWARD = SCALE + "    scaled.backward()\n"
CLIP = "clip_grad_norm_(model.parameters(), 1.0)\n"
STEP = "optimizer.step()\n"
CLEAR = "optimizer.zero_grad()\n"


def block(header, body):
    return header.rstrip("\n") + "\n" + indent(body, "    ")


def attempt(body, handler, kind="RuntimeError"):
    return block("try:", body) + block(f"except {kind}:", handler)


def migrate(folder, rest, start=CLEAR, fails=True):
    text = PROGRAM.format(start=indent(start, "    "), rest=indent(rest, "    "))
    text = text if fails else text.replace("    loss.register_hook(fail)\n", "")
    before = write_files(folder / "before", {"train.py": text})
    after = shutil.copytree(before, folder / "after")
    report = rewrite(after)
    assert losses(after) == pytest.approx(losses(before, redirect_apex=True), 0.005)
    codes = {finding["code"] for finding in report["findings"]}
    return report["setups"][0]["outcome"], codes, (after / "train.py").read_text()


INNER = "scaled.backward()\n"
STEPS_ANYWAY = {
    "cleared in the block": block(SCALE, attempt(INNER, CLEAR, "Exception")),
    "ignored in the block": block(SCALE, attempt(INNER, "pass\n")),
    "in another block": block(SCALE, block("with torch.enable_grad():", attempt(INNER, CLEAR))),
    "skipped in the block": block(SCALE, block("if i != 2:", INNER)),
    "around the block": attempt(BACKWARD, CLEAR),
    "suppressed": block("with contextlib.suppress(RuntimeError):", BACKWARD),
}


@pytest.mark.parametrize("backward", STEPS_ANYWAY.values(), ids=STEPS_ANYWAY)
def test_a_step_may_follow_a_backward_pass_that_failed(tmp_path, backward):
    outcome, codes, _ = migrate(tmp_path, backward + CLIP + STEP)
    assert outcome == "native" and "AMP234" not in codes


NO_STEP = {
    "in the block": block(SCALE, attempt(INNER, CLEAR + "continue\n")),
    "around the block": attempt(BACKWARD, CLEAR + "continue\n"),
    "either way": block(SCALE, block("if i % 2:", INNER) + block("else:", INNER)),
}


@pytest.mark.parametrize("name", NO_STEP)
def test_a_step_that_always_has_gradients_gets_no_guard(tmp_path, name):
    outcome, codes, text = migrate(tmp_path, NO_STEP[name] + STEP, fails=name != "either way")
    assert outcome == "native" and "p.grad" not in text and "AMP234" not in codes


def test_a_step_inside_the_try_is_reported(tmp_path):
    outcome, codes, text = migrate(tmp_path, attempt(BACKWARD + CLIP + STEP, "continue\n"))
    assert outcome == "native" and "p.grad" not in text and "AMP234" in codes


def test_clearing_in_the_block_is_reported_if_gradients_accumulate(tmp_path):
    rest = STEPS_ANYWAY["cleared in the block"] + block("if i % 2:", STEP + CLEAR)
    outcome, codes, _ = migrate(tmp_path, rest, start="")
    assert outcome == "native" and "AMP234" in codes


RAISES_AFTER_THE_CLIP = {
    "assert": CLIP + "assert i != 2\n" + STEP,
    "in a function that steps": "apply()\n",
    "in a helper": f"norm = {CLIP}check(norm)\n" + STEP,
}


@pytest.mark.parametrize("rest", RAISES_AFTER_THE_CLIP.values(), ids=RAISES_AFTER_THE_CLIP)
def test_no_unscaling_is_left_without_its_update(tmp_path, rest):
    kinds = "(AssertionError, FloatingPointError)"
    outcome, _, _ = migrate(tmp_path, BACKWARD + attempt(rest, "continue\n", kinds), fails=False)
    assert outcome == "shim"


def test_an_error_that_the_handler_does_not_catch_changes_nothing(tmp_path):
    rest = attempt(BACKWARD + CLIP + "assert i >= 0\n" + STEP, "continue\n")
    assert migrate(tmp_path, rest)[0] == "native"
