"""The default output under CUDA autocast, whose rules differ from the CPU's."""

import shutil

import pytest

from tests.support.projects import FIXTURES, rewrite
from tests.support.running import ProgramFailed, run_program

PROGRAMS = FIXTURES / "cuda_rules"
HALF, FLOAT = "torch.float16", "torch.float32"
# CPU autocast would leave the softmax in float16, and would allow binary cross-entropy.
DTYPES = {
    "plain": {"softmax": FLOAT},
    "bce_function": {},
    "bce_module": {},
    "registered_batch_norm": {"batch_norm": FLOAT},
    "float_function": {"argument": FLOAT},
    "disable_casts": {"inside": FLOAT, "after": HALF},
}


def run_on_fake_cuda(folder):
    return run_program(folder, PROGRAMS / "fake_cuda.py", ["train.py"])


@pytest.mark.parametrize("name", DTYPES)
def test_forward_pass_has_the_dtypes_it_had_under_apex(name, tmp_path):
    shutil.copy(PROGRAMS / f"{name}.py", tmp_path / "train.py")

    report = rewrite(tmp_path)

    assert [setup["outcome"] for setup in report["setups"]] == ["native"], report["findings"]
    seen = dict(line.split() for line in run_on_fake_cuda(tmp_path).splitlines())
    assert seen == {"dense": HALF, "loss": FLOAT, **DTYPES[name]}


def test_fake_cuda_enforces_the_ban_on_binary_cross_entropy(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "p = torch.rand(4, device='cuda')\n"
        "with torch.autocast('cuda'):\n"
        "    torch.nn.functional.binary_cross_entropy(p, p)\n"
    )
    with pytest.raises(ProgramFailed, match="unsafe to autocast"):
        run_on_fake_cuda(tmp_path)
