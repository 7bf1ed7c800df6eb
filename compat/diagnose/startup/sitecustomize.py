"""Redirects `import apex` in every Python that starts with this folder on PYTHONPATH.

With AMPMIGRATE_EXTENSIONS=1, it redirects the legacy extensions too.
"""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load(spec: "ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _load_by_path(stem: str) -> ModuleType:
    name, path = f"_ampmigrate_{stem}", os.path.join(os.path.dirname(_FOLDER), f"{stem}.py")
    _load(importlib.util.spec_from_file_location(name, path))
    return sys.modules[name]


def _run_the_sitecustomize_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this = sys.modules.pop(__name__)
    hidden = importlib.util.find_spec(__name__)
    sys.modules[__name__] = this
    _load(hidden)


if __name__ == "sitecustomize":
    _load_by_path("redirect").redirect_apex()
    if os.environ.get("AMPMIGRATE_EXTENSIONS") == "1":
        _load_by_path("extensions").redirect_extensions()
    _run_the_sitecustomize_that_this_one_hides()
