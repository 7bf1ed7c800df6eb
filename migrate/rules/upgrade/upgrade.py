"""What the rules of `--upgrade` share."""

import ast
import re
from collections.abc import Iterator
from typing import TypeVar

from ... import codes
from ...analysis.project.skipping import is_skipped
from ...analysis.python import values as v
from ...analysis.python.flow import Flow
from ...analysis.python.modules import Module, bound_name, module_of, scope_of
from ...analysis.python.syntax import ancestors, call_of, parent, start
from ...analysis.upgrade.library_names import LibraryNames
from ...analysis.upgrade.old_versions import OldVersions
from ...analysis.upgrade.origins import Origins
from ...analysis.upgrade.table import table
from ...analysis.upgrade.tensor_kinds import TensorKinds
from ...codes import Code
from ...edits import Part
from ...edits.imports import leading_imports
from ...sources.nodes import walk
from ..plan import Plan
from ..shared_functions import renamed_lines
from ..spelling import fresh_name

_Node = TypeVar("_Node", bound=ast.AST)


class Upgrade:
    def __init__(self, flow: Flow) -> None:
        self.project = flow.project
        self.flow = flow
        self.names = LibraryNames(self.flow)
        self.origins = Origins(self.flow)
        self.kinds = TensorKinds(self.names, self.origins)
        self.table = table()
        self._defined: dict[Module, dict[str, str]] = {}
        self.plan = Plan()
        self.edits = self.plan.edits
        self.old_versions = OldVersions(self.names)

    def may_edit(self, node: ast.AST) -> bool:
        return self.project.tree.is_target(module_of(node).path) and not is_skipped(node)

    def concerns(self, node: ast.AST) -> bool:
        """Whether the code is ours to change, and can run on today's versions."""
        return self.may_edit(node) and not self.old_versions.is_guarded(node)

    def edited(self, node: ast.AST, message: str, code: Code = codes.UPGRADED) -> None:
        self.plan.report(code, "native", node, message)

    def by_hand(self, node: ast.AST, message: str) -> None:
        self.plan.report(codes.UPGRADE_BY_HAND, "manual", node, message)

    def search(self, word: str, pattern: str = "") -> list[Module]:
        """As `Project.search`, but parses only files that may be changed."""
        regex, project = re.compile(pattern.replace("{}", word)), self.project
        paths = filter(project.tree.is_target, project.files_with(word))
        return [m for p in paths if regex.search(project.text(p)) and (m := project.module(p))]

    def nodes(self, kind: type[_Node], word: str, pattern: str) -> list[_Node]:
        trees = (module.tree for module in self.search(word, pattern))
        return [node for tree in trees for node in walk(tree) if isinstance(node, kind)]

    def method_calls(
        self, name: str, pattern: str = "", unless_defined: bool = False, of_libraries: bool = False
    ) -> Iterator[tuple[ast.Call, ast.Attribute]]:
        """`x.name(...)`, in files whose text also has the pattern."""
        if unless_defined and self.project.search(name, r"def {}\("):
            return
        for module in self.search(name, pattern or r"\.{}\("):
            for method in module.attributes.get(name, []):
                call = call_of(method)
                if call and (of_libraries or not self.names.of(method)) and self.concerns(call):
                    yield call, method

    def is_class(self, node: ast.AST, kind: ast.ClassDef) -> bool:
        return v.Class(kind) in self.flow.values(node)

    def operand(self, node: ast.expr) -> tuple[Part, ...]:
        is_atom = isinstance(
            node, ast.Name | ast.Attribute | ast.Subscript | ast.Call | ast.Constant
        )
        return (node,) if is_atom else ("(", node, ")")

    def define(
        self, source: str, name: str, at: ast.AST, wanted: str | None = None, hint: str = ""
    ) -> str:
        """Copies a definition, which follows its imports in `source`. Returns its new name."""
        *imports, definition = ast.parse(source).body
        module = module_of(at)
        known = self._defined.setdefault(module, {})
        if not wanted and source not in known:
            known[source] = fresh_name(
                ["_" + (hint or name).lstrip("_")], module.scopes, known.values()
            )
        new = wanted or known[source]
        text = "\n".join(source.splitlines()[definition.lineno - 1 :])
        # It goes below the imports at the top, so it can use only those.
        top = leading_imports(module.tree.body)
        below = [s for s in module.tree.body if not top or start(s) > start(top[-1])]
        text = self.respelled(text, imports, (below or module.tree.body)[0])
        self.edits.define(module, new, renamed_lines(text, name, new))
        return new

    def respelled(self, text: str, imports: list[ast.stmt], at: ast.AST) -> str:
        """With each imported module as this place can say it."""
        for module in (alias.name for each in imports for alias in getattr(each, "names", [])):
            use = rf'(?<![\w.`"])({re.escape(module)})\.(\w+)'
            text = re.sub(use, lambda m: self.spell(f"{m[1]}:{m[2]}", at), text)
        return text

    def spell(self, target: str, at: ast.AST) -> str:
        """`module:attribute` as this place can say it. Adds an import if it must."""
        module, _, attribute = target.partition(":")
        if module == "builtins" and attribute and not scope_of(at).lookup(attribute):
            return attribute
        whole = f"{module}.{attribute}".rstrip(".")
        known = [
            (len(name), bound + whole.removeprefix(name))
            for bound, name, loaded in self._imports_seen_from(at)
            if f"{whole}.".startswith(f"{name}.") and _brings(loaded, name, module)
        ]
        if known:
            return max(known)[1]
        top = module.partition(".")[0]
        if self._is_taken(top, at):
            alias = "_" + module.replace(".", "_")
            self.edits.require(at, f"import {module} as {alias}")
            return alias + whole.removeprefix(module)
        self.edits.require(at, f"import {top if top in _LOADED_WHOLE else module}")
        return whole

    def _imports_seen_from(self, at: ast.AST) -> list[tuple[str, str, str]]:
        """Each bound name, with what it stands for and what its import loads."""
        found = []
        for statement in module_of(at).imports:
            holder = parent(statement)
            is_global = isinstance(holder, ast.Module) and scope_of(at).outer is not None
            if not (is_global or (holder in list(ancestors(at)) and start(statement) < start(at))):
                continue
            for alias in statement.names:
                bound, name = bound_name(alias), self.names.imported(alias)
                if name and not self.table.key_for(name) and self._only_imports(bound, at):
                    is_top = isinstance(statement, ast.Import) and not alias.asname
                    found.append((bound, bound if is_top else name, name))
        return found

    def _only_imports(self, name: str, at: ast.AST) -> bool:
        home = scope_of(at).lookup(name)
        bindings = home.bindings.get(name, []) if home else []
        meanings = {self.flow.bound(b) if isinstance(b, ast.alias) else () for b in bindings}
        return len(meanings) == 1 and () not in meanings

    def _is_taken(self, top: str, at: ast.AST) -> bool:
        home = scope_of(at).lookup(top)
        return any(
            not (isinstance(b, ast.alias) and isinstance(parent(b), ast.Import))
            or b.asname not in (None, b.name)
            for b in (home.bindings.get(top, []) if home else [])
        )


_LOADED_WHOLE = frozenset({"torch", "numpy", "torchvision"})
"""Importing one of these makes its submodules available."""


def _brings(loaded: str, name: str, module: str) -> bool:
    """`import PIL` does not bring `PIL.Image`. `collections.abc` comes with almost anything."""
    return (
        module.partition(".")[0] in _LOADED_WHOLE
        or module == "collections.abc"
        or any(f"{each}.".startswith(f"{module}.") for each in (loaded, name))
    )
