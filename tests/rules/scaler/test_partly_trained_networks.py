"""An optimizer that has only a part of the network, and layers that are cast to half by hand."""

import pytest

from tests.support import before_and_after
from tests.support.before_and_after import Trial

BUILD = """\
self.spare = nn.Linear(8, 8)
self.blocks = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
self.offset = nn.Parameter(torch.zeros(8))
self.gated = Gated()"""
TOP = """
import random
random.seed(1)

class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        if x[0, 0] > 0:
            return x
        return self.layer(x)

def matching(net, word):
    chosen = []
    for name, p in net.named_parameters():
        if word not in name:
            continue
        chosen.append(p)
    return chosen

def of(part):
    return [{"params": part.parameters()}]
"""
SPARE, BLOCKS = "model.spare.parameters()", "model.blocks.parameters()"
NAMED = "[p for n, p in model.named_parameters() if {}]"
SOMETIMES = "if x[0, 0] > 0:\n    x = self.spare(x)"
SKIPPED = {
    "a layer": (SPARE, SOMETIMES),
    "through a helper": ("of(model.spare)", SOMETIMES),
    "as one choice": (f"{SPARE} if len(sys.argv) == 1 else model.parameters()", SOMETIMES),
    "by name": (NAMED.format("'spare' in n"), SOMETIMES),
    "by name in a loop": ("matching(model, 'spare')", SOMETIMES),
    "all but the rest": (
        NAMED.format("not n.startswith(('body', 'head'))"),
        "if random.random() < 0.5:\n    x = self.spare(x)",
    ),
    "one weight": ("[model.offset]", "if x[0, 0] > 0:\n    x = x + self.offset"),
    "by its own forward": ("model.gated.parameters()", "x = self.gated(x)"),
    "inside a layer": ("model.gated.layer.parameters()", "x = self.gated(x)"),
    "one of a list": ("model.blocks[0].parameters()", "x = self.blocks[int(x[0, 0] > 0)](x)"),
    "dropped in a loop": (
        BLOCKS,
        "for block in self.blocks:\n    if random.random() < 0.7:\n        continue\n"
        "    x = block(x)",
    ),
    "drawn into a list": (
        BLOCKS,
        "drawn = []\nfor i in range(2):\n    if random.random() < 0.3:\n"
        "        drawn.append(self.blocks[i])\nfor block in drawn:\n    x = block(x)",
    ),
}
REACHED = {
    "the model": ("model.parameters()", SOMETIMES),
    "a layer": ("model.head.parameters()", SOMETIMES),
    "one of two": (f"[*{SPARE}, *model.head.parameters()]", SOMETIMES),
    "both sides of a test": (
        NAMED.format("'bias' in n") + " + " + NAMED.format("'bias' not in n"),
        "if random.random() < 0.5:\n    x = self.spare(x)",
    ),
    "in both branches": (SPARE, SOMETIMES + "\nelse:\n    x = self.spare(-x)"),
    "in a loop": (BLOCKS, "for block in self.blocks:\n    x = block(x)"),
    "one weight": ("[model.offset]", "x = x + self.offset"),
}
CLIP = "nn.utils.clip_grad_norm_(amp.master_params(optimizer), 0.1)"


def trial_of(folder, parameters, forward, **parts):
    forward += "\nreturn self.head(self.body(x))"
    return Trial(folder, top=TOP, build=BUILD, parameters=parameters, forward=forward, **parts)


@pytest.mark.parametrize(("parameters", "forward"), SKIPPED.values(), ids=SKIPPED)
def test_a_step_is_left_out_when_its_part_was_skipped(parameters, forward, tmp_path):
    trial = trial_of(tmp_path, parameters, forward)

    assert trial.outcome == "native" and trial.agrees()


@pytest.mark.parametrize(("parameters", "forward"), REACHED.values(), ids=REACHED)
def test_a_part_that_always_runs_needs_no_guard(parameters, forward, tmp_path):
    trial = trial_of(tmp_path, parameters, forward)

    assert "is not None" not in (trial.after / "train.py").read_text()
    assert trial.outcome == "native" and trial.agrees()


def test_all_that_is_not_frozen_may_be_drawn_at_random(tmp_path):
    freezing = "for n, p in model.named_parameters():\n    p.requires_grad = 'spare' in n"
    forward = "if random.random() < 0.5:\n    x = self.spare(x)"
    output = "model(x.clone().requires_grad_())"

    trial = trial_of(tmp_path, "model.parameters()", forward, each_epoch=freezing, output=output)

    assert trial.outcome == "native" and trial.agrees()


def test_the_loop_may_skip_the_only_network_that_trains(tmp_path):
    output = "other(model(x)) if i % 2 else model(-x)"
    before = "optimizer.zero_grad()\nh = model(x)\nif i % 2:\n    h = other(h)"

    for name, parts in {"a": {"output": output}, "b": {"before": before, "output": "h"}}.items():
        trial = Trial(tmp_path / name, parameters="other.parameters()", **parts)

        assert trial.outcome == "native" and trial.agrees()


@pytest.mark.parametrize(
    "stepping",
    [
        f"{CLIP}\noptimizer.step()",
        f"if i < 9:\n    {CLIP}\noptimizer.step()",
        f"{CLIP}\nif i != 2:\n    optimizer.step()",
    ],
)
def test_a_clip_does_not_unscale_for_a_step_that_is_left_out(stepping, tmp_path, monkeypatch):
    stepping = stepping.replace("\n", "\n        ")
    program = before_and_after.PROGRAM.replace("optimizer.step()", stepping)
    monkeypatch.setattr(before_and_after, "PROGRAM", program)

    assert trial_of(tmp_path, SPARE, SOMETIMES).agrees()


FREEZING = """
def halve(layer):
    if isinstance(layer, nn.Linear):
        layer.eval().half()

def halve_all(net):
    for layer in net.modules():
        layer.half()

class Stem(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return self.layer(x)

    def train(self, mode=True):
        super().train(mode)
        {}
"""


@pytest.mark.parametrize(
    ("in_train", "in_loop"),
    [
        ("self.layer.apply(halve)", "model.train()"),
        ("self.apply(lambda layer: layer.half())", "model.train()"),
        ("halve_all(self.layer)", "model.train()"),
        ("self.layer.half().eval()", "model.train()"),
        ("pass", "model.stem.apply(halve)"),
    ],
)
def test_a_layer_that_is_halved_by_hand_goes_on_training(in_train, in_loop, tmp_path):
    trial = Trial(
        tmp_path,
        top=FREEZING.format(in_train),
        build="self.stem = Stem()",
        forward="return self.head(self.stem(x))",
        each_epoch=in_loop,
    )

    assert trial.outcome == "shim" and "AMP111" in trial.codes and trial.agrees()


def test_a_tensor_that_is_halved_in_a_network_is_no_weight(tmp_path):
    trial = Trial(tmp_path, forward="x = x.half()\nreturn self.head(self.body(x))")

    assert trial.outcome == "native" and trial.agrees()
