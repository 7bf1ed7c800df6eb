"""Each import of Apex goes away, moves to torch or `ampmigrate.compat`, or has to stay."""

import ast
from dataclasses import dataclass, field

from ... import codes
from ...analysis.apex.compat_names import compat_name
from ...analysis.apex.flags import is_reexported
from ...analysis.apex.names import (
    apex_aliases,
    in_package,
    is_apex,
    only_without_apex,
)
from ...analysis.apex.references import Reference, users_of
from ...analysis.project.skipping import is_skipped
from ...analysis.python import values as v
from ...analysis.python.flow import Flow
from ...analysis.python.modules import Module, bound_name, module_of, scope_of
from ...analysis.python.syntax import (
    find,
    last_name,
    parent,
    root_name,
    statement_of,
    unique,
    unparse,
)
from ..plan import Plan
from ..spelling import fresh_name


@dataclass
class Destinations:
    """References that are in none of these were rewritten in place, and need no import."""

    apex: list[Reference] = field(default_factory=list)
    compat: list[Reference] = field(default_factory=list)
    torch: dict[Reference, str] = field(default_factory=dict)
    """Classes that keep their local name, with the torch class that it will stand for."""
    by_own_name: list[Reference] = field(default_factory=list)
    """Those in `compat` that may be imported directly, and not as `compat as apex`."""


