"""The shim under torch's DistributedDataParallel, in a group of one process."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from tests.support.amp import HALF, Dot, backward, initialized, weights


class Branches(nn.ModuleList):
    def __init__(self):
        super().__init__([Dot(), Dot(), Dot()])

    def forward(self, branch, slope):
        return self[branch](slope)


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group(
        "gloo", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("bucket_views", [False, True])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_accumulation_with_unused_parameters(level, bucket_views):
    model, optimizer = initialized(
        level,
        Branches,
        lambda model: torch.optim.SGD(model.parameters(), lr=0.125),
        max_loss_scale=4.0,
    )
    parallel = DistributedDataParallel(
        model, find_unused_parameters=True, gradient_as_bucket_view=bucket_views
    )
    for _ in range(2):
        optimizer.zero_grad()
        for branch, slope in [(0, 1.0), (1, 0.5), (0, 2.0)]:
            backward(parallel(branch, slope), optimizer)
        optimizer.step()
    assert weights(model).tolist() == [0.25, 0.25, 0.875, 0.875, 1, 1]
    assert model[0].ran_in == HALF
