"""Which names stand for compiled extensions, and which of their kernels the code uses."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..python import values as v
from ..python.bindings import assigned_value, reaching, sole_value
from ..python.flow import Flow
from ..python.modules import Module, bound_name, module_of
from ..python.syntax import argument, constant, dotted, last_name, parent, root_name
from .builds import LOADERS, Builds, imported_name, library_names
from .compiled_imports import COMPILED_NAME, LIBRARIES
from .families import EXTENSIONS

_C_LOADERS = re.compile(r"ctypes\.(CDLL|PyDLL|cdll\.LoadLibrary)|numpy\.ctypeslib\.load_library")
_IMPORTERS = ("importlib.import_module", "builtins.__import__")
_COMPILED_WORD = re.compile(rb"_(C|ext|backend|cuda|cpp|cpu|gpu)\b")
_COMPILED_IMPORT = re.compile(r"(import|from)[ (][\w., ]*" + _COMPILED_WORD.pattern.decode())


@dataclass(frozen=True)
class Use:
    """`_C.nms`, or `nms` after `from ._C import nms`."""

    node: ast.expr
    extension: str
    """Its dotted name, as far as the code shows it."""
    kernel: str
    binding: ast.AST
    """The import, or the target that `load` is assigned to."""
    build: ast.Call | None = None
    """The call of `load`, or of `CUDAExtension` in a setup.py."""
    is_python: bool = False
    """Whether a Python module of the project answers to the extension's name."""
    takes_pointers: bool = False
    """Whether it is a C library, called through ctypes."""

    @property
    def looks_compiled(self) -> bool:
        is_known = any(family.is_named(self.extension) for family in EXTENSIONS)
        return is_known or bool(
            self.build or COMPILED_NAME.search(self.extension.rpartition(".")[2])
        )


