"""An evaluation that has an `initialize` of its own, beside that of the training."""

from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

SCRIPT = """\
import json
import torch
from apex import amp
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)

    def forward(self, x):
        return self.layer(x)


def train(fp16):
    net = Net().cuda()
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    if fp16:
        net, optimizer = amp.initialize(net, optimizer, opt_level="O1")
    out = net(torch.ones(4).cuda())
    with amp.scale_loss(out.mean(), optimizer) as scaled:
        scaled.backward()
    optimizer.step()


def evaluate(is_half):
    net = Net().cuda()
    net.layer.register_forward_hook(lambda layer, given, out: print(out.dtype))
    if is_half:
        net, _ = amp.initialize(net, [], opt_level="O3")
    with torch.no_grad():
        net(torch.ones(4).cuda()).sum().item()


config = json.loads('{"train": {"fp16": true}, "tests": [true, false]}')
train(**config["train"])
for choice in config["tests"]:
    evaluate(choice)
"""


def test_it_follows_its_own_flag(tmp_path):
    write_files(tmp_path, {"train.py": SCRIPT})
    assert {setup["outcome"] for setup in rewrite(tmp_path)["setups"]} == {"native"}
    assert run_program(tmp_path, emulate_cuda=True).split() == ["torch.float16", "torch.float32"]
