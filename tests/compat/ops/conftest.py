import ctypes

import pytest
import torch

from ampmigrate.compat import ops
from ampmigrate.compat.ops._backends import cpp

LIBRARIES = {path.name.partition(".")[0]: path for path in cpp.usable_libraries()}


@pytest.fixture(params=["reference", *LIBRARIES])
def cpu_backend(request, monkeypatch):
    """Runs a test on the reference, and on each build of the C++ that this CPU can run."""
    if request.param == "reference":
        monkeypatch.setenv("AMPMIGRATE_BACKEND", "reference")
    else:
        library = ctypes.CDLL(str(LIBRARIES[request.param]))
        monkeypatch.setattr(cpp, "_library", lambda: library)
    assert ops.backend() == ("reference" if request.param == "reference" else "cpp")


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
