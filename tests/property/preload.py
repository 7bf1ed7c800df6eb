"""Imported by the long run's fork server, so that thousands of forks need not repeat it."""

import gc
import importlib

for name in (
    "torch._dynamo",
    "torch.utils.serialization",
    "numpy",
    "ampmigrate.compat.amp",
    "ampmigrate.compat.diagnose.installing",
    "multiprocessing.popen_forkserver",
    "tests.support.running",
):
    importlib.import_module(name)
# A collection in a fork would copy every page that it visits.
gc.freeze()
