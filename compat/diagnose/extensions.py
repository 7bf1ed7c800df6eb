"""Resolves the imports of known compiled extensions to `ampmigrate.compat.legacy`.

`_C`, `_ext` and `dcn_v2` are common names, so each is judged by the files around it. Like
`redirect`, this file is loaded by path in every worker and imports nothing from its own package.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec

TYPE_CHECKING = False  # Importing typing would slow the start of every worker.
if TYPE_CHECKING:
    from collections.abc import Sequence
    from types import ModuleType

_MASKRCNN = "ampmigrate.compat.legacy.maskrcnn"
_DCN_EXTENSION = "ampmigrate.compat.legacy.dcn_v2_ext"
_DCN_MODULES = "ampmigrate.compat.legacy.dcn_v2"

_MASKRCNN_PACKAGE = "maskrcnn_benchmark"
_MASKRCNN_BINDINGS = (b'"nms"', b'"roi_align_forward"', b'"roi_pool_forward"')
_DCN_PACKAGE = "DCNv2"
_DCN_BINDINGS = (b"dcn_v2_forward", b"dcn_v2_backward")


def redirect_extensions() -> None:
    # By name, since the copy of this module that was loaded by path has a class of its own.
    if not any(type(finder).__name__ == ExtensionRedirect.__name__ for finder in sys.meta_path):
        sys.meta_path.insert(0, ExtensionRedirect())


def stand_in_for(name: str, path: Sequence[str] | None) -> str | None:
    """The module that replaces `name`, whose parent package lies in the folders `path`."""
    parent, _, last = name.rpartition(".")
    if last == "_C" and _is_maskrcnn(parent, path or ()):
        return _MASKRCNN
    if last == "_ext" and _is_dcn_extension(name, path):
        return _DCN_EXTENSION
    # A project's own dcn_v2.py may have been edited, so it stays, and runs on the `_ext` stand-in.
    in_usual_place = not parent or parent.rpartition(".")[2] == _DCN_PACKAGE
    if last == "dcn_v2" and in_usual_place and _find_elsewhere(name, path) is None:
        return _DCN_MODULES
    return None


class ExtensionRedirect:
    """A finder and loader for the stand-ins, and for their packages where those are missing."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: object = None
    ) -> ModuleSpec | None:
        stand_in = stand_in_for(name, path)
        if stand_in is None and not _is_missing_package(name, path):
            _explain_if_inside_a_placeholder(name)
            return None
        # A child process may belong to another environment.
        if importlib.util.find_spec("ampmigrate") is None:
            return None
        return ModuleSpec(name, self, loader_state=stand_in, is_package=stand_in is None)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        if stand_in := module.__spec__.loader_state:
            sys.modules[module.__name__] = importlib.import_module(stand_in)
        elif module.__name__ != _MASKRCNN_PACKAGE:
            # Some builds of DCNv2 offer the modules from the package itself.
            modules = importlib.import_module(_DCN_MODULES)
            vars(module).update({name: getattr(modules, name) for name in modules.__all__})


def _is_maskrcnn(package: str, folders: Sequence[str]) -> bool:
    """Forks are known by their C++ bindings. detectron2, torchvision and torch have others."""
    for folder in folders:
        sources = os.path.join(folder, "csrc")
        if package == _MASKRCNN_PACKAGE or _holds(_MASKRCNN_BINDINGS, sources, "vision.cpp"):
            return _measures_boxes_inclusively(package, os.path.join(sources, "cpu", "nms_cpu.cpp"))
    return package == _MASKRCNN_PACKAGE


def _measures_boxes_inclusively(package: str, nms_source: str) -> bool:
    """A fork that dropped the `+ 1` keeps the signatures, so nothing else would show the change."""
    source = b"".join(_read(nms_source).split())
    if not source or b"+1)" in source:
        return True
    import warnings

    warnings.warn(
        f"{package}._C gets no stand-in: {nms_source} does not measure a box as x2 - x1 + 1, "
        "so this fork's kernels differ from maskrcnn-benchmark's.",
        stacklevel=2,
    )
    return False


def _is_dcn_extension(name: str, path: Sequence[str] | None) -> bool:
    found = _find_elsewhere(name, path)
    if found is not None:
        origin = found.origin or ""
        return origin.endswith(tuple(EXTENSION_SUFFIXES)) and _holds(_DCN_BINDINGS, origin)
    return path is None or any(_holds(_DCN_BINDINGS, at, "src", "vision.cpp") for at in path)


def _is_missing_package(name: str, path: Sequence[str] | None) -> bool:
    return name in (_MASKRCNN_PACKAGE, _DCN_PACKAGE) and _find_elsewhere(name, path) is None


def _explain_if_inside_a_placeholder(name: str) -> None:
    package, _, rest = name.partition(".")
    if package == _MASKRCNN_PACKAGE and rest:
        loader = getattr(sys.modules.get(package), "__loader__", None)
        if type(loader).__name__ == ExtensionRedirect.__name__:
            raise ModuleNotFoundError(
                f"No module named {name!r}. ampmigrate stands in for {package}._C only: "
                f"put the folder that holds {package} on PYTHONPATH.",
                name=package,
            )


def _find_elsewhere(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """What the import would find without us."""
    for finder in sys.meta_path:
        if type(finder).__name__ != ExtensionRedirect.__name__ and hasattr(finder, "find_spec"):
            spec = finder.find_spec(name, path)
            if spec is not None:
                return None if _is_empty_folder(spec) else spec
    return None


def _is_empty_folder(spec: ModuleSpec) -> bool:
    """As a git submodule is before it is checked out."""
    folders = spec.submodule_search_locations
    if spec.origin is not None or not folders:
        return False
    return all(os.path.isdir(folder) and not os.listdir(folder) for folder in folders)


def _holds(words: Sequence[bytes], *path: str) -> bool:
    content = _read(os.path.join(*path))
    return all(word in content for word in words)


def _read(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""
