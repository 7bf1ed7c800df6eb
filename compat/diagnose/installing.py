"""`ampmigrate.compat.install()`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from .redirect import SHIM, redirect_apex

_STARTUP_FOLDER = str(Path(__file__).with_name("startup"))


def install() -> None:
    """Make `import apex` give the shim, here and in Python processes started from now on."""
    imported = sys.modules.get("apex")
    if imported is not None and imported.__name__ != SHIM:
        raise RuntimeError(
            f"{imported!r} is already imported. Call {SHIM}.install() before `import apex`."
        )
    redirect_apex()
    inherited = os.environ.get("PYTHONPATH", "")
    if _STARTUP_FOLDER not in inherited.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP_FOLDER, inherited]))
