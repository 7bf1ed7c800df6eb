"""Where torch's DistributedDataParallel will not do, a class in the user's file acts as Apex's."""

import json

import pytest

from tests.support.migrating import migrated
from tests.support.projects import write_files
from tests.support.running import run_program

PROGRAM = """\
import json
import os
import torch
from apex import amp
from apex.parallel import DistributedDataParallel as DDP
from torch import distributed as dist, nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.left, self.right, self.idle = (nn.Linear(1, 1, False) for _ in range(4))

    def forward(self, x, side=None):
        return self.body(x) if side is None else (self.left, self.right)[side](x)

def report(name, value):
    os.write(1, (json.dumps([rank, name, value]) + "\\n").encode())

def gradients():
    return [p.grad if p.grad is None else p.grad.item() for p in net.parameters()]

rank = int(os.fork() == 0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
net = Net().cuda()
for p in net.parameters():
    nn.init.constant_(p, 1 + rank)
optimizer = torch.optim.SGD(net.parameters(), lr=0.0)
net, optimizer = amp.initialize(net, optimizer, opt_level="O1", loss_scale=8.0, verbosity=0)
net = DDP(net, delay_allreduce=True)
report("start", [p.item() for p in net.parameters()])
report("is wrapped", isinstance(net, DDP))
x = torch.full((1, 1), 1.0 + rank).cuda()
net.module.body.register_forward_hook(lambda m, given, made: report("dtype", str(made.dtype)))

def twice():
    return net(x).float().sum() + net(2 * x).float().sum()

def outside():
    return net(x).float().sum() + (net.module.left.weight * x).sum()

def uneven():
    return net(x, rank).float().sum()

for case in (twice, outside, uneven):
    optimizer.zero_grad()
    loss = case()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    report(case.__name__, gradients())

optimizer.zero_grad()
loss = net(x).float().sum()
with amp.scale_loss(loss, optimizer) as scaled:
    scaled.backward()
if rank == 0:
    penalty = net.module.body.weight.sum()
    with amp.scale_loss(penalty, optimizer) as scaled:
        scaled.backward()
optimizer.step()
report("second pass", gradients())
dist.barrier()
os._exit(0) if rank else os.wait()
"""


@pytest.mark.parametrize("on_shim", [False, True])
def test_two_ranks_get_the_gradients_that_apex_gave_them(tmp_path, on_shim):
    result = migrated({"train.py": PROGRAM})
    assert result.outcomes == ["native"]
    assert "ampmigrate" not in result.texts["train.py"]
    folder = write_files(tmp_path, {"train.py": PROGRAM} if on_shim else result.texts)
    printed = run_program(folder, emulate_cuda=True, redirect_apex=on_shim)
    seen = {(rank, name): value for rank, name, value in map(json.loads, printed.splitlines())}
    for rank in range(2):
        assert {name: value for (own, name), value in seen.items() if own == rank} == {
            "start": [1, 1, 1, 1],
            "is wrapped": True,
            "dtype": "torch.float16",
            "twice": [4.5, None, None, None],
            "outside": [1.5, 1.5, None, None],
            "uneven": [None, 0.5, 1, None],
            "second pass": [2.5 - rank, None, None, None],
        }


AWKWARD_MODEL = """\
import gc, weakref

def as_strict_as_nccl(tensor, source, broadcast=dist.broadcast):
    assert tensor.is_contiguous()
    broadcast(tensor, source)

class Probing(nn.Module):
    def __init__(self):
        super().__init__()
        self.turned = nn.Parameter(torch.full((2, 2), 1.0 + rank).t())

    def forward(self, x):
        self.turned.sum().backward()
        self.zero_grad()
        return self.turned.sum() * x

dist.broadcast = as_strict_as_nccl
other = DelayedDistributedDataParallel(Probing())
other(1.0 + rank).backward()
report("turned", [other.module.turned.sum().item(), other.module.turned.grad.mean().item()])
alive = weakref.ref(other.module)
del other
gc.collect()
report("is freed", alive() is None)
dist.barrier()
"""


def test_it_takes_a_transposed_weight_and_a_backward_pass_in_forward_and_is_freed(tmp_path):
    texts = migrated({"train.py": PROGRAM}).texts
    source = texts["train.py"].replace("dist.barrier()\n", AWKWARD_MODEL)
    printed = run_program(write_files(tmp_path, {"train.py": source}), emulate_cuda=True)
    seen = list(map(json.loads, printed.splitlines()))
    for rank in range(2):
        assert [rank, "turned", [4, 1.5]] in seen
        assert [rank, "is freed", True] in seen


@pytest.mark.parametrize(
    "old, new",
    [
        ("delay_allreduce=True", "delay_allreduce=False"),
        ("delay_allreduce=True", "delay_allreduce=True, gradient_average=False"),
        ("dist.barrier()", "net.disable_allreduce()"),
        ("dist.barrier()", "net._disable_allreduce = True"),
        ("dist.barrier()", "net.callback_queued = False"),
        ("dist.barrier()", "getattr(net, 'x', net.no_sync)"),
        ("dist.barrier()", "type(net).__name__ == 'DistributedDataParallel'"),
        ("dist.barrier()", "nn.Embedding(2, 2, sparse=True)"),
        ("dist.barrier()", "torch.utils.checkpoint.checkpoint(net, x)"),
        ("dist.barrier()", "class Wrapper(DDP): pass"),
        ("dist.barrier()", "from apex.optimizers import FusedLAMB; FusedLAMB([])"),
    ],
)
def test_the_shim_stays_where_more_is_needed(old, new):
    text = migrated({"train.py": PROGRAM.replace(old, new)}).texts["train.py"]
    assert "from ampmigrate.compat.parallel import DistributedDataParallel" in text


def test_it_is_named_in_a_message_and_written_in_a_file_with_single_quotes():
    said = "print('Using apex.parallel.DistributedDataParallel')\nnet = DDP("
    source = PROGRAM.replace('"', "'").replace("net = DDP(", said)
    assert "'Using DelayedDistributedDataParallel'" in migrated({"a.py": source}).texts["a.py"]


def test_a_class_that_another_file_tests_for_stays_one_class():
    other = "import train\nfrom apex import parallel\n"
    other += "isinstance(train.net, parallel.DistributedDataParallel)\n"
    texts = migrated({"train.py": PROGRAM, "other.py": other}).texts
    assert all("ampmigrate.compat" in text for text in texts.values())


WITH_ITS_OWN_FALLBACK = """\
if "TORCH" in os.environ:
    net = nn.parallel.DistributedDataParallel(net)
else:
    net = DDP(net, delay_allreduce=True)
x = torch.full((1, 1), 1.0 + rank).cuda()
for _ in range(2):
    optimizer.zero_grad()
    loss = net(x).float().sum() + (net.module.left.weight * x * 2).sum()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    report("gradients", gradients())
dist.barrier()
if rank == 0:
    os.wait()
os._exit(0)
"""


def test_torchs_serves_a_parameter_outside_forward_where_the_project_uses_it_too(tmp_path):
    start = PROGRAM.partition("net = DDP(")[0].replace(
        "Net().cuda()", "Net().cuda()\ndel net.right, net.idle"
    )
    text = migrated({"train.py": start + WITH_ITS_OWN_FALLBACK}).texts["train.py"]

    printed = run_program(write_files(tmp_path, {"train.py": text}), emulate_cuda=True)

    assert "Delayed" not in text
    assert [json.loads(line)[2] for line in printed.splitlines()] == [[1.5, 3.0]] * 4
