"""Two gloo processes on loopback, started once by `ampmigrate run torchrun`."""

import socket
import sys

import pytest
import torch
from torch.testing import assert_close

from tests.support.projects import FIXTURES
from tests.support.running import run_command

OVERFLOW_STEP = 4


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distributed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [
        "torchrun",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    env = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = run_command(folder, "run", *torchrun, FIXTURES / "distributed/train.py", env=env)
    assert done.returncode == 0, done.stderr
    return [torch.load(folder / f"rank{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize("variant", ["torch", "apex", "larc"])
@pytest.mark.parametrize("level", ["O1", "O2"])
def test_ranks_train_in_step_through_an_overflow_on_one(ranks, level, variant):
    first, second = (rank[level, variant] for rank in ranks)
    assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    for seen in (first, second):
        assert seen["dtype"] == "torch.float16"
        assert seen["losses"][-1] < seen["losses"][0] / 2
        weights = seen["weights"]
        assert [i for i in range(1, 16) if weights[i].equal(weights[i - 1])] == [OVERFLOW_STEP]
        assert seen["scales"] == [1024] * OVERFLOW_STEP + [512] * (16 - OVERFLOW_STEP)


def test_reduction_options(ranks):
    shared = {
        "mean": 1.5,
        "sum": 3,
        "predivided": 0.75,
        "float32": 1.5,
        "copy": 3,
        "accumulated": 3,
        "unused": [1.5, 1.5],
        "reducer": 1.5,
        "second backward": 3,
        "bypassed": [3, 3],
    }
    for local, rank in enumerate(ranks, start=1):
        unreduced = dict.fromkeys(["disabled", "flagged", "no_sync", "unwrapped"], local)
        assert rank["reductions"] == shared | unreduced


def test_whichever_parameters_a_backward_pass_reaches_are_reduced(ranks):
    for rank in ranks:
        for uses in rank["uses"]:
            assert len(uses) == 5
            for name, (reduced, expected) in uses.items():
                assert_close(reduced, expected, msg=name)


def test_sync_batchnorm_matches_batchnorm_on_the_whole_batch(ranks):
    for rank in ranks:
        assert len(rank["batchnorm"]) == 3
        for synced, expected in rank["batchnorm"]:
            assert_close(synced, expected)
