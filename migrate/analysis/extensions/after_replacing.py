"""Which compiled imports a rewrite has replaced, which remain, and which builds it made idle."""

from pathlib import Path

from ..project.index import Project
from .builds import Build, bound_functions
from .compiled_imports import CompiledImport, CompiledImports
from .families import EXTENSIONS, PACKAGES, Family


class AfterReplacing:
    def __init__(self, project: Project, texts: dict[Path, str]) -> None:
        self.before = CompiledImports(project)
        found = {path: self.before.in_file(path) for path in project.tree.files}
        self.after = CompiledImports(project.after(texts))
        # Both are in the files as they were, which is where findings point.
        self.remaining: list[CompiledImport] = []
        self.replaced: list[CompiledImport] = []
        for path, old in found.items():
            new = self.after.in_file(path) if old and path in texts else old
            left = {each.name for each in new}
            for each in old:
                (self.remaining if each.name in left else self.replaced).append(each)

    def idle_builds(self) -> list[Build]:
        return list(filter(self._is_idle, self.before.builds.all))

    def idle_packages(self) -> list[Family]:
        """Installed packages whose every import now goes to a stand-in."""
        return [
            family
            for family in PACKAGES
            if any(family.is_named(each.name) for each in self.replaced)
            and not any(family.is_named(each.name) for each in self.remaining)
        ]

    def _is_idle(self, build: Build) -> bool:
        """Only if a stand-in took its place: a library may build an extension for its users."""
        stem, project = build.name.rpartition(".")[2], self.before.project
        if (
            not stem
            or project.unseen
            or any(stem.encode() in project.tree.searchable(path) for path in project.unparsed)
            or any(
                each.build is build.call or (not each.build and each.name.endswith(stem))
                for each in self.remaining
            )
        ):
            return False
        if any(each.build is build.call for each in self.replaced):
            return True
        # An earlier run may have replaced the imports.
        bound = bound_functions(self.before.builds.sources(build.name, build.path, build.call))
        stand_ins = [f"legacy import {f.name}".encode() for f in EXTENSIONS if f.is_shown_by(bound)]
        codes = map(project.tree.searchable, project.tree.files if stand_ins else ())
        return any(stand_in in code for code in codes for stand_in in stand_ins)
