"""Where autocast is turned off, nothing widens half-precision operands but our casts."""

import pytest

from tests.support.before_and_after import Trial, losses

ATTENTION = """
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.feature = lambda x: F.elu(x) + 1

    def forward(self, q, k):
        q, k = self.feature(q), self.feature(k)
        total = {total}
        assert total.dtype == torch.float32 and total.isfinite().all()
        return q + 1 / total

class Layer(nn.Module):
    def __init__(self, attention):
        super().__init__()
        self.attention = attention

    def forward(self, x):
        return self.attention(x, x.abs() + 20000)
"""
TOTALS = {
    "product": 'torch.einsum("nd,md->d", k, k)',
    "of a sum": 'torch.einsum("nd,d->nd", q, k.sum(dim=0))',
    "of a power": 'torch.einsum("nd,nd->nd", q, k**2)',
}


@pytest.mark.parametrize("total", TOTALS.values(), ids=TOTALS)
def test_a_product_with_autocast_off_does_not_overflow(tmp_path, total):
    trial = Trial(
        tmp_path,
        top=ATTENTION.format(total=total),
        build="self.layer = Layer(Attention())",
        forward="return self.head(self.layer(self.body(x)))",
    )
    assert trial.outcome == "native" and "AMP005" in trial.codes
    assert len(losses(trial.after)) == 8


@pytest.mark.parametrize("chance", ["torch.sigmoid(x)", "F.softmax(x, dim=1)"])
def test_binary_cross_entropy_in_a_helper_gets_fp32(tmp_path, chance):
    helper = (
        "def bce(x, y):\n    criterion = nn.BCELoss()\n"
        f"    loss = criterion({chance}, y)\n"
        "    assert loss.dtype == torch.float32\n    return loss"
    )
    forward = "x = self.head(self.body(x))\nreturn x + bce(x, torch.ones(16, 4).cuda())"
    trial = Trial(tmp_path, top=helper, forward=forward)
    assert trial.outcome == "native" and len(losses(trial.after)) == 8
