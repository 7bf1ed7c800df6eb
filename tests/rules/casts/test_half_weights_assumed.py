"""Code at O2 that the casts for fp32 weights must not break, or break unreported."""

import pytest

from tests.support.before_and_after import Trial


@pytest.mark.parametrize("fill", ["fill", "fill + 1"])
def test_a_number_that_forward_is_given_is_not_cast(fill, tmp_path):
    top = f"""
class Padder(nn.Module):
    def forward(self, h, fill=None):
        scores, order = torch.topk(h, 2)
        order[scores < 0] = {fill}
        out = h.clone()
        out[h < 0] = {fill}
        return out + order.sum() * 0
"""
    forward = "return self.head(self.pad(self.body(x), fill=len(sys.argv)))"
    trial = Trial(tmp_path, top=top, build="self.pad = Padder()", forward=forward, level="O2")

    assert trial.outcome == "native"
    assert trial.agrees()


@pytest.mark.parametrize(("level", "is_noted"), [("O2", True), ("O1", False)])
def test_a_half_copy_of_a_weight_gets_a_note(level, is_noted, tmp_path):
    trial = Trial(tmp_path, build="self.start = self.body.weight.detach().half()", level=level)

    assert ("AMP223" in trial.codes) == is_noted
