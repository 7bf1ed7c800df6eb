"""Trains a small network on the shim and, rewritten, on torch, with CUDA emulated."""

import json
import shutil
from textwrap import indent

import pytest

from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

PROGRAM = """\
import sys
import torch
import torch.nn.functional as F
from apex import amp
from torch import nn
{top}

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 4)
{build}

    def forward(self, x):
{forward}

torch.manual_seed(0)
model, other = Net().cuda(), nn.Linear(4, 4).cuda()
optimizer = torch.optim.SGD({parameters}, lr=0.2)
model, optimizer = amp.initialize(model, optimizer, opt_level="{level}", verbosity=0)
model.head.register_forward_hook(lambda layer, given, made: print(f'"{{made.dtype}}"'))
for epoch in range(2):
{each_epoch}
    for i, x in enumerate(torch.randn(4, 16, 8).cuda()):
        y = x[:, :4].argmax(1)
{before}
        loss = F.cross_entropy({output}, y)
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        optimizer.step()
{after}
        print(loss.item())
"""
USUAL = {
    "top": "",
    "build": "",
    "forward": "return self.head(self.body(x))",
    "parameters": "model.parameters()",
    "level": "O1",
    "each_epoch": "",
    "before": "optimizer.zero_grad()",
    "output": "model(x)",
    "after": "",
}
_INDENTS = {"build": 8, "forward": 8, "each_epoch": 4, "before": 8, "after": 8}


class Trial:
    def __init__(self, folder, **parts):
        parts = {k: indent(text, " " * _INDENTS.get(k, 0)) for k, text in (USUAL | parts).items()}
        self.before = write_files(folder / "before", {"train.py": PROGRAM.format(**parts)})
        self.after = shutil.copytree(self.before, folder / "after")
        report = rewrite(self.after)
        (self.outcome,) = (setup["outcome"] for setup in report["setups"])
        self.codes = {finding["code"] for finding in report["findings"]}

    def agrees(self):
        return losses(self.after) == pytest.approx(losses(self.before, redirect_apex=True), 0.005)


def losses(folder, **options):
    lines = list(map(json.loads, run_program(folder, emulate_cuda=True, **options).splitlines()))
    assert {line for line in lines if isinstance(line, str)} == {"torch.float16"}
    return [line for line in lines if isinstance(line, float)]
