"""Code that looks as if it could do with a shorter cast or fewer blocks, and cannot."""

import pytest

from tests.support.before_and_after import Trial

GRAPH = """
class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.links, self.has_loops = torch.eye(8), True

    def forward(self, x):
        links = self.links.to(x.device).to(x.dtype)
        if self.has_loops:
            links = links + self.links.to(x.dtype)
        return {}
"""


@pytest.mark.parametrize(
    "product", ['torch.einsum("vu,nu->nv", links, x)', 'torch.einsum("nu,mu->nm", x, x)[:, :8]']
)
def test_a_factor_that_is_itself_cast_lends_no_dtype(tmp_path, product):
    build = "self.layers = nn.Sequential(self.body, Graph())"
    forward = "return self.head(self.layers(x) / 4)"
    trial = Trial(tmp_path, top=GRAPH.format(product), build=build, forward=forward)
    assert trial.outcome == "native" and trial.agrees()
