import os
import subprocess
import sys

import pytest
import torch

from ampmigrate.compat import ops
from ampmigrate.compat.ops import _backends
from ampmigrate.compat.ops._backends import cpp
from tests.support.ops import assert_agree, deform_case, results


@pytest.fixture
def fresh_choice():
    _backends._fastest.cache_clear()
    yield
    _backends._fastest.cache_clear()


def test_the_install_built_the_kernels():
    assert ops.backend() == ops.backend(torch.device("cpu")) == "cpp"
    assert ops.backend("meta") == "reference"


def test_without_the_library_it_warns_once_and_works(monkeypatch, fresh_choice):
    monkeypatch.setattr(cpp, "usable_libraries", list)
    with pytest.warns(RuntimeWarning, match=r"was not built, which takes g\+\+") as caught:
        assert ops.backend() == "reference"
        assert ops.DCN(2, 2, 3, 1, 1)(torch.ones(1, 2, 4, 4)).shape == (1, 2, 4, 4)
    assert len(caught) == 1


def test_a_wrong_setting_is_named(monkeypatch):
    monkeypatch.setenv("AMPMIGRATE_BACKEND", "fast")
    with pytest.raises(ValueError, match="AMPMIGRATE_BACKEND must be auto or reference"):
        ops.backend()


@pytest.mark.parametrize(("capability", "first"), [("AVX2", "avx2"), ("SVE256", "baseline")])
def test_the_build_follows_the_cpu(monkeypatch, capability, first):
    if not any(path.name.startswith(first) for path in cpp.usable_libraries()):
        pytest.skip(f"this CPU has no {first}")
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert cpp.usable_libraries()[0].name == f"{first}.kernels.so"


def test_starts_its_own_threads_where_torch_has_no_openmp(monkeypatch, set_threads):
    set_threads(3)
    expected = results(ops.deform_conv2d, *deform_case(1))
    monkeypatch.setattr(cpp, "_torchs_openmp", lambda: None)
    assert_agree(results(ops.deform_conv2d, *deform_case(1)), expected, tolerance=0)


COUNT_BUSY_THREADS = """
import pathlib, time, torch
from ampmigrate.compat.ops._backends import cpp

def time_run():
    tasks = pathlib.Path("/proc/self/task").iterdir()
    return {task: int((task / "schedstat").read_text().split()[0]) for task in tasks}

torch.set_num_threads(1)
logits, targets = torch.zeros(50_000, 80), torch.zeros(50_000, dtype=torch.long)
for count in (1, 3):
    torch.set_num_threads(count)
    time.sleep(0.5)  # Some releases start other pools here, whose threads spin before they sleep.
    before = time_run()
    for _ in range(10):
        cpp.focal_forward(logits, targets, 2.0, 0.25)
    print(sum(ran > before.get(task, 0) for task, ran in time_run().items()))
"""


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's statistics")
def test_obeys_set_num_threads():
    command, env = [sys.executable, "-c", COUNT_BUSY_THREADS], {"OPENBLAS_NUM_THREADS": "1"}
    output = subprocess.check_output(command, env=env, text=True)
    assert output.split() == ["1", "3"]
