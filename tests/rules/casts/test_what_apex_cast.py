"""Casts that only Apex made: of a model's inputs at O2, and of `gelu` and its kin at O1."""

import pytest

from tests.support.before_and_after import Trial

END = "\nreturn self.head(self.body(x))"
CHANGES = {
    "operator": ("", "x -= 0.5"),
    "slice": ("", "x[:, :2] = 0"),
    "view": ("", "x.view(-1).mul_(2)"),
    "helper": ("", "shift(x)"),
    "layer": ("self.act = nn.Sequential(nn.ReLU(inplace=True))", "x = self.act(x)"),
}
SHIFT = "def shift(rows):\n    rows.sub_(0.5)"
LEVEL = {"level": "O2", "top": SHIFT}


@pytest.mark.parametrize(("build", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_an_input_is_told(build, change, tmp_path):
    trial = Trial(
        tmp_path, **LEVEL, build=build, forward=change + END, after="print(x.norm().item())"
    )

    assert not trial.agrees() and "AMP223" in trial.codes


@pytest.mark.parametrize(
    "change", ["x = x - 0.5; x *= 2", "x = x.clone(); shift(x)", "x = x[x[:, 0] < 9]; x[0] = 0"]
)
def test_a_change_to_a_copy_is_not(change, tmp_path):
    trial = Trial(tmp_path, **LEVEL, forward=change + END, after="print(x.norm().item())")

    assert "AMP223" not in trial.codes and trial.agrees()


@pytest.mark.parametrize(
    ("level", "check", "is_told"),
    [
        ("O2", "assert self.body(x).dtype == x.dtype", True),
        ("O2", "if x.dtype != torch.half:\n    raise TypeError", True),
        ("O2", "assert x.long().dtype == torch.long", False),
        ("O1", "x -= 0.5", False),
    ],
)
def test_a_check_that_expects_half_inputs_is_told(level, check, is_told, tmp_path):
    assert ("AMP223" in Trial(tmp_path, level=level, forward=check + END).codes) == is_told


def test_a_strict_op_on_an_unnamed_tensor_is_told(tmp_path):
    forward = "return self.head(self.body(x).lerp(x, 0.5))"

    assert "AMP212" in Trial(tmp_path, level="O2", forward=forward).codes


SMALL = {
    "gelu": "h = F.gelu(h * 30 - 9)\nh = h / (h.abs() + 1e-8)",
    "layer": "h = self.act(h * 30 - 9)\nh = h / h.abs().clamp(min=self.eps)",
    "area": "h = F.interpolate(h.relu()[None], size=8, mode='area')[0]\nh = h / (h + 1e-8)",
    "response norm": "h = F.local_response_norm(h[:, :, None] * 400, 2)[:, :, 0] / 100",
}
LAYERS = "self.act, self.eps = nn.GELU(), 1e-8"


@pytest.mark.parametrize("code", SMALL.values(), ids=SMALL)
def test_an_op_whose_range_matters_stays_in_fp32(code, tmp_path):
    forward = f"h = self.body(x)\n{code}\nreturn self.head(h)"

    assert Trial(tmp_path, build=LAYERS, forward=forward).agrees()


def test_an_ordinary_gelu_is_left_alone(tmp_path):
    forward = "return self.head(self.act(x) + F.gelu(self.body(x)) + 1) + self.eps"

    trial = Trial(tmp_path, build=LAYERS, forward=forward)

    assert "float" not in (trial.after / "train.py").read_text() and trial.agrees()


@pytest.mark.parametrize(
    "layers",
    ["nn.Sequential(nn.Linear(8, 8), nn.GELU())", "nn.Sequential(nn.LocalResponseNorm(2))"],
)
def test_such_a_layer_in_a_chain_is_told(layers, tmp_path):
    forward = "return self.head(x / (self.chain(x).abs() + 1e-8))"

    assert "AMP212" in Trial(tmp_path, build=f"self.chain = {layers}", forward=forward).codes


@pytest.mark.parametrize(
    ("top", "build", "is_told"),
    [
        ("@torch.jit.script\ndef mix(x):\n    return x @ x.t() @ x", "", True),
        ("def mix(x):\n    return x @ x.t() @ x\nmix = torch.jit.script(mix)", "", True),
        ("def mix(x):\n    return x", "self.body = torch.jit.script(self.body)", True),
        ("@torch.jit.script\ndef mix(x):\n    return x * torch.sigmoid(x)", "", False),
    ],
)
def test_a_product_in_torchscript_is_told(top, build, is_told, tmp_path):
    trial = Trial(tmp_path, top=top, build=build, forward="x = mix(x)" + END)

    assert ("AMP221" in trial.codes) == is_told
