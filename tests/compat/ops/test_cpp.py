"""The C++ on its own: under sanitizers, and on aarch64 where an emulator is installed."""

import runpy
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from ampmigrate.compat.ops._backends import cpp, reference
from ampmigrate.compat.ops._geometry import Geometry
from tests.support.ops import deform_case, focal_case, relative_error
from tests.support.projects import REPOSITORY

SETUP = runpy.run_path(str(REPOSITORY / "setup.py"))
HOSTILE = torch.tensor([torch.inf, -torch.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e9, torch.nan])


def encoded(*arrays):
    tensors = [torch.as_tensor([] if array is None else array) for array in arrays]
    parts = [part for tensor in tensors for part in (torch.tensor(tensor.numel()), tensor)]
    return b"".join(part.numpy().tobytes() for part in parts)


def focal_request(seed):
    tensors, options = focal_case(seed)
    logits, (targets, gamma, alpha) = tensors["logits"], options.values()
    targets[::7] = 2**40
    grad = torch.randn(logits.shape)
    request = encoded([0, 1 + seed % 3], targets, [float(gamma), alpha], logits, grad)
    arguments = logits, targets, gamma, alpha
    return request, [
        reference.focal_forward(*arguments),
        reference.focal_backward(grad, *arguments),
    ]


def deform_request(seed):
    tensors, options = deform_case(seed)
    input, offset, weight, bias, mask = map(
        tensors.get, ("input", "offset", "weight", "bias", "mask")
    )
    if seed % 3:  # Every other time with NaN, which spoils too much to compare.
        values = HOSTILE[: 6 + seed % 3]
        offset.view(-1)[::5] = values[torch.randint(len(values), offset.view(-1)[::5].shape)]
    geometry = Geometry(**options)
    output = reference.deform_forward(input, offset, weight, bias, mask, geometry)
    grad, needs = torch.randn(output.shape), [True, True, True, mask is not None]
    gradients = reference.deform_backward(grad, input, offset, weight, mask, geometry, needs)
    if seed % 2:
        memory, strides = input.movedim(1, -1), (input[0].numel(), 1, input.shape[1])
    else:
        memory, strides = input, (input[0].numel(), input[0, 0].numel(), 1)
    sizes = [*input.shape, *strides, *weight.shape, *offset.shape, *sum(geometry, ())]
    request = encoded([1, 1 + seed % 5], sizes, memory, offset, weight, mask, bias, grad)
    return request, [output, *(each for each in gradients if each is not None)]


def check_build(folder, compiler, flags, launcher=()):
    program, source = folder / "driver", Path(__file__).with_name("driver.cpp")
    warnings = ["-Wall", "-Wextra", "-Werror"]
    command = [compiler, *SETUP["FLAGS"], *warnings, *flags, f"-I{REPOSITORY / 'csrc'}"]
    subprocess.run([*command, source, "-o", program], check=True)
    torch.manual_seed(0)
    cases = [make(seed) for make in (focal_request, deform_request) for seed in range(45)]
    requests = b"".join(request for request, _ in cases)
    done = subprocess.run([*launcher, program], input=requests, capture_output=True)
    assert (done.returncode, done.stderr.decode()) == (0, "")
    expected = [tensor.flatten() for _, tensors in cases for tensor in tensors]
    found = torch.frombuffer(bytearray(done.stdout), dtype=torch.float32)
    for ours, exact in zip(found.split([len(each) for each in expected]), expected, strict=True):
        if exact.isnan().any():
            assert ours.isnan().any()
        else:
            assert relative_error(ours, exact) < 1e-5


@pytest.mark.parametrize("name", [path.name.partition(".")[0] for path in cpp.usable_libraries()])
def test_clean_under_address_and_undefined_behaviour_sanitizers(name, tmp_path):
    sanitizers = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    check_build(tmp_path, "c++", [*SETUP["INSTRUCTION_SETS"][name], "-O1", *sanitizers])


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")),
    reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
)
def test_right_on_aarch64(tmp_path):
    check_build(tmp_path, "aarch64-linux-gnu-g++", ["-static"], launcher=["qemu-aarch64"])
