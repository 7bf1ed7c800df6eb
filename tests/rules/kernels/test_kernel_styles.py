"""Kernels, penalties and deformable layers in the many ways that projects write them."""

import ast
import subprocess
import sys

import pytest

from tests.support.projects import rewrite, write_files
from tests.support.running import run_program

IMPORTS = "import torch\nfrom torch import nn\n"
TRAIN = """
import torch
from apex import amp
from model import build, penalty

torch.manual_seed(0)
model = build()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
x = torch.randn(2, 4, 8, 8)
losses = []
for step in range(12):
    loss = model(x).float().pow(2).mean() + penalty(model, x)
    optimizer.zero_grad()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    losses.append(loss.item())
print(losses)
"""
NETWORK = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 3, padding=1)
        {layers}

    def forward(self, x):
        x = self.conv(x)
        assert x.dtype == torch.float16
        {forward}

def build():
    return Net()

def penalty(model, x):
    return 0
"""
SOURCES = {
    "csrc/ops.cpp": """
at::Tensor twice(at::Tensor x) { return run(x.data_ptr<float>()); }
at::Tensor pick(at::Tensor x, at::Tensor rows) { return run(x.data_ptr<float>(), rows); }
int fill(at::Tensor x, at::Tensor y) { return run(x.data_ptr<float>(), y.data_ptr<float>()); }
PYBIND11_MODULE(fastops, m) { m.def("twice", &twice); m.def("pick", &pick); m.def("fill", &fill); }
""",
    "csrc/plain.c": """
void doubled(const float* x, float* y, int n) { while (n--) y[n] = 2 * x[n]; }
""",
}
BUILT = """
import torch

def twice(x):
    assert x.dtype == torch.float32
    return 2 * x

def pick(x, rows):
    assert (x.dtype, rows.dtype) == (torch.float32, torch.int64)
    return x[rows]
"""
FUNCTION = """
class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        {}

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad
"""
CTYPES = 'import ctypes\nlibrary = ctypes.CDLL("./plain.so")\n'
POINTERS = "library.doubled(ctypes.c_void_p(x.data_ptr()), ctypes.c_void_p(y.data_ptr()), 512)"


def network(head, forward, layers=""):
    return IMPORTS + head + NETWORK.format(layers=layers, forward=forward)


def migrate(folder, model, *flags):
    """Returns the codes about kernels, offsets and batchnorm, less that of the import itself."""
    files = {"train.py": TRAIN, "model.py": model, **SOURCES}
    write_files(folder, files)
    flags = "--device=cpu", *flags
    codes = {finding["code"] for finding in rewrite(*flags, folder)["findings"]}
    assert rewrite(*flags, folder)["changed"] == []
    return {code for code in codes if code.startswith("AMP4")} - {"AMP408"}


def assert_trains(folder):
    write_files(folder, {"fastops.py": BUILT})
    losses = ast.literal_eval(run_program(folder).splitlines()[-1])
    assert losses[-1] < losses[0]


KERNELS = {
    "no Function": network("import fastops\n", "return fastops.twice(x)"),
    "integers beside it": network(
        "from fastops import pick\n", "return pick(x, torch.tensor([1, 0]))"
    ),
    "in a helper": network(
        "import fastops\ndef helper(x):\n    return fastops.twice(x)\n", "return helper(x)"
    ),
    "chosen at run time": network(
        "import fastops\n"
        + FUNCTION.format("run = fastops.other if x.is_cuda else fastops.twice; return run(x)"),
        "return Twice.apply(x)",
    ),
    "import_module": network(
        'import importlib\nops = importlib.import_module("fastops")\n'
        + FUNCTION.format("return ops.twice(x)"),
        "return Twice.apply(x)",
    ),
}


@pytest.mark.parametrize("strategy", ["auto", "shim"])
@pytest.mark.parametrize("style", KERNELS)
def test_kernel_gets_fp32(style, strategy, tmp_path):
    assert migrate(tmp_path, KERNELS[style], f"--strategy={strategy}") == {"AMP401"}
    assert_trains(tmp_path)


@pytest.mark.parametrize(("flags", "code"), [((), "AMP401"), (("--extensions",), "AMP406")])
def test_known_kernel_under_another_modules_name(flags, code, tmp_path):
    write_files(tmp_path, {"layers.py": "from maskrcnn_benchmark import _C\nnms = _C.nms\n"})
    model = network("from layers import nms as box_nms\n", "return box_nms(x, x[0], 0.5)")
    assert migrate(tmp_path, model, *flags) == {code}
    assert ("custom_fwd(box_nms" in (tmp_path / "model.py").read_text()) == (code == "AMP401")


def test_ctypes_kernel_gets_fp32(tmp_path):
    body = f"assert x.element_size() == 4; y = torch.empty_like(x); {POINTERS}; return y"
    model = network(CTYPES + FUNCTION.format(body), "return Twice.apply(x)")
    assert migrate(tmp_path, model) == {"AMP401"}
    subprocess.run(
        ["cc", "-shared", "-fPIC", "csrc/plain.c", "-oplain.so"], cwd=tmp_path, check=True
    )
    assert_trains(tmp_path)


@pytest.mark.parametrize(
    ("head", "forward", "codes"),
    [
        ("import fastops\n", "y = torch.empty_like(x); ok = fastops.fill(x, y)", {"AMP402"}),
        ("import fastops\n", "fastops.twice(x)", {"AMP402"}),
        (CTYPES, f"y = torch.empty_like(x); {POINTERS}", {"AMP402"}),
        ("import unseen_cuda\n", "x = unseen_cuda.run(x)", {"AMP402"}),
        ("import fastops\n", "x = fastops.twice(x.float())", set()),
        ("import fastops\ndef unused(x):\n    return fastops.twice(x)\n", "pass", set()),
    ],
)
def test_call_that_is_not_cast(head, forward, codes, tmp_path):
    model = network(head, f"{forward}; return x")
    assert migrate(tmp_path, model) == codes
    assert (tmp_path / "model.py").read_text() == model


LIBRARY = """
import torch

