"""Gradients that outlive their step, and edits to weights that O2 undid."""

import pytest

from tests.support.before_and_after import Trial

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
