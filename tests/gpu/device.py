"""Whether these tests have a real GPU, an emulated one or none."""

import os
from importlib.util import find_spec

import pytest
import torch

EMULATION_VARIABLE = "TEST_GPU_EMULATED"
EMULATED = os.environ.get(EMULATION_VARIABLE) == "1"
# For `ampmigrate run` and `doctor`.
FLAGS = ["--emulate-cuda"] if EMULATED else []

needs_a_gpu = pytest.mark.skipif(
    not EMULATED and not torch.cuda.is_available(), reason="needs a GPU: see scripts/test-gpu"
)
needs_apex = pytest.mark.skipif(not find_spec("apex"), reason="needs NVIDIA's Apex, with amp")
HAS_APEX_KERNELS = torch.cuda.is_available() and not EMULATED and bool(find_spec("amp_C"))
