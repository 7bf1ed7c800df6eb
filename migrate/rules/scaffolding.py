"""Apex's imports go, and with them the code that only asked whether Apex is installed."""

import ast
from collections.abc import Sequence

from .. import codes
from ..analysis import values as v
from ..analysis.apex_names import (
    STAR_NAMES,
    apex_aliases,
    is_apex,
    only_without_apex,
    tried_aliases,
)
from ..analysis.availability import Availability, is_probe
from ..analysis.bindings import reaching
from ..analysis.flow import Flow
from ..analysis.modules import Module, bound_name, module_of, scope_of
from ..analysis.references import Reference
from ..analysis.syntax import (
    call_of,
    constant,
    find,
    last_name,
    parent,
    root_name,
    statement_of,
    unique,
)
from ..options import Options
from .plan import Plan
from .spelling import Spelling


def tested_by(node: ast.AST) -> ast.expr | None:
    """The whole condition in which only the node's truth matters."""
    above = parent(node)
    assert isinstance(node, ast.expr)
    if isinstance(above, ast.Call) and last_name(above.func) == "hasattr":
        return tested_by(above) or above
    if isinstance(above, ast.Compare) or (
        isinstance(above, ast.UnaryOp) and isinstance(above.op, ast.Not)
    ):
        return tested_by(above) or above
    if isinstance(above, ast.BoolOp):
        return tested_by(above) or (above if isinstance(above.op, ast.And) else None)
    return node if getattr(above, "test", None) is node else None


