"""Redirects `import apex` in every Python that starts with this folder on PYTHONPATH."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec

_FOLDER = os.path.dirname(os.path.abspath(__file__))


def _load(spec: "ModuleSpec | None") -> None:
    if spec is not None and spec.loader is not None:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _redirect_apex() -> None:
    name, path = "_ampmigrate_redirect", os.path.join(os.path.dirname(_FOLDER), "redirect.py")
    _load(importlib.util.spec_from_file_location(name, path))
    sys.modules[name].redirect_apex()


def _run_the_sitecustomize_that_this_one_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _FOLDER]
    this = sys.modules.pop(__name__)
    hidden = importlib.util.find_spec(__name__)
    sys.modules[__name__] = this
    _load(hidden)


if __name__ == "sitecustomize":
    _redirect_apex()
    _run_the_sitecustomize_that_this_one_hides()
