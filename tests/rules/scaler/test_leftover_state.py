"""Gradients that outlive their step, and edits to weights that O2 undid."""

import pytest

from tests.support.before_and_after import Trial
from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

SECOND_STEP = """\
with amp.scale_loss(model(x).pow(2).mean(), optimizer) as scaled:
    scaled.backward()
optimizer.step()"""
TWO_NETWORKS = {
    "parameters": "[*model.parameters(), *other.parameters()]",
    "output": "other(model(x))",
}


@pytest.mark.parametrize(
    "parts",
    [
        {"each_epoch": "optimizer.zero_grad()", "before": ""},
        {"before": "if i % 2 == 0:\n    optimizer.zero_grad()"},
        {"after": SECOND_STEP},
        {"before": "model.zero_grad()", **TWO_NETWORKS},
    ],
)
def test_gradients_that_surely_add_up_across_steps_still_do(parts, tmp_path):
    trial = Trial(tmp_path, **parts)

    assert (trial.outcome, "AMP107" in trial.codes) == ("shim", True)
    assert trial.agrees()


@pytest.mark.parametrize(
    ("parts", "code"),
    [
        ({"before": "if y[0] > 1:\n    optimizer.zero_grad()"}, "AMP217"),
        ({"before": "if len(sys.argv) > 1:\n    optimizer.zero_grad()"}, "AMP217"),
        ({"before": "other.zero_grad()"}, "AMP217"),
        ({"before": "model.head.zero_grad()"}, "AMP217"),
        ({"level": "O2", "after": "for p in model.parameters():\n    p.data.mul_(0.7)"}, "AMP216"),
        ({"level": "O2", "after": "model.head.weight.data.clamp_(-0.1, 0.1)"}, "AMP216"),
        (
            {
                "level": "O2",
                "each_epoch": "best = {k: v.clone() for k, v in model.state_dict().items()}",
                "after": "if i == 2:\n    model.load_state_dict(best)",
            },
            "AMP216",
        ),
    ],
)
def test_a_difference_is_named(parts, code, tmp_path):
    trial = Trial(tmp_path, **parts)

    assert (trial.outcome, trial.codes & {"AMP216", "AMP217"}) == ("native", {code})
    assert not trial.agrees()


@pytest.mark.parametrize(
    "parts",
    [
        {"before": "model.zero_grad()"},
        {"before": "", "after": "optimizer.zero_grad()"},
        {"before": "model.zero_grad()\nother.zero_grad()", **TWO_NETWORKS},
        {"after": "for p in model.parameters():\n    p.data.mul_(0.7)"},
        {"level": "O2", "after": "for p in other.parameters():\n    p.data.mul_(0.7)"},
    ],
)
def test_nothing_is_said_where_nothing_differs(parts, tmp_path):
    trial = Trial(tmp_path, **parts)

    assert (trial.outcome, trial.codes & {"AMP216", "AMP217"}) == ("native", set())
    assert trial.agrees()


@pytest.mark.parametrize(
    ("level", "use", "codes"),
    [
        ("O2", "print(average(x).sum().item())", {"AMP218"}),
        ("O2", "saved = average.state_dict()", set()),
        ("O1", "print(average(x).sum().item())", set()),
    ],
)
def test_a_deep_copy_that_is_called_is_named(level, use, codes, tmp_path):
    blend = "for a, b in zip(average.parameters(), model.parameters()):\n    a.data.lerp_(b, 0.1)\n"
    parts = {"top": "import copy", "each_epoch": "average = copy.deepcopy(model)"}

    trial = Trial(tmp_path, level=level, after=blend + use, **parts)

    assert trial.codes & {"AMP216", "AMP218"} == codes


GAN = """\
import torch
from apex import amp

torch.manual_seed(0)
maker, critic = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
first = torch.optim.SGD(maker.parameters(), 0.1)
second = torch.optim.SGD(critic.parameters(), 0.1)
[maker, critic], [first, second] = amp.initialize([maker, critic], [first, second], verbosity=0)
for x in torch.randn(2, 8, 4):
    first.zero_grad()
    {early}
    with amp.scale_loss(critic(maker(x)).mean() / 1000, first) as scaled:
        scaled.backward()
    first.step()
    {late}
    with amp.scale_loss(critic(maker(x).detach()).mean() / 10, second) as scaled:
        scaled.backward()
    second.step()
print(critic.bias.item())
"""


@pytest.mark.parametrize("is_late", [False, True])
def test_gradients_left_in_the_other_network_are_named(is_late, tmp_path):
    lines = ["second.zero_grad()", ""]
    text = GAN.format(early=lines[is_late], late=lines[not is_late])
    write_files(tmp_path, {"train.py": text})
    before = float(run_program(tmp_path, redirect_apex=True))

    codes = {each["code"] for each in rewrite("--device=cpu", tmp_path)["findings"]}

    agrees = float(run_program(tmp_path)) == pytest.approx(before, rel=0.01)
    assert (agrees, "AMP219" not in codes) == (is_late, is_late)


TWO_WAYS = """\
import torch
from apex import amp

class Trainer:
    def __init__(self, params):
        self.params, self.model = params, torch.nn.Linear(4, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        if params.amp >= 0:
            getattr(self, "start")()

    def start(self):
        self.model, self.optimizer = amp.initialize(self.model, self.optimizer, verbosity=0)

    def optimize(self, loss):
        if self.params.amp == -1:
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        else:
            with amp.scale_loss(loss, self.optimizer) as scaled:
                scaled.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--amp", type=int)
torch.manual_seed(0)
trainer = Trainer(parser.parse_args())
for x in torch.randn(4, 8, 4):
    trainer.optimize(trainer.model(x).pow(2).mean())
print(trainer.model.bias.item())
"""


@pytest.mark.parametrize("level", ["-1", "1"])
def test_each_arm_of_a_setting_may_clear_at_another_time(level, tmp_path):
    write_files(tmp_path, {"train.py": TWO_WAYS})
    before = float(run_program(tmp_path, args=["--amp", level], redirect_apex=True))

    report = rewrite("--device=cpu", tmp_path)

    assert [setup["outcome"] for setup in report["setups"]] == ["native"]
    assert float(run_program(tmp_path, args=["--amp", level])) == pytest.approx(before, rel=0.01)