class Scaffolding:
    def __init__(
        self, flow: Flow, availability: Availability, plan: Plan, options: Options
    ) -> None:
        self.flow = flow
        self.project = flow.project
        self.availability = availability
        self.plan = plan
        self.edits = plan.edits
        self.spell = Spelling(options, plan.edits)
        self._gone: set[ast.alias] = set()

    def remove(
        self,
        modules: list[Module],
        references: list[Reference],
        kept: list[Reference],
        frozen: list[Module],
    ) -> None:
        """`kept` still use Apex. `frozen` modules hold a setup that must stay exactly as it is."""
        editable = [m for m in modules if self.project.tree.is_target(m.path) and m not in frozen]
        for module in unique([*editable, *self._reexporters(frozen)]):
            for statement in module.imports:
                self._imports(statement, references, kept)
        guards = [g for g in self.availability.guards if self._gone.issuperset(tried_aliases(g))]
        for guard in guards:
            self.edits.keep_only(guard, guard.body, guard.orelse, guard.finalbody)
        questions: list[ast.expr] = [
            r.node for r in references if r not in kept and self._is_gone(r)
        ]
        questions += self._flags(guards, frozen) + ([] if kept else self._probes())
        for question in questions:
            if self._is_editable(question, frozen):
                self._answer(question)

    def _is_editable(self, node: ast.AST, frozen: list[Module]) -> bool:
        return self.project.tree.is_target(module_of(node).path) and module_of(node) not in frozen

    def _is_gone(self, reference: Reference) -> bool:
        root = root_name(reference.node)
        return root is not None and all(
            b in self._gone for b in reaching(root) if isinstance(b, ast.alias)
        )

    def _reexporters(self, frozen: list[Module]) -> list[Module]:
        found = [
            m
            for name in ("amp", "apex")
            for m in self.project.search(name, r"import\b[^#]*?\b{}\b")
        ]
        return [m for m in found if self.project.tree.is_target(m.path) and m not in frozen]

    def _is_apex_alias(self, alias: ast.alias, statement: ast.stmt) -> bool:
        if alias in apex_aliases(statement):
            return True
        values = (
            self.flow.bound(alias)
            if alias.name != "*"
            and isinstance(statement, ast.ImportFrom)
            and alias.name in ("amp", "apex")
            else ()
        )
        return bool(values) and all(isinstance(x, v.External) and is_apex(x.name) for x in values)

    def _imports(
        self,
        statement: ast.Import | ast.ImportFrom,
        references: list[Reference],
        kept: list[Reference],
    ) -> None:
        ours = [alias for alias in statement.names if self._is_apex_alias(alias, statement)]
        gone = [a for a in ours if not self._users(a, kept) and not self._is_imported_outside(a)]
        if not gone:
            return
        self._without(statement, gone)
        for alias in gone:
            home = scope_of(alias).lookup(bound_name(alias))
            for stand_in in home.bindings[bound_name(alias)] if home else ():
                if only_without_apex(stand_in) and isinstance(parent(stand_in), ast.Assign):
                    self.edits.remove(statement_of(stand_in))
        if not any(self._users(alias, references) for alias in gone):
            self.plan.report(
                codes.IMPORT_REMOVED,
                "native",
                statement,
                "removed an import of Apex that nothing used",
            )

    def _users(self, alias: ast.alias, references: list[Reference]) -> list[Reference]:
        statement, module = statement_of(alias), module_of(alias)
        names = (
            STAR_NAMES.get(getattr(statement, "module", ""), ())
            if alias.name == "*"
            else {bound_name(alias)}
        )
        found = []
        for reference in references:
            root = root_name(reference.node)
            if root is None or not any(
                last_name(n) in names for n in (root, *find(ast.Attribute, reference.node))
            ):
                continue
            bindings = reaching(root)
            imported_itself = any(b in apex_aliases(statement_of(b)) for b in bindings)
            same_file = module_of(root) is module
            if (
                alias in bindings
                or (same_file and not bindings)
                or (not same_file and not imported_itself and scope_of(alias).outer is None)
            ):
                found.append(reference)
        return found

    def _is_imported_outside(self, alias: ast.alias) -> bool:
        """By a file that we were not asked to change."""
        return scope_of(alias).outer is None and any(
            not self.project.tree.is_target(other.path)
            and any(
                a.name == bound_name(alias) and not apex_aliases(s)
                for s in other.imports
                for a in s.names
            )
            for other in self.project.search(bound_name(alias))
            if module_of(alias).path in self.project.imported_by(other.path)
        )

    def _flags(self, guards: list[ast.Try], frozen: list[Module]) -> list[ast.expr]:
        """The reads of availability flags. A flag that is only ever tested goes altogether."""
        found: list[ast.expr] = []
        targets = [
            target
            for value, (guard, _) in self.availability.flags.items()
            if guard in guards and isinstance(assignment := parent(value), ast.Assign)
            for target in assignment.targets
        ]
        for name in unique(map(last_name, targets)):
            own = [target for target in targets if last_name(target) == name]
            reads = [
                m
                for m in self.project.mentions(name)
                if (flag := self.availability.flag(m)) and flag[0] in guards
            ]
            wrappers = [scope_of(r).name for r in reads if isinstance(parent(r), ast.Return)]
            calls = [
                c
                for w in wrappers
                for c in map(call_of, self.project.mentions(w))
                if c and self.availability.flag(c)
            ]
            found += [*reads, *calls]
            self._drop_imports(name, reads, frozen)
            for wrapper in wrappers:
                self._drop_imports(wrapper, calls, frozen)
            for module in unique(map(module_of, own)):
                exported = any(constant(c) == name for c in find(ast.Constant, module.tree)) or any(
                    other is not module
                    and any(a.name == name for s in other.imports for a in s.names)
                    for other in self.project.search(name)
                )
                if not exported and all(
                    tested_by(r) and self._is_editable(r, frozen) for r in reads
                ):
                    for target in own:
                        if (
                            module_of(target) is module
                            and len(getattr(parent(target), "targets", ())) == 1
                        ):
                            self.edits.remove(statement_of(target))
        return found

    def _drop_imports(self, name: str, answered: Sequence[ast.expr], frozen: list[Module]) -> None:
        """Of a flag, in files where every use of it is a test that gets answered."""
        for module in unique(map(module_of, answered)):
            uses = [call_of(use) or use for use in module.mentions(name)]
            needless = all(use in answered and tested_by(use) for use in uses)
            if (
                needless
                and self._is_editable(module.tree, frozen)
                and not self._is_reexported(module, name)
            ):
                for statement in module.imports:
                    self._without(statement, [a for a in statement.names if bound_name(a) == name])

    def _is_reexported(self, module: Module, name: str) -> bool:
        return module.path.stem == "__init__" or any(
            self.project.module_at(source) is module
            for other in self.project.search(name)
            for statement in other.imports
            if isinstance(statement, ast.ImportFrom)
            and any(a.name in (name, "*") for a in statement.names)
            if (source := self.project.locate(other.path, statement.module or "", statement.level))
        )

    def _without(self, statement: ast.Import | ast.ImportFrom, aliases: list[ast.alias]) -> None:
        self._gone.update(aliases)
        if aliases and self._gone.issuperset(statement.names):
            self.edits.remove(statement)
        for alias in [] if self._gone.issuperset(statement.names) else aliases:
            later = statement.names[statement.names.index(alias) + 1 :]
            self.edits.remove_item(statement.names, alias, is_last=self._gone.issuperset(later))

    def _probes(self) -> list[ast.expr]:
        modules = self.project.search("apex", r"""['"]apex[\w.]*['"]""") + self.project.search(
            "is_apex_available"
        )
        nodes = [
            node for module in unique(modules) for node in ast.walk(module.tree) if is_probe(node)
        ]
        return [
            n
            for n in nodes
            if isinstance(n, ast.expr)
            and not (isinstance(n, ast.Call) and self.availability.flag(n))
        ]

    def _answer(self, question: ast.expr) -> None:
        test = tested_by(question) or (question if is_probe(question) else None)
        answer = self.availability.simplify(test) if test else None
        if test is None or answer is None or answer is test:
            return
        above = parent(test)
        if not isinstance(answer, bool):
            text = self.spell.source(test, answer)
            self.edits.replace(test, text)
        elif isinstance(above, ast.If) and not self.edits.is_edited(above):
            self.edits.keep_only(above, above.body if answer else above.orelse)
        elif isinstance(above, ast.IfExp) and above.test is test:
            self.edits.replace(above, above.body if answer else above.orelse)
        elif isinstance(above, ast.Assert) and answer:
            self.edits.remove(above)
        else:
            self.edits.replace(test, str(answer))
