"""At O2, what is computed from a `.float()` stayed in fp32."""

import textwrap

import pytest

from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

GEOMETRY = """\
import torch


def turn(points, angles):
    return torch.einsum("ni,nj->ij", (points, torch.sin(angles)))


def corners(points, angles):
    return turn(points * 2, angles)


def parts(h):
    return h, h.float()
"""
PROGRAM = """\
import torch
from apex import amp
from torch import nn

import geometry


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 4)

        self.kept = None

    def keep(self, h):
        self.kept = h.float()

    def widened(self, h):
        return h.float()

    def attend(self, x, keys):
        return self.body(x), keys @ keys.T

    def forward(self, x):
        h = self.body(x)
        boxes = h.float()
{}
        print(h.dtype, result.dtype)
        return h


model = Net()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer = amp.initialize(model, optimizer, opt_level="O2", verbosity=0)
loss = model(torch.randn(4, 4)).mean()
with amp.scale_loss(loss, optimizer) as scaled:
    scaled.backward()
optimizer.step()
"""
CASES = [
    "part = boxes[:, [0, 1, 3]]\nresult = geometry.corners(part[:, :2], part[:, 2:])",
    "result = torch.einsum('ni,nj->ij', (boxes[:, :2], boxes.cos()))",
    "left, right = boxes.chunk(2)\nresult = left.mm(-right.t() / 2)",
    "if x.dim() > 1:\n    boxes = boxes[1:]\nresult = boxes @ boxes.T",
    "result = self.widened(h) @ self.widened(h).T",
    "_, wide = geometry.parts(h)\nresult = torch.mm(wide, wide.t())",
    "wide = geometry.parts(h)[1]\nresult = wide.mm(wide.t())",
    "self.keep(h)\nresult = torch.matmul(self.kept, self.kept.t())",
    "wide = boxes if x.dim() else self.widened(h)\nresult = wide @ wide.T",
]


def _rewritten(folder, lines, source=PROGRAM):
    program = source.format(textwrap.indent(lines, " " * 8))
    write_files(folder, {"train.py": program, "geometry.py": GEOMETRY})
    return rewrite("--device=cpu", folder)


@pytest.mark.parametrize("lines", CASES)
def test_a_product_of_values_from_float_stays_in_fp32(lines, tmp_path):
    _rewritten(tmp_path, lines)

    assert run_program(tmp_path).split() == ["torch.float16", "torch.float32"]


def test_a_model_from_a_registry_is_looked_at_too(tmp_path):
    head, training = PROGRAM.split("model = Net()")
    nets = head.replace("from apex import amp\n", "").format(textwrap.indent(CASES[0], " " * 8))
    write_files(tmp_path, {"nets.py": nets})
    start = "import torch\nfrom apex import amp\nimport nets\nmodel = vars(nets)['N' + 'et']()"
    _rewritten(tmp_path, "", start + training)

    assert run_program(tmp_path).split() == ["torch.float16", "torch.float32"]


def test_a_product_with_a_factor_that_may_be_half_is_noted(tmp_path):
    report = _rewritten(tmp_path, "result = torch.mm(boxes[:2], self.body(x))")

    assert "AMP221" in str(report)
    assert run_program(tmp_path).split() == ["torch.float16", "torch.float16"]


@pytest.mark.parametrize(
    "lines",
    [
        "wide = boxes * x.sign()\nresult = wide @ wide.T",
        "_, result = self.attend(x, boxes)",
    ],
)
def test_a_product_that_cannot_be_kept_in_fp32_is_noted(lines, tmp_path):
    assert "AMP221" in str(_rewritten(tmp_path, lines))
    assert run_program(tmp_path).split() == ["torch.float16", "torch.float16"]


def test_a_product_in_a_file_without_a_cast_stays_in_fp32(tmp_path):
    gram = "import geometry\n\ndef of(h):\n    _, x = geometry.parts(h)\n    return x @ x.T\n"
    write_files(tmp_path, {"gram.py": gram})
    _rewritten(tmp_path, "result = gram.of(h)", "import gram\n" + PROGRAM)

    assert run_program(tmp_path).split() == ["torch.float16", "torch.float32"]


def test_the_half_item_of_a_result_is_left_to_autocast(tmp_path):
    report = _rewritten(tmp_path, "low, _ = geometry.parts(h)\nresult = low @ low.T")

    assert "AMP221" not in str(report)
    assert run_program(tmp_path).split() == ["torch.float16", "torch.float16"]


@pytest.mark.parametrize(
    ("kept", "lines"),
    [
        ("[nn.Linear(4, 4)]", "result = self.others[0](boxes)"),
        ("{'a': nn.Linear(4, 4)}", "result = self.others['a'](boxes)"),
        ("[nn.Linear(4, 4) for _ in range(2)]", "for net in self.others:\n    result = net(boxes)"),
        ("nn.ModuleList([nn.Linear(4, 4)])", "result = self.others[0](h)"),
        ("[nn.Linear(4, 4)]; self.add_module('a', self.others[0])", "result = self.others[0](h)"),
        ("[nn.Linear(4, 4)]; self.all = nn.ModuleList(self.others)", "result = self.others[0](h)"),
        ("[self.body]", "result = self.others[0](h)"),
    ],
)
def test_a_network_in_a_plain_list_is_noted_if_it_was_in_fp32(kept, lines, tmp_path):
    source = PROGRAM.replace("self.kept = None", "self.others = KEPT")
    program = source.format(textwrap.indent(lines, " " * 8)).replace("KEPT", kept)
    write_files(tmp_path, {"train.py": program, "geometry.py": GEOMETRY})
    was_fp32 = run_program(tmp_path, redirect_apex=True).split()[1] == "torch.float32"

    assert ("AMP215" in str(rewrite("--device=cpu", tmp_path))) == was_fp32 == ("boxes" in lines)


def test_a_value_that_is_cast_back_is_left_to_autocast(tmp_path):
    _rewritten(tmp_path, "back = boxes.softmax(1).type_as(h)\nresult = back @ back")

    assert run_program(tmp_path).split() == ["torch.float16", "torch.float16"]
