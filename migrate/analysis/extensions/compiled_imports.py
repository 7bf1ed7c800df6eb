"""Every place where a project imports, or builds and loads, a compiled extension."""

import ast
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..project.index import Project, imported_names
from ..python.memo import memoized
from ..python.modules import Module, module_of
from ..python.syntax import ancestors, argument, constant, find, statement_of
from .builds import LOADERS, Builds, bound_functions, library_names
from .families import EXTENSIONS, PACKAGES, Family

COMPILED_NAME = re.compile(r"^_(C|ext|backend)$|^C_|_(C|cuda|cpp|cpu|gpu|ext|kernels?)$", re.I)
LIBRARIES = frozenset({"torch", "torchvision", "apex", "amp_C", "ampmigrate", "numpy", "scipy"})
_NOT_OURS = LIBRARIES | sys.stdlib_module_names | {"apex_C", "fused_layer_norm_cuda"}
# Outside the project a name is all there is to go by, so it has to be plainer.
_COMPILED_OUTSIDE = re.compile(r"\w+_(C|cuda|CUDA)|(\w+\.)?_(C|ext)")
_MOVES_TENSORS = re.compile(r"(^|_)(to|use|is|has|on)_(cuda|cpu|gpu)$")
_CFFI = "ffi"  # What every module has that cffi built, as `torch.utils.ffi` did.
_FROM = re.compile(rb"from [\w.]+")
_IMPORT = re.compile(rb"import\b(?: *\([^)]*\)|(?:\\\r?\n|[^\n])*)")
_LOADS = re.compile(rb"cpp_extension|load_library|import_module")


@dataclass(frozen=True)
class CompiledImport:
    node: ast.alias | ast.Call
    name: str
    build: ast.Call | None
    is_own: bool
    """Whether it belongs to the project, and not to an installed package."""

    @property
    def path(self) -> Path:
        return module_of(self.node).path

    @property
    def is_optional(self) -> bool:
        """Whether the code goes on if it fails."""
        statement = statement_of(self.node)
        return any(
            isinstance(above, ast.Try)
            and any(each in above.body for each in (statement, *ancestors(statement)))
            and any(not find(ast.Raise, *handler.body) for handler in above.handlers)
            for above in ancestors(statement)
        )