class Extensions:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self.project = flow.project
        self.builds = Builds(flow.project)

    def use(self, node: ast.expr, through: ast.AST | None = None) -> Use | None:
        """The member of a module that the expression names, unless a library provides it.

        Where the module's name has several bindings, `through` picks one.
        """
        node = sole_value(node)
        root, path = root_name(node), dotted(node)
        if root is None or path is None:
            return None
        bindings = [through] if through in reaching(root) and through else reaching(root)
        if isinstance(node, ast.Attribute) and not isinstance(through, ast.alias):
            own = self.load_in(through) if through and node.value is root else None
            if load := own or self._load(node.value):
                name = constant(argument(load, 0, "name"))
                name = name if isinstance(name, str) else root.id
                return Use(node, name, node.attr, next(iter(bindings), root), load)
        aliases = [b for b in bindings if isinstance(b, ast.alias)]
        for alias in aliases or self._star_imports(root):
            full = ".".join([imported_name(alias).replace("*", root.id), *path.split(".")[1:]])
            extension, _, kernel = full.rpartition(".")
            is_own_op = extension.startswith("torch.ops.") and not extension.endswith(
                (".aten", ".torchvision")
            )
            if extension and (is_own_op or full.partition(".")[0] not in LIBRARIES):
                others = [x for x in self.flow.values(node) if not isinstance(x, v.External)]
                is_python = bool(others) and not self._is_loaded_or_missing(alias, root)
                build = self._build_of(extension, node)
                return Use(node, extension, kernel, alias, build, is_python)
        return None

    def indirect_uses(self, node: ast.expr) -> Iterator[Use]:
        """As `use`, where the kernel or its module is re-exported, chosen or loaded at run time."""
        for value in self.flow.values(node):
            if isinstance(value, v.External):
                extension, _, kernel = value.name.rpartition(".")
                yield from self._named(node, extension, kernel)
            elif isinstance(value, v.Member) and isinstance(value.base, v.Returned):
                load, kernel = value.base.call, str(value.key)
                loaders, name = self.flow.externals(load.func), constant(argument(load, 0, "name"))
                if any(map(_C_LOADERS.fullmatch, loaders)):
                    yield Use(node, "", kernel, load, takes_pointers=True)
                elif set(loaders) & {*LOADERS}:
                    yield Use(node, name if isinstance(name, str) else "", kernel, load, load)
                elif set(loaders) & {*_IMPORTERS} and isinstance(name, str):
                    is_python = self.project.locate(module_of(load).path, name) is not None
                    yield from () if is_python else self._named(node, name, kernel)

    def _named(self, node: ast.expr, extension: str, kernel: str) -> Iterator[Use]:
        if extension.partition(".")[0] not in {*LIBRARIES, "builtins", ""}:
            yield Use(node, extension, kernel, node, self._build_of(extension, node))

    def importers(self) -> list[Module]:
        """The files that may hold an extension, found without parsing the others."""
        built = (b.name.rpartition(".")[2] for b in self.builds.all if b.path in self._torch_builds)
        words = ("cpp_extension", "ctypes", *built)
        tree = self.project.tree
        paths = [path for word in words for path in self.project.files_with(word)]
        likely = (path for path in tree.files if _COMPILED_WORD.search(tree.searchable(path)))
        paths += [path for path in likely if _COMPILED_IMPORT.search(self.project.text(path))]
        return list(filter(None, map(self.project.module, dict.fromkeys(paths))))

    def _star_imports(self, name: ast.Name) -> list[ast.alias]:
        """`from ._C import *`, for a name that nothing else explains."""
        stars = module_of(name).star_imports
        compiled = [s for s in stars if COMPILED_NAME.search((s.module or "").rpartition(".")[2])]
        if not compiled or reaching(name) or self.flow.values(name):
            return []
        is_kernel = any(name.id in family.kernels for family in EXTENSIONS)
        return [compiled[0].names[0]] if len(stars) == 1 or is_kernel else []

    def _load(self, expression: ast.expr) -> ast.Call | None:
        if not self.project.files_with("cpp_extension"):
            return None
        calls = (x.call for x in self.flow.values(expression) if isinstance(x, v.Returned))
        return next((c for c in calls if set(self.flow.externals(c.func)) & {*LOADERS}), None)

    def _is_loaded_or_missing(self, alias: ast.alias, name: ast.Name) -> bool:
        """The import is of no Python module, and otherwise the name is `load`ed or is None."""
        others = [b for b in reaching(name) if not isinstance(b, ast.alias)]
        return (
            bool(others)
            and all(self.load_in(b) or constant(assigned_value(b)) is None for b in others)
            and all(isinstance(x, v.External) for x in self.flow.bound(alias))
        )

    def load_in(self, binding: ast.AST) -> ast.Call | None:
        """The call of `load` that is assigned to this variable alone."""
        above = parent(binding)
        if isinstance(above, ast.Assign) and above.targets == [binding]:
            call = above.value
            if isinstance(call, ast.Call) and library_names(call.func) & {*LOADERS}:
                return call
        return None

    def _build_of(self, extension: str, node: ast.expr) -> ast.Call | None:
        """Cython's modules take no tensors."""
        build = self.builds.of(extension, module_of(node).path)
        return build.call if build and build.path in self._torch_builds else None

    @cached_property
    def cython_modules(self) -> set[str]:
        """Their last names. They take NumPy's arrays, unless their source mentions torch."""
        tree = self.project.tree
        paths = (path for path in tree.other_files if path.suffix == ".pyx")
        return {path.stem for path in paths if b"torch" not in tree.searchable(path)}

    @cached_property
    def _torch_builds(self) -> set[Path]:
        words = ("CUDAExtension", "CppExtension")
        return {path for word in words for path in self.project.files_with(word)}


def reads_of(module: Module, binding: ast.AST) -> list[ast.Name]:
    name = bound_name(binding) if isinstance(binding, ast.alias) else last_name(binding)
    if name == "*":
        return [n for names in module.names.values() for n in names if not reaching(n)]
    names = module.names.get(name, ())
    return [n for n in names if isinstance(n.ctx, ast.Load) and binding in reaching(n)]