class Layer(torch.nn.Module):
    def forward(self, x):
        if x.dtype != torch.float32:
            raise RuntimeError("not implemented for 'Half'")
        return x
"""


@pytest.mark.parametrize(
    ("layers", "forward"),
    [
        ("self.sparse = voxels.Layer()", "self.sparse(x)"),
        ("self.sparse = nn.Sequential(voxels.Layer())", "self.sparse(x)"),
        ("parts = [voxels.Layer()]; self.sparse = nn.Sequential(*parts)", "self.sparse(x)"),
        ("self.sparse = nn.ModuleList([voxels.Layer() for _ in 'ab'])", "self.sparse[0](x)"),
    ],
)
def test_layer_of_an_unknown_library_is_noted(layers, forward, tmp_path):
    model = network("import voxels\n", f"return {forward}", layers)
    assert migrate(tmp_path, model) == {"AMP402"}
    write_files(tmp_path, {"voxels.py": LIBRARY})
    done = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True)
    assert b"not implemented for 'Half'" in done.stderr


def test_library_that_no_forward_pass_uses_is_not_noted(tmp_path):
    model = network("import plots, einops\n", "return einops.reduce(x)", "plots.Board().open()")
    assert not migrate(tmp_path, model)


def test_cython_takes_no_tensors(tmp_path):
    write_files(tmp_path, {"cython_nms.pyx": "cimport numpy\ndef nms(dets, limit): pass\n"})
    model = network("import cython_nms\n", "keep = cython_nms.nms(BOXES, 0.5); return x")
    assert not migrate(tmp_path, model)


def test_kernel_that_autocast_never_covers_is_left_alone(tmp_path):
    sealing = "import fastops\ndef seal(x):\n    return fastops.twice(x)\n"
    train = TRAIN + "from sealing import seal\nprint(seal(x).shape)\nprint(losses)\n"
    files = {"train.py": train, "model.py": network("", "return x"), "sealing.py": sealing}
    write_files(tmp_path, files | SOURCES)
    assert rewrite("--device=cpu", tmp_path)["changed"] == [str(tmp_path / "train.py")]
    assert_trains(tmp_path)


PENALTY = """
def penalty(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, {flag})
    return slope.pow(2).mean()

def build():
    net = nn.Sequential(nn.Conv2d(4, 4, 1))
    {build}
    return net
"""
NORM = "nn.BatchNorm2d(4)"


@pytest.mark.parametrize(
    ("build", "flag"),
    [
        (f"net.add_module('norm', {NORM})", "create_graph=True"),
        (f"net.norm = {NORM}", "create_graph=True"),
        (f"setattr(net, 'norm', {NORM})", "create_graph=True"),
        (f"parts = [net]; parts += [{NORM}]; net = nn.Sequential(*parts)", "create_graph=True"),
        ("net.append(nn.InstanceNorm2d(4))", "create_graph=True"),
        (f"net.append({NORM})", "None, True, True"),
        (f"net.append({NORM})", "**dict(create_graph=True)"),
    ],
)
def test_batchnorm_under_a_penalty_is_found(build, flag, tmp_path):
    assert migrate(tmp_path, IMPORTS + PENALTY.format(build=build, flag=flag)) == {"AMP404"}
    assert "register_autocast" in (tmp_path / "train.py").read_text()


def test_batchnorm_of_another_network_is_left_alone(tmp_path):
    build = f"other = nn.Sequential(); other.append({NORM}); net.append(nn.GroupNorm(2, 4))"
    assert not migrate(tmp_path, IMPORTS + PENALTY.format(build=build, flag="create_graph=True"))


TORCHVISION = """
from torchvision.ops import DeformConv2d, deform_conv2d

class Offsets(nn.Conv2d):
    def forward(self, x):
        offsets = super().forward(x)
        assert offsets.dtype == torch.float32
        return offsets
"""
PACK = """
class Pack(DeformConv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.offsets = Offsets(4, 2, 1)

    def forward(self, x):
        return super().forward(x, self.offsets(x))
"""
DEFORMABLE = {
    "subclass": network(TORCHVISION + PACK, "return self.pack(x)", "self.pack = Pack()"),
    "module lists": network(
        TORCHVISION,
        "return self.deform[0](x, self.offsets[0](x))",
        "self.offsets = nn.ModuleList([Offsets(4, 2, 1)]); self.deform = nn.ModuleList()\n"
        "        self.deform.append(DeformConv2d(4, 4, 1))",
    ),
    "mask from another layer": network(
        TORCHVISION,
        "return deform_conv2d(x, self.offsets(x), self.conv.weight, mask=self.mask(x).sigmoid())",
        "self.offsets = Offsets(4, 18, 3); self.mask = nn.Conv2d(4, 9, 3)",
    ),
}


@pytest.mark.parametrize("style", DEFORMABLE)
def test_torchvisions_deformable_convolution_trains_on_a_cpu(style, tmp_path):
    pytest.importorskip("torchvision")
    assert migrate(tmp_path, DEFORMABLE[style]) == {"AMP403"}
    assert_trains(tmp_path)
