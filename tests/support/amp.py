"""Small models and training steps for the tests of the shim."""

import torch
import torch.nn.functional as F
from torch import nn

from ampmigrate.compat import amp

HALF, FLOAT = torch.float16, torch.float32
LEVELS = ["O0", "O1", "O2", "O3"]
INF = float("inf")


def network():
    """The model of fixtures/oracle/checkpoints."""
    return nn.Sequential(
        nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4)
    )


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.125, momentum=0.5)


def initialized(level, make_model=network, make_optimizer=sgd, **options):
    model = make_model()
    return amp.initialize(model, make_optimizer(model), opt_level=level, verbosity=0, **options)


def batch():
    return torch.randn(16, 8, generator=torch.Generator().manual_seed(1))


def loss_of(model):
    return F.mse_loss(model(batch()), batch()[:, :4])


def backward(loss, optimizer, **options):
    with amp.scale_loss(loss, optimizer, **options) as scaled:
        scaled.backward()


def train(model, optimizer, steps=1):
    """Return the loss of each step."""
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_of(model)
        backward(loss, optimizer)
        optimizer.step()
        losses.append(loss.item())
    return losses


def compute_dtype(model):
    """The dtype that the first layer of `model` produces."""
    seen = []
    with model[0].register_forward_hook(lambda module, args, output: seen.append(output.dtype)):
        model(batch())
    return seen[0]


def weights(model):
    return torch.cat([param.detach().float().flatten() for param in model.parameters()])


def gradients(optimizer):
    return torch.cat([param.grad.float().flatten() for param in amp.master_params(optimizer)])


class Dot(nn.Module):
    """A loss whose gradient is its input. With small powers of two, float16 is exact."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1, 2))

    def forward(self, slope):
        product = F.linear(torch.full((1, 2), slope, dtype=self.weight.dtype), self.weight)
        self.ran_in = product.dtype
        return product.float().sum()