class CompiledImports:
    def __init__(self, project: Project) -> None:
        self.project = project
        self.builds = Builds(project)
        self._files = frozenset(project.tree.files)

    def in_file(self, path: Path) -> list[CompiledImport]:
        """The file is parsed only if its text shows one."""
        code = self.project.tree.searchable(path)
        words = re.findall(rb"\w+", b" ".join(_FROM.findall(code) + _IMPORT.findall(code)))
        may_import = any(self._is_telling(word.decode()) for word in set(words)) and any(
            self._compiled(path, level, parts)
            for level, parts in imported_names(self.project.text(path))
        )
        may_load = _LOADS.search(code) and re.search(
            r"cpp_extension|ops\.load_library|import_module\(['\"][\w.]*_(C|ext|cuda)['\"]",
            self.project.text(path),
        )
        module = self.project.module(path) if may_import or may_load else None
        return [*self._imports(module), *self._loads(module)] if module else []

    def sources(self, found: CompiledImport) -> dict[Path, str]:
        return self.builds.sources(found.name, found.path, found.build) if found.is_own else {}

    def family(self, found: CompiledImport) -> Family | None:
        """By its name and its sources. `--extensions` also checks the calls."""
        sources = self.sources(found)
        bound = bound_functions(sources)
        likely = (
            family
            for family in [*EXTENSIONS, *PACKAGES]
            if family.is_shown_by(bound) or (not bound and family.is_named(found.name))
        )
        return next((family for family in likely if not family.change_in(sources)), None)

    def is_needed(self, found: CompiledImport) -> bool:
        """Forks keep files that nothing loads, such as maskrcnn-benchmark's `_utils.py`."""
        project, stem = self.project, found.path.stem
        texts = (project.text(path) for path in project.files_with(stem))
        return not found.is_optional and bool(
            stem == "__init__"
            or project.importers(found.path)
            or project.is_script(module_of(found.node))
            or any(parts[0] == stem for text in texts for _, parts in imported_names(text))
        )

    def _imports(self, module: Module) -> Iterator[CompiledImport]:
        for statement in module.imports:
            source, level = getattr(statement, "module", None), getattr(statement, "level", 0)
            found: dict[str, CompiledImport] = {}
            for alias in statement.names:
                parts = f"{source or ''}.{alias.name}".split(".")
                if compiled := self._compiled(module.path, level, parts):
                    found.setdefault(compiled[0], self._found(alias, *compiled))
            yield from found.values()

    def _loads(self, module: Module) -> Iterator[CompiledImport]:
        for call in (call for scope in module.scopes for call in scope.calls):
            callees, name = library_names(call.func), constant(argument(call, 0, "name"))
            if callees & {*LOADERS}:
                yield CompiledImport(call, name if isinstance(name, str) else "", call, True)
            elif "torch.ops.load_library" in callees:
                yield CompiledImport(call, "", None, False)
            elif "importlib.import_module" in callees and isinstance(name, str):
                bare = name.lstrip(".")
                if compiled := self._compiled(module.path, len(name) - len(bare), bare.split(".")):
                    yield self._found(call, *compiled)

    def _found(self, node: ast.alias | ast.Call, name: str, is_own: bool) -> CompiledImport:
        importer = module_of(node).path
        build = self.builds.of(name, importer)
        has_sources = "." not in name and bool(self.builds.sources(name, importer, None))
        return CompiledImport(node, name, build.call if build else None, is_own or has_sources)

    @cached_property
    def _stems(self) -> set[str]:
        """The last names of the modules that are built, or were."""
        others = self.project.tree.other_files
        files = (path.name for path in others if path.suffix in (".so", ".pyd", ".pyx"))
        built = (build.name.rpartition(".")[2] for build in self.builds.all)
        return {*(name.partition(".")[0] for name in files), *built}

    @memoized
    def _is_telling(self, word: str) -> bool:
        is_likely = bool(COMPILED_NAME.search(word)) and not _MOVES_TENSORS.search(word)
        return is_likely or word in self._stems or word == _CFFI or _is_known(word)

    def _compiled(self, importer: Path, level: int, parts: list[str]) -> tuple[str, bool] | None:
        """The extension on the way to this name, and whether it is the project's own."""
        parts = [part for part in parts if part and part != "*"]
        if not parts or (not level and parts[0] in _NOT_OURS):
            return None
        package = self.project.locate(importer, "", level) if level else None
        prefix = [package.name] if package else []
        for count, part in enumerate(parts, 1):
            name = ".".join(prefix + parts[:count])
            here = self.project.locate(importer, ".".join(parts[:count]), level)
            build = self.builds.of(name, importer)
            is_top_level_build = not package and build is not None and build.name == name
            if here and here.with_name(f"{part}.py") in self._files:
                return None
            if here and not (is_top_level_build and len(parts) == 1):
                package = here
            elif package and (
                parts[count:] == [_CFFI] or (self._is_telling(part) and part != _CFFI)
            ):
                return None if self._binds(package, part, importer) else (name, True)
            elif package:
                # An in-place build also makes the folders on the way to its module.
                if not self._stems.intersection(parts[count:-1]):
                    return None
                package = package / part
            elif part == "dcn_v2" and any(path.name == "dcn_v2.py" for path in self._files):
                return None  # The project's own copy, which its setup.py installs.
            elif is_top_level_build or (part in self._stems and not build and count == 1):
                return name, True
            elif _is_known(name) or _COMPILED_OUTSIDE.fullmatch(name):
                return name, False
        return None

    def _binds(self, package: Path, name: str, importer: Path) -> bool:
        """Whether `from package import name` may find it in the package's `__init__`."""
        start = package / "__init__.py"
        module = self.project.module(start) if start != importer else None
        if module is None:
            return False
        is_plain = name in self._stems or name == "_C" or _is_known(name)
        return name in module.scope.bindings or (bool(module.star_imports) and not is_plain)


def _is_known(name: str) -> bool:
    return any(family.is_named(name) for family in [*EXTENSIONS, *PACKAGES])
