"""Rewrites that could differ without a word: each is right, or has a finding that says how."""

import json

import pytest

from tests.rules.scaler.test_native_outcomes import COMMON, HEAD, compare
from tests.support.migrating import migrated
from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

RESUMING = """
import torch
from common import *
try:
    from apex import amp
    HAVE_APEX = True
except ImportError:
    HAVE_APEX = False

def restore(checkpoint):
    amp.load_state_dict(checkpoint["amp"])

use_amp = len(sys.argv) > 0 and HAVE_APEX
net = network()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
if HAVE_APEX:
    net, opt = amp.initialize(net, opt, verbosity=0)
checkpoint = dict(model=net.state_dict())
{loading}
loss = mse_loss(net(BATCHES[0]), BATCHES[0])
if HAVE_APEX:
    with amp.scale_loss(loss, opt) as scaled:
        scaled.backward()
else:
    loss.backward()
opt.step()
report(net)
"""


@pytest.mark.parametrize(
    "loading",
    [
        "if HAVE_APEX:\n    amp.load_state_dict(checkpoint['amp'])",
        "if use_amp:\n    state = checkpoint['amp']\n    amp.load_state_dict(state)",
        "if HAVE_APEX:\n    restore(checkpoint)",
        "if HAVE_APEX and 'amp' in checkpoint:\n    amp.load_state_dict(checkpoint['amp'])",
    ],
)
def test_a_checkpoint_from_a_run_without_apex_still_loads(loading, tmp_path):
    write_files(tmp_path, {"common.py": COMMON, "train.py": RESUMING.format(loading=loading)})
    _, expected = json.loads(run_program(tmp_path))

    rewrite("--device=cpu", tmp_path)

    dtypes, moved = json.loads(run_program(tmp_path))
    assert dtypes == ["torch.float16"]
    assert moved == pytest.approx(expected, abs=0.02 * max(map(abs, expected)))


def test_a_saved_scale_in_a_file_of_its_own_is_noted():
    loading = "if HAVE_APEX:\n    amp.load_state_dict(torch.load('amp.pt'))"

    assert ("AMP255", "note") in migrated({"train.py": RESUMING.format(loading=loading)}).findings


IN_BLOCK = """
def run_backward(loss):
    loss.backward()

net = network()
opt = torch.optim.SGD(net.parameters(), lr=0.1)
net, opt = amp.initialize(net, opt, verbosity=0, enabled=len(sys.argv) == 1)
for x in BATCHES:
    opt.zero_grad()
    hidden = net(x)
    loss, extra = mse_loss(hidden, x), mse_loss(net(-x), x)
    cut = hidden.detach().requires_grad_()
    head = mse_loss(cut, x)
    with amp.scale_loss({}
    opt.step()
report(net)
"""


@pytest.mark.parametrize(
    "block",
    [
        "loss, opt) as scaled:\n        loss.backward()",
        "loss, opt):\n        torch.autograd.backward(loss)",
        "loss, opt) as scaled:\n        scaled.backward()\n        (extra * 2).backward()",
        "loss, opt) as scaled:\n        loss.backward()\n        shown = scaled.item()",
    ],
)
def test_an_unscaled_backward_in_a_block_is_scaled_and_noted(block, tmp_path):
    write_files(tmp_path, {"common.py": COMMON, "train.py": HEAD + IN_BLOCK.format(block)})
    _, meant = json.loads(run_program(tmp_path, args=["off"], redirect_apex=True))

    assert "AMP222" in str(rewrite("--device=cpu", tmp_path))

    dtypes, moved = json.loads(run_program(tmp_path))
    assert dtypes == ["torch.float16"]
    assert moved == pytest.approx(meant, abs=0.02 * max(map(abs, meant)))


