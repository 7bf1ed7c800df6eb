import pytest
import torch

from ampmigrate.compat import amp
from ampmigrate.compat.amp import _o1, _optimizer


@pytest.fixture(autouse=True)
def fresh_amp():
    """The shim's state is process-wide, so put it back after each test."""
    torch.manual_seed(0)
    yield
    _o1.switch_off()
    _o1._queued.clear()
    _optimizer._warn_about_eps.cache_clear()
    vars(amp._amp_state).clear()
    amp._amp_state.__init__()
