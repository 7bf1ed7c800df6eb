"""Optimizers that split one network, and fused ones that run code before their kernel."""

import pytest

from tests.support import before_and_after
from tests.support.before_and_after import Trial

ONE = "optimizer = torch.optim.SGD({parameters}, lr=0.2)"
TWO = (
    "low = torch.optim.SGD(model.body.parameters(), lr=0.2)\n"
    "high = torch.optim.SGD(model.head.parameters(), lr=0.2)"
)
CLEAR = "low.zero_grad(); high.zero_grad()\n"
STEPS = {"apart": "low.step(); high.step()", "loop": "for each in (low, high): each.step()"}
PARTS = {
    "skipped": ("h = self.body(x) if x[0, 0] > 0 else x", ""),
    "detached": ("h = self.body(x)\nif x[0, 0] > 0:\n    h = h.detach()", ""),
    "frozen": ("h = self.body(x)", "model.body.requires_grad_(epoch > 0)"),
    "frozen by name": (
        "h = self.body(x)",
        "for name, p in model.named_parameters():\n"
        "    if name.startswith('body'):\n        p.requires_grad = epoch > 0",
    ),
}


def split(tmp_path, monkeypatch, steps, forward, before):
    program = before_and_after.PROGRAM.replace(ONE, TWO)
    program = program.replace("optimizer.step()", STEPS[steps].replace("; ", "\n        "))
    program = program.replace(", optimizer", ", [low, high]").replace(
        ": each", ":\n            each"
    )
    monkeypatch.setattr(before_and_after, "PROGRAM", program)
    return Trial(tmp_path, forward=forward + "\nreturn self.head(h)", before=CLEAR + before)


@pytest.mark.parametrize("steps", STEPS)
@pytest.mark.parametrize(("forward", "before"), PARTS.values(), ids=PARTS)
def test_a_part_without_gradients_skips_its_step(steps, forward, before, tmp_path, monkeypatch):
    trial = split(tmp_path, monkeypatch, steps, forward, before)

    assert trial.outcome == "native" and trial.agrees()


@pytest.mark.parametrize("steps", STEPS)
def test_parts_that_always_run_need_no_guard(steps, tmp_path, monkeypatch):
    trial = split(tmp_path, monkeypatch, steps, "h = self.body(x)", "")

    assert "is not None" not in (trial.after / "train.py").read_text() and trial.agrees()


CLIPPING = """
def clip(optimizer, *rest):
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.1)

class Clipped(torch.optim.SGD):
    def step(self):
        clip(self)
        super().step()
"""
FUSED = "optimizer = {}({{parameters}}, lr=0.2, fused=True)"


@pytest.mark.parametrize(
    ("building", "unscales"),
    [
        (FUSED.format("torch.optim.SGD") + "\noptimizer.register_step_pre_hook(clip)", True),
        (FUSED.format("Clipped"), True),
        (FUSED.format("torch.optim.SGD"), False),
    ],
)
def test_code_before_a_fused_kernel_sees_true_gradients(building, unscales, tmp_path, monkeypatch):
    program = before_and_after.PROGRAM.replace(ONE, building)
    monkeypatch.setattr(before_and_after, "PROGRAM", program)

    trial = Trial(tmp_path, top=CLIPPING)

    assert ("unscale_" in (trial.after / "train.py").read_text()) == unscales and trial.agrees()
