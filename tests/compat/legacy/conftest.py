import pytest
import torch

from tests.compat.legacy.loops import DTYPES


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    """Each floating dtype. The half ones run under autocast, which must not reach the kernels."""
    half = request.param.itemsize == 2
    with torch.autocast("cpu", request.param if half else None, enabled=half):
        yield request.param
