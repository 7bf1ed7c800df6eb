"""Code that reads or sets the loss scale through `amp.state_dict()`."""

import pytest

from tests.support.before_and_after import Trial, losses

READ = "print(amp.state_dict()['loss_scaler0']['loss_scale'])"
SET = """\
state = amp.state_dict()
state['loss_scaler0']['loss_scale'] = 64.0
amp.load_state_dict(state)"""
SAVED = """\
torch.save({'amp': amp.state_dict()}, 'last.pt')
print(torch.load('last.pt')['amp']['loss_scaler0']['loss_scale'])"""
LISTED = "for each in amp.state_dict().values():\n    print(each['loss_scale'])"


@pytest.mark.parametrize(
    ("parts", "outcome", "scale"),
    [
        ({"after": READ}, "native", 65536),
        ({"each_epoch": SET, "after": READ}, "native", 64),
        ({"after": SAVED}, "shim", 65536),
        ({"after": LISTED}, "shim", 65536),
    ],
)
def test_it_sees_the_same_scale(parts, outcome, scale, tmp_path):
    trial = Trial(tmp_path, **parts)

    assert (trial.outcome, "AMP902" in trial.codes) == (outcome, False)
    assert trial.agrees() and scale in losses(trial.after)