class Imports:
    def __init__(self, flow: Flow, plan: Plan, frozen: list[Module]) -> None:
        """`frozen` modules hold a setup that must stay exactly as it is."""
        self.flow = flow
        self.project = flow.project
        self.plan = plan
        self.frozen = frozen
        self.moved: set[ast.alias] = set()
        self.superseded: set[ast.alias] = set()
        """They go with their whole `try`, whose fallback stays; or they stay, as a test."""
        self.optional: set[ast.alias] = set()
        """They move to `ampmigrate.compat`, and keep the fallback that they had."""
        self.still_read: list[Reference] = []
        """Mentions of `amp` as a value that no edit removes."""

    def is_editable(self, module: Module) -> bool:
        return self.project.tree.is_target(module.path) and module not in self.frozen

    def rewrite(
        self, modules: list[Module], references: list[Reference], going: Destinations
    ) -> None:
        reexporters = self.project.search("amp", r"import\b[^#]*?\b{}\b") if modules else []
        for module in filter(self.is_editable, unique([*modules, *reexporters])):
            for statement in (each for each in module.imports if not is_skipped(each)):
                self._statement(statement, references, going)

    def drop(self, statement: ast.Import | ast.ImportFrom, aliases: list[ast.alias]) -> None:
        self.moved.update(aliases)
        if aliases and self.moved.issuperset(statement.names):
            self.plan.edits.remove(statement)
            return
        for alias in aliases:
            later = statement.names[statement.names.index(alias) + 1 :]
            self.plan.edits.remove_item(statement.names, alias, self.moved.issuperset(later))

    def _statement(
        self,
        statement: ast.Import | ast.ImportFrom,
        references: list[Reference],
        going: Destinations,
    ) -> None:
        moves: dict[ast.alias, str | None] = {}
        for alias in (alias for alias in statement.names if alias not in self.superseded):
            if alias in apex_aliases(statement):
                if any(isinstance(x, v.Package) for x in self.flow.bound(alias)):
                    continue  # The project has an `amp_C` of its own.
                if self.users(alias, going.apex) or self._is_imported_outside(alias):
                    self._bypass(alias, going)
                else:
                    moves[alias] = self._new_import(alias, going)
            elif self._reexports_amp(alias) and not self.users(
                alias, going.apex + going.compat + self.still_read
            ):
                moves[alias] = None
        lines = merged_imports(list(filter(None, moves.values())))
        if lines and len(moves) == len(statement.names):
            self.moved.update(moves)
            self.plan.edits.substitute(statement, *lines)
        else:
            self.drop(statement, list(moves))
            if lines:
                self.plan.edits.after(statement, *lines)
        for alias in moves:
            if alias not in self.optional:
                self._remove_stand_ins(alias)
            for declaration in [] if moves[alias] else find(ast.Global, *scope_of(alias).body):
                if declaration.names == [bound_name(alias)]:
                    self.plan.edits.remove(declaration)
        if moves and not any(self.users(alias, references) for alias in moves):
            self.plan.report(
                codes.IMPORT_REMOVED,
                "native",
                statement,
                "removed an import of Apex that nothing used",
            )

    def _new_import(self, alias: ast.alias, going: Destinations) -> str | None:
        statement, name = statement_of(alias), bound_name(alias)
        if self.users(alias, going.compat):
            if name == "apex" and (direct := self._import_directly(alias, going)):
                return direct
            if isinstance(statement, ast.ImportFrom):
                path = f"{statement.module}.{alias.name}"
            else:
                path = alias.name if alias.asname else name
            return import_line(compat_name(in_package(path)), name)
        if self.users(alias, self.still_read):
            # Its uses were rewritten where they are. What is passed on only says "not None".
            return import_line("torch.amp", name)
        users = self.users(alias, list(going.torch))
        return import_line(going.torch[users[0]], name) if users else None

    def _import_directly(self, alias: ast.alias, going: Destinations) -> str | None:
        """The one class, or else the modules, that a file still wants of `import apex`."""
        module = module_of(alias)
        uses = [use for use in going.compat + going.apex if module_of(use.node) is module]
        uses = [use for use in uses if (root := root_name(use.node)) and root.id == "apex"]
        is_one_class = bool(uses) and all(
            use in going.by_own_name and unparse(use.node) == uses[0].name for use in uses
        )
        paths = {use: use.node if is_one_class else _submodule(use.node) for use in uses}
        names = set(map(last_name, paths.values()))
        bindings = [each for scope in module.scopes for each in scope.bindings.get("apex", ())]
        if (
            not self.users(alias, uses)
            or any(use in going.apex for use in uses)
            or not all(isinstance(parent(name), ast.Attribute) for name in module.mentions("apex"))
            or not all(isinstance(binding, ast.alias) for binding in bindings)
            or module.lookups_by_name
            or any(_means_something_else(name, module) for name in names)
            or module.star_imports
            or is_reexported(self.flow, module, "apex")
        ):
            return None
        for path in paths.values():
            self.plan.edits.replace(path, last_name(path))
        own = sorted({unparse(paths[use]) for use in self.users(alias, uses)})
        return merged_imports([import_line(compat_name(p), p.rpartition(".")[2]) for p in own])[0]

    def _bypass(self, alias: ast.alias, going: Destinations) -> None:
        """`import apex` has to stay for one symbol, which must not hold back the others."""
        for reference in self.users(alias, going.compat):
            if module_of(reference.node) is module_of(alias) and isinstance(
                reference.node, ast.Attribute
            ):
                name = fresh_name(["compat", "amp_compat"], [scope_of(reference.node)])
                self.plan.edits.require(reference.node, import_line("ampmigrate.compat", name))
                self.plan.edits.replace(reference.node, reference.name.replace("apex", name, 1))

    def _remove_stand_ins(self, alias: ast.alias) -> None:
        home = scope_of(alias).lookup(bound_name(alias))
        for stand_in in home.bindings.get(bound_name(alias), ()) if home else ():
            if only_without_apex(stand_in) and isinstance(parent(stand_in), ast.Assign):
                self.plan.edits.remove(statement_of(stand_in))

    def _reexports_amp(self, alias: ast.alias) -> bool:
        """`from .compat import amp`, where that module got it from Apex."""
        named = alias.name in ("amp", "apex") and isinstance(parent(alias), ast.ImportFrom)
        values = self.flow.bound(alias) if named else ()
        return bool(values) and all(isinstance(x, v.External) and is_apex(x.name) for x in values)

    def users(self, alias: ast.alias, references: list[Reference]) -> list[Reference]:
        return users_of(self.project, alias, references)

    def _is_imported_outside(self, alias: ast.alias) -> bool:
        """By a file that we were not asked to change."""
        return scope_of(alias).outer is None and any(
            a.name == bound_name(alias) and not apex_aliases(statement)
            for other in self.project.search(bound_name(alias), near=[module_of(alias)])
            if not self.is_editable(other)
            and module_of(alias).path in self.project.imported_by(other.path)
            for statement in other.imports
            for a in statement.names
        )


def _means_something_else(name: str, module: Module) -> bool:
    """Than what `from apex import name` gave."""
    bindings = [each for scope in module.scopes for each in scope.bindings.get(name, ())]
    imports = (s for s in module.imports if getattr(s, "module", None) == "apex")
    apexs = [alias for each in imports for alias in apex_aliases(each) if not alias.asname]
    return not set(apexs).issuperset(bindings) or (name in module.names and not bindings)


def _submodule(node: ast.expr) -> ast.expr:
    """`apex.amp` in `apex.amp.initialize`."""
    while isinstance(node, ast.Attribute) and isinstance(node.value, ast.Attribute):
        node = node.value
    return node


def import_line(path: str, name: str) -> str:
    source, _, last = path.rpartition(".")
    return f"from {source} import {last}" + ("" if name == last else f" as {name}")


def merged_imports(lines: list[str]) -> list[str]:
    by_source: dict[str, list[str]] = {}
    plain = [line for line in lines if line.startswith("import ")]
    for line in (line for line in lines if line not in plain):
        source, _, name = line.partition(" import ")
        by_source.setdefault(source, []).append(name)
    joined = (f"{source} import {', '.join(unique(names))}" for source, names in by_source.items())
    return [*plain, *joined]
