"""`float_function = amp.float_function`, with a stand-in for a missing Apex."""

from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

LAYER = """\
import torch
try:
    from apex import amp
    float_function = amp.float_function
except ImportError:
    def float_function(function):
        return function

class Root(torch.nn.Module):
    @float_function
    def forward(self, x):
        return torch.sqrt(x)
"""
MAIN = """\
import torch
import layer
with torch.autocast("cuda"):
    print(layer.Root()(torch.ones(2).cuda().half()).dtype)
"""


def test_an_alias_goes_with_its_last_use(tmp_path):
    rewrite(write_files(tmp_path, {"layer.py": LAYER, "train.py": MAIN}))

    text = (tmp_path / "layer.py").read_text()
    assert "float_function" not in text and "ampmigrate" not in text
    assert run_program(tmp_path, emulate_cuda=True).strip() == "torch.float32"


def test_an_alias_that_another_file_imports_stays(tmp_path):
    main = "from layer import float_function\n" + MAIN

    rewrite(write_files(tmp_path, {"layer.py": LAYER, "train.py": main}))

    assert run_program(tmp_path, emulate_cuda=True).strip() == "torch.float32"
