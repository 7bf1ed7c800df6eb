"""Rewritten programs and the shim train as the originals do on NVIDIA's Apex."""

import json
import shutil
from dataclasses import replace

import pytest

from tests.gpu.device import EMULATED, HAS_APEX_KERNELS, needs_a_gpu, needs_apex
from tests.property.cases import draw
from tests.property.comparison import differences
from tests.property.layout import program
from tests.property.trial import observing
from tests.support.projects import FIXTURES, git, rewrite, write_files
from tests.support.running import run_command, run_program

pytestmark = [needs_a_gpu, needs_apex]
not_emulated = pytest.mark.skipif(EMULATED, reason="under emulation `verify` uses the shim")

ON_CUDA = FIXTURES / "emulation/on_cuda.py"
VERIFY = ["verify", "--steps=8", "--no-emulate-cuda", "--format=json"]


def train(case, folder, **apex):
    return json.loads(run_program(folder, ON_CUDA, observing(case), emulate_cuda=EMULATED, **apex))


@pytest.mark.parametrize("seed", range(100))
def test_a_generated_program(seed, tmp_path):
    case = replace(draw(seed), device="cuda")
    before = write_files(tmp_path / "before", program(case))
    after = shutil.copytree(before, tmp_path / "after")
    codes = {finding["code"] for finding in rewrite(after)["findings"]}

    on_apex = train(case, before, real_apex=True)
    on_shim = train(case, before, redirect_apex=True)
    rewritten = train(case, after)

    if not HAS_APEX_KERNELS and case.overflow is not None:
        # Apex's Python fallback stops unscaling at the first inf, so its norm there means nothing.
        for record in (on_apex, on_shim, rewritten):
            record.pop("norm", None)
    assert {
        "shim": differences(case, on_apex, on_shim),
        "rewritten": differences(case, on_apex, rewritten, evaluates_in_fp32="AMP206" in codes),
    } == {"shim": [], "rewritten": []}


def convnet(folder, level):
    text = (FIXTURES / "emulation/apex_convnet.py").read_text()
    write_files(folder, {"train.py": text.replace('"O1"', f'"{level}"')})


@not_emulated
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_verify_accepts_the_rewrite(level, tmp_path):
    convnet(tmp_path, level)

    done = run_command(tmp_path, *VERIFY, "train.py")

    assert done.returncode == 0, done.stdout + done.stderr
    assert "The original ran on Apex." in json.loads(done.stdout)["notes"]


@not_emulated
def test_verify_rejects_clipping_of_scaled_gradients(tmp_path):
    convnet(tmp_path, "O1")
    for command in (["init"], ["add", "."], ["commit", "-m", "Apex"]):
        git(tmp_path, *command)
    rewrite(tmp_path)
    script = tmp_path / "train.py"
    script.write_text(script.read_text().replace("scaler.unscale_(optimizer)", "pass"))

    done = run_command(tmp_path, *VERIFY, "--base=HEAD", "train.py")

    assert done.returncode == 1, done.stdout + done.stderr
