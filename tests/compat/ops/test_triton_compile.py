"""Compiles the kernels for real GPUs, exactly as the back end launches them, without running."""

import re
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ampmigrate.compat.ops._geometry import Geometry

triton = pytest.importorskip("triton")

from triton.backends.compiler import GPUTarget  # noqa: E402

from ampmigrate.compat.ops._backends import triton as backend  # noqa: E402


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("triton-cache")


@pytest.fixture(params=[80, 90], ids="sm_{}".format)
def compiled(request, monkeypatch, cache):
    """The kernel that each launch would have run."""
    kernels = []
    driver = SimpleNamespace(
        # Triton keeps its compiled kernels by device.
        get_current_device=lambda: f"sm_{request.param}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", request.param, 32),
    )
    run = triton.JITFunction.run

    def compile_only(self, *args, warmup, **kwargs):
        kernel = run(self, *args, warmup=True, **kwargs)
        assert f".target sm_{request.param}" in kernel.asm["ptx"]
        kernels.append(kernel)

    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache))
    monkeypatch.setattr("triton.runtime.jit.driver", SimpleNamespace(active=driver))
    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    return kernels


def spills(kernel, folder):
    cubin = folder / "kernel.cubin"
    cubin.write_bytes(kernel.asm["cubin"])
    tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
    usage = subprocess.run([tool, "-res-usage", cubin], capture_output=True, text=True, check=True)
    return sum(map(int, re.search(r"STACK:(\d+).*LOCAL:(\d+)", usage.stdout).groups()))


def count(kernel, instruction):
    return len(re.findall(instruction, kernel.asm["ptx"]))


def focal(rows, classes):
    logits, targets = torch.zeros(rows, classes), torch.zeros(rows, dtype=torch.int64)
    backend.focal_forward(logits, targets, 2.0, 0.25)
    for grad in torch.ones(()).expand(rows, classes), torch.ones(rows, classes):
        backend.focal_backward(grad, logits, targets, 2, 1)


def deform(channels, groups, size, batch=2, kernel=3, stride=1, masked=True, needs=(True,) * 4):
    out = (size - 1) // stride + 1
    geometry = Geometry((stride, stride), (kernel // 2, kernel // 2), (1, 1))
    input = torch.zeros(batch, channels, size, size)
    offset = torch.zeros(batch, 2 * groups * kernel**2, out, out)
    mask = torch.zeros(batch, groups * kernel**2, out, out) if masked else None
    weight = torch.zeros(4, channels, kernel, kernel)
    output = backend.deform_forward(input, offset, weight, None, mask, geometry)
    backend.deform_backward(output, input, offset, weight, mask, geometry, needs)


def test_focal_is_vectorised_and_compiled_once_for_any_number_of_rows(compiled, tmp_path):
    for rows in 1, 16, 333:
        focal(rows, 80)
    assert len({kernel.hash for kernel in compiled}) == 3
    for kernel in compiled[:3]:
        assert spills(kernel, tmp_path) == 0
        assert count(kernel, r"ld\.global\.v4") >= 2
        assert count(kernel, r"st\.global\.v4") == count(kernel, r"st\.global") == 2


@pytest.mark.parametrize(("channels", "groups"), [(64, 1), (128, 8)])
def test_deform_is_vectorised_and_keeps_to_registers(compiled, tmp_path, channels, groups):
    deform(channels, groups, size=13)
    forward, backward = compiled[0], compiled[-1]
    for kernel in forward, backward:
        assert spills(kernel, tmp_path) == 0
        assert count(kernel, r"ld\.global\.v4") >= 4
        assert count(kernel, r"st\.global\.v4") >= 1
    assert count(forward, r"(atom|red)\.global") == 0
    assert count(backward, r"(atom|red)\.global") == count(backward, r"(atom|red)\S*relaxed") > 0


def test_deform_is_compiled_once_for_any_image_size_batch_and_geometry(compiled):
    deform(64, 1, size=13)
    deform(64, 1, size=48, batch=1)
    deform(64, 1, size=1, batch=16, kernel=1)
    deform(64, 1, size=17, batch=3, kernel=5, stride=2)
    assert len({kernel.hash for kernel in compiled}) == 2


@pytest.mark.parametrize(
    "layer",
    [
        pytest.param({"channels": 3, "groups": 3, "size": 9}, id="one channel a group"),
        pytest.param(
            {"channels": 40, "groups": 1, "size": 90, "batch": 1, "kernel": 1, "masked": False},
            id="v1 without a channels-last copy",
        ),
    ],
)
def test_unusual_layers_compile(compiled, tmp_path, layer):
    deform(**layer)
    assert [spills(kernel, tmp_path) for kernel in (compiled[0], compiled[-1])] == [0, 0]


def test_a_frozen_input_needs_no_atomics(compiled):
    deform(64, 1, size=13, needs=(False, True, True, True))
    assert count(compiled[-1], r"(atom|red)\.global") == 0
