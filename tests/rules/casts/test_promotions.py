"""Arithmetic that O1 promoted to fp32."""

import pytest

from tests.support.before_and_after import Trial
from tests.support.running import run_program

BUILD = """\
self.shift, self.table = nn.Parameter(torch.ones(8)), nn.Embedding(16, 8)
self.register_buffer("waves", torch.ones(20, 8))"""
FORWARD = """\
h = self.body(x)
mask = (x > 9).float()
{update}
print("@", h.dtype)
return self.head(h.softmax(-1))"""


def dtypes(folder, **options):
    lines = run_program(folder, emulate_cuda=True, **options).splitlines()
    assert '"torch.float16"' in lines
    assert "nan" not in lines
    return {line.split()[1] for line in lines if line.startswith("@")}


@pytest.mark.parametrize(
    ("update", "dtype"),
    [
        ("h += self.shift", "torch.float32"),
        ("h *= 0.5 * self.waves[:16]", "torch.float32"),
        ("h -= self.table(torch.arange(16).cuda()).view(16, 8)", "torch.float32"),
        ("h += (1 - mask) * -1e9", "torch.float32"),
        ("h += self.body(x)", "torch.float16"),
        ("h += self.shift.to(h.dtype)", "torch.float16"),
        ("h **= 2", "torch.float32"),
        ("h = h / (h.abs().sum() + 1e-6)", "torch.float32"),
        ("total = torch.sum(mask + 1000)\nh = h / total", "torch.float32"),
        ("h = h / sum([1, 2])", "torch.float16"),
        ("h /= 2", "torch.float16"),
    ],
)
def test_the_result_has_the_dtype_that_it_had(update, dtype, tmp_path):
    forward = FORWARD.format(update=update)
    trial = Trial(tmp_path, build=BUILD, forward=forward)

    assert trial.outcome == "native"
    assert dtypes(trial.before, redirect_apex=True) == {dtype}
    assert dtypes(trial.after) == {dtype}
