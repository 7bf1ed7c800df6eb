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


BEST = "x.argmax(1, keepdim=True)"
WRITES = {
    "setting": f"out = torch.zeros_like(h).scatter_(1, {BEST}, self.share)",
    "computed": f"out = h.scatter(1, {BEST}, 1 - self.share)",
    "converted": f'out = h.scatter(1, {BEST}, float("-inf")).exp()',
    "smaller": "out = h.clone()\nout[h < -3] = min(h.min(), -99)\nout = out.exp()",
    "either": "out = h.clone()\nfill = h.min() if len(x) > 99 else 0\nout[h < -3] = fill",
    "share": "out = torch.lerp(h, x, self.share)",
    "shares": "h = self.body(x)\nout = h.lerp(x, self.head.weight[0].sigmoid())",
    "tensor": f"out = h.scatter(1, {BEST}, self.body(x)[:, :1])",
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_a_number_that_is_written_into_a_tensor_gets_no_cast(tmp_path, write):
    forward = f"h = self.body(x).log_softmax(-1)\n{write}\nreturn self.head(out / 4)"
    trial = Trial(tmp_path, level="O2", build="self.share = 0.9", forward=forward)
    assert trial.outcome == "native" and trial.agrees()


HIDDEN = """
class Factored(nn.Module):
    def __init__(self):
        super().__init__()
        self.right = nn.Parameter(torch.eye(8))

    @property
    def weight(self):
        return self.left @ self.right
"""


@pytest.mark.parametrize(
    "between", ["b = self.low.weight", "b, _ = map(torch.matmul, (h, h), (right, right))"]
)
def test_a_hidden_product_does_not_join_an_fp32_block(tmp_path, between):
    product = 'torch.einsum("ni,nj->ni", x.float(), x.float())'
    forward = (
        "h = self.low.left = self.body(x)\nright = self.low.right\n"
        f"a = {product}\n{between}\nc = {product}\nreturn self.head(b + a * c / 100)"
    )
    trial = Trial(tmp_path, top=HIDDEN, build="self.low = Factored()", forward=forward)
    assert trial.outcome == "native" and trial.agrees()


BATCH = """
class Batch:
    def __init__(self, data):
        self.data = data

table = nn.Embedding(8, 8).cuda()

def mix(batch):
    return table(batch.data["ids"]) + (batch.data["states"] * 900).var(dim=0) / 900**2
"""


def test_indices_in_a_batch_say_nothing_of_its_other_items(tmp_path):
    forward = 'h = self.body(x)\nreturn self.head(mix(Batch({"ids": h.argmax(1), "states": h})))'
    trial = Trial(tmp_path, top=BATCH, forward=forward)
    assert trial.outcome == "native" and trial.agrees()


COUNTS = """
import numpy as np

def weigh(counts):
    np.bincount(counts.cpu().numpy())
    return torch.sigmoid(counts)
"""


@pytest.mark.parametrize("counts", ["x.argmax(1)", "(x > 0).sum(1)", "(x > 0).cumsum(1)[:, 3]"])
def test_a_sum_and_the_operand_of_a_sigmoid_may_hold_integers(tmp_path, counts):
    forward = (
        f'h = self.body(x)\nout = {{"counts": {counts}, "states": h}}\n'
        'return self.head(h) * weigh(out["counts"])[:, None]'
    )
    trial = Trial(tmp_path, top=COUNTS, forward=forward)
    assert trial.outcome == "native" and trial.agrees()


def test_a_factor_follows_a_peer_that_was_given_its_dtype(tmp_path):
    graph = GRAPH.replace("self.links.to(x.device).to(x.dtype)", "self.links.to(x)")
    graph = graph.replace("self.links.to(x.dtype)", "1")
    top = graph.format('torch.einsum("vu,nu->nv", links, x) + F.normalize(x).mean()')
    build = "self.layers = nn.Sequential(self.body, Graph())"
    forward = 'h = self.head(self.layers(x) / 8)\nreturn torch.einsum("ni,nj->ni", h, h)'
    trial = Trial(tmp_path, top=top, build=build, forward=forward)
    assert trial.outcome == "native" and trial.agrees()


def test_a_row_of_a_weight_is_cast_when_it_is_written(tmp_path):
    build = "self.tokens = nn.Parameter(torch.ones(2, 8))"
    forward = "out = self.body(x).clone()\nout[x[:, 0] > 0] = self.tokens[0]\nreturn self.head(out)"
    trial = Trial(tmp_path, level="O2", build=build, forward=forward)
    assert trial.outcome == "native" and trial.agrees()
