"""Ops that raise on mixed dtypes, and products that Apex never saw."""

import math

import pytest

from tests.support.before_and_after import Trial, losses

ROWS = "torch.arange(16).cuda()"
WRITES = {
    "into a buffer like the input": ("O2", "", "out = x.new_zeros(16, 8)\nout[keep] = h[keep]"),
    "index_add_": ("O2", "", f"out = torch.zeros_like(x).index_add_(0, {ROWS}, h)"),
    "lerp": ("O2", "", "out = torch.lerp(x, h, 0.5)"),
    "into a registered buffer": (
        "O2",
        "self.register_buffer('bank', torch.zeros(16, 8))",
        "self.bank[keep] = h[keep].detach()\nout = h + self.bank",
    ),
    "of a parameter": (
        "O2",
        "self.token = nn.Parameter(torch.zeros(8))",
        "out = h.clone()\nout[keep] = self.token",
    ),
    "a mask by the input's dtype": (
        "O2",
        "",
        "low = -1e4 if x.dtype == torch.float16 else -1e9\n"
        "out = F.softmax(h.masked_fill(x > 1, low), 1)",
    ),
    "after a softmax": ("O1", "", "out = h.clone()\nout[keep] = h[keep].softmax(1) * 2"),
    "after logsumexp": ("O1", "", "out = h.lerp(h.logsumexp(1, True).expand_as(h), 0.5)"),
    "a mask after gelu": (
        "O1",
        "",
        "h = F.gelu(h)\nout = x + h.masked_fill(x > 1, -1e9).max(0)[0]",
    ),
    "after a GELU layer": (
        "O1",
        "self.act = nn.GELU()",
        f"out = torch.zeros(16, 8).cuda()\nout.index_add_(0, {ROWS}, self.act(h))",
    ),
}


@pytest.mark.parametrize("name", WRITES)
def test_both_sides_keep_one_dtype(name, tmp_path):
    level, build, code = WRITES[name]
    forward = f"h, keep = self.body(x), x[:, 0] > 0\n{code}\nreturn self.head(out)"

    trial = Trial(tmp_path, level=level, build=build, forward=forward)

    assert trial.outcome == "native" and trial.agrees()


def test_a_write_that_worked_at_o1_is_left_alone(tmp_path):
    forward = (
        "h = self.body(x)\nout = h.clone()\nout[x[:, 0] > 0] = h[0] * 2\nreturn self.head(out)"
    )

    trial = Trial(tmp_path, forward=forward)

    assert ".dtype)" not in (trial.after / "train.py").read_text()
    assert trial.agrees()


@pytest.mark.parametrize(
    ("top", "product"),
    [
        ("", "torch.sparse.mm(torch.eye(16).cuda().to_sparse(), big)"),
        ("", "torch.spmm(torch.eye(16).cuda().to_sparse(), big)"),
        ("", "torch.linalg.matmul(big, torch.eye(8).cuda())"),
        ("", "F.affine_grid(big[:, :6].view(16, 2, 3), (16, 1, 2, 2), False).flatten(1)"),
        ("from torch import matmul", "matmul(big, torch.eye(8).cuda())"),
    ],
)
def test_a_product_that_apex_did_not_patch_stays_in_fp32(top, product, tmp_path):
    forward = f"big = x * 1e5\nreturn self.head({product} / 1e5)"

    trial = Trial(tmp_path, top=top, forward=forward)

    assert trial.outcome == "native" and all(map(math.isfinite, losses(trial.after)))
