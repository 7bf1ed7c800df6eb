"""A half value that leaves by a side door is cast, and a pass that no block reaches is told."""

import math

import pytest

from tests.support.before_and_after import Trial, losses

# This overflows in half precision.
SCORE = "print((kept.abs() * 4e4).sum().item())"
HOLDER = """
class Holder:
    def __init__(self):
        self.items = []

    def take(self, value):
        self.value = value

holder, log, kept = Holder(), {}, None
"""
STORES = {
    "attribute": ("holder.value = out.detach()", "kept = holder.value"),
    "list": ("holder.items.append(out.detach())", "kept = holder.items[-1]"),
    "item": ("log['out'] = out.detach()", "kept = log['out']"),
    "keyword": ("log.update(out=out.detach())", "kept = log['out']"),
    "method": ("holder.take(out.detach())", "kept = holder.value"),
    "global": ("global kept; kept = out.detach()", ""),
}


def rewritten(trial):
    return (trial.after / "train.py").read_text()


@pytest.mark.parametrize(("store", "read"), STORES.values(), ids=STORES)
def test_what_a_helper_keeps_of_its_pass_is_cast(store, read, tmp_path):
    helper = f"def run(net, x, holder, log):\n    out = net(x)\n    {store}\n    return out"

    trial = Trial(
        tmp_path, top=HOLDER + helper, output="run(model, x, holder, log)", after=f"{read}\n{SCORE}"
    )

    assert trial.outcome == "native" and trial.agrees()


def test_a_helpers_own_list_is_not_cast(tmp_path):
    helper = "def run(net, x):\n    outs = []\n    outs.append(net(x))\n    return torch.cat(outs)"

    trial = Trial(tmp_path, top=helper, output="run(model, x)")

    assert "float" not in rewritten(trial) and trial.agrees()


EVALUATIONS = {
    "map": "kept = torch.cat(list(map(model, [x, x])))",
    "sum of a map": "kept = sum(map(model, [x]))",
    "lambda": "kept = torch.cat(list(map(lambda each: model(each), [x, x])))",
    "checkpoint": "kept = checkpoint(model, x, use_reentrant=False)",
    "stored forward": "run = model.forward; kept = run(x)",
    "partial": "run = partial(model); kept = run(x)",
    "generator": "outs = (model(each) for each in (x, x))\nkept = torch.cat(list(outs))",
}
IMPORTS = "from functools import partial\nfrom torch.utils.checkpoint import checkpoint"


@pytest.mark.parametrize("level", ["O1", "O2"])
@pytest.mark.parametrize("code", EVALUATIONS.values(), ids=EVALUATIONS)
def test_an_indirect_pass_runs_in_half_and_gives_fp32(code, level, tmp_path):
    trial = Trial(tmp_path, level=level, top=IMPORTS, after=f"{code}\n{SCORE}")

    assert trial.outcome == "native" and trial.agrees()


def test_a_generator_that_trains_is_used_up_under_autocast(tmp_path):
    before = "optimizer.zero_grad()\nouts = (model(each) for each in (x, x * 2))\nprint(1.0)"

    trial = Trial(tmp_path, before=before, output="sum(outs)")

    assert trial.outcome == "native" and trial.agrees()


def test_a_generator_whose_loop_trains_falls_back(tmp_path):
    before = (
        "optimizer.zero_grad()\n"
        "for part in (F.cross_entropy(model(each), y) for each in (x, x * 2)):\n"
        "    with amp.scale_loss(part, optimizer) as scaled:\n"
        "        scaled.backward()"
    )

    trial = Trial(tmp_path, before=before)

    assert trial.outcome == "shim" and "AMP103" in trial.codes


UNREACHED = {
    "jacobian": ("O1", "", "torch.autograd.functional.jacobian(model, x)"),
    "named lambda": ("O1", "", "run = lambda each: model(each)\nprint(1.0)\nlist(map(run, [x]))"),
    "in a chain": ("O2", "", "nn.Sequential(model, nn.Flatten())(x)"),
    "data set": ("O1", "class Rows:\n    def __getitem__(self, i):\n        return model(x)", ""),
    "untraced": (
        "O1",
        "class Judge:\n    def score(self, x):\n        return self.judge(x).argmax(1)",
        "Judge().score(x)",
    ),
}


@pytest.mark.parametrize(("level", "top", "after"), UNREACHED.values(), ids=UNREACHED)
def test_a_pass_that_stays_in_fp32_is_told(level, top, after, tmp_path):
    assert "AMP206" in Trial(tmp_path, level=level, top=top, after=after).codes


def test_a_factor_that_was_cast_by_hand_still_matches(tmp_path):
    after = "print(torch.mm(x, bank).sum().item())"

    trial = Trial(tmp_path, top="bank = torch.ones(8, 2).cuda().half()", after=after)

    assert trial.agrees() and all(map(math.isfinite, losses(trial.after)))


@pytest.mark.parametrize("mapped", ["self.body", "encode"])
@pytest.mark.parametrize("taking", ["(frozen,) = map({}, [x])", "frozen = next(map({}, [x]))"])
def test_the_cache_is_off_if_grad_modes_mix_through_map(mapped, taking, tmp_path):
    forward = (
        "def encode(rows):\n    return self.body(rows)\n"
        f"with torch.no_grad():\n    {taking.format(mapped)}\n"
        "return self.head(self.body(x) + frozen)"
    )

    trial = Trial(tmp_path, forward=forward)

    assert "cache_enabled=False" in rewritten(trial) and trial.agrees()


def test_the_cache_is_off_if_grad_modes_mix_behind_a_getter(tmp_path):
    forward = (
        "with torch.no_grad():\n    frozen = self.get_submodule('body').forward(x)\n"
        "return self.head(self.get_submodule('body').forward(x) + frozen)"
    )

    trial = Trial(tmp_path, forward=forward)

    assert "cache_enabled=False" in rewritten(trial) and trial.agrees()