@pytest.mark.parametrize(
    "block",
    [
        "loss, opt) as loss:\n        loss.backward()",
        "loss, opt) as scaled:\n        total = scaled * 2\n        total.backward()",
        "head, opt) as scaled:\n        scaled.backward()\n        hidden.backward(cut.grad)",
    ],
)
def test_a_backward_that_comes_from_the_scaled_loss_is_not_scaled_again(block, tmp_path):
    assert "AMP222" not in compare(tmp_path, IN_BLOCK.format(block))[1]


def test_an_unscaled_backward_in_a_helper_falls_back():
    program = HEAD + IN_BLOCK.format("loss, opt) as scaled:\n        run_backward(loss)")

    assert migrated({"train.py": program, "common.py": COMMON}).outcomes == ["shim"]


INFERENCE = """
LEVELS = dict(full="O0", half="O1")

def evaluate(prepare, net):
    with torch.no_grad():
        x = prepare(BATCHES[0])
        y = net(x)
    report(net)

def main():
    prepare, net = torch.nn.Linear(8, 8), network()
    {}
    net = amp.initialize(net, opt_level=LEVELS[kind], verbosity=0)
    {}
    evaluate(prepare, net)

main()
"""
CHOICE = "if sys.argv[1:]:\n        kind = 'full'\n    else:\n        kind = 'half'"


@pytest.mark.parametrize("later", ["pass", "kind = None"])
def test_inference_is_cast_whether_or_not_its_switch_can_be_read_again(later, tmp_path):
    runs = (((), "torch.float16"), (("off",), "torch.float32"))

    assert "AMP206" not in compare(tmp_path, INFERENCE.format(CHOICE, later), runs)[1]


def test_each_reader_is_noted_where_o2_can_be_chosen():
    program = """
        import argparse
        import torch
        from apex import amp
        parser = argparse.ArgumentParser()
        parser.add_argument("--level", default="O0")
        net = torch.nn.Linear(2, 2)
        opt = torch.optim.SGD(net.parameters(), lr=0.1)
        net, opt = amp.initialize(net, opt, opt_level=parser.parse_args().level)
        with amp.scale_loss(net(torch.ones(2)).sum(), opt) as scaled:
            scaled.backward()
        torch.nn.utils.clip_grad_norm_(net.parameters(), 1)
        for p in net.parameters():
            p.grad.data.div_(2)
        net.bias.grad = None
        opt.step()
    """
    findings = migrated({"train.py": program}).result.findings

    assert [each.line for each in findings if each.code == "AMP207"] == [11, 13, 14]


SHARED_EVALUATION = {
    "training.py": """\
import torch
from apex import amp

def evaluate(model):
    with torch.no_grad():
        for x in torch.utils.data.DataLoader(torch.ones(2, 4), batch_size=2):
            total = model(x.cuda()).sum().item()
    return total

def train(fp16):
    model = torch.nn.Linear(4, 2).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2", enabled=fp16)
    with amp.scale_loss(model(torch.ones(2, 4).cuda()).mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    evaluate(model)

if __name__ == "__main__":
    train(True)
""",
    "predict.py": """\
import os
import sys
import torch
from apex import amp
from training import evaluate

def load(fp16):
    layer = torch.nn.Linear(4, 2)
    layer.register_forward_hook(lambda layer, given, made: print(made.dtype))
    model = torch.nn.Sequential(layer).cuda()
    device = "cpu" if os.environ.get("NO_GPU") else "cuda"
    if fp16 and "cuda" in device:
        model = amp.initialize(model, opt_level="O2", verbosity=0)
    return model

def main():
    evaluate(load(len(sys.argv) > 1))

main()
""",
}


@pytest.mark.parametrize(("args", "dtype"), [(["--fp16"], "float16"), ([], "float32")])
def test_inference_keeps_its_flag_where_training_shares_its_evaluation(args, dtype, tmp_path):
    rewrite(write_files(tmp_path, SHARED_EVALUATION))

    assert run_program(tmp_path, "predict.py", args, emulate_cuda=True) == f"torch.{dtype}\n"
