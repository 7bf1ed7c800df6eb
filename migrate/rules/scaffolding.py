"""The code that only asked whether Apex is installed goes with its imports."""

import ast
from collections.abc import Sequence

from ..analysis.apex_names import (
    tried_aliases,
)
from ..analysis.availability import Availability, is_probe
from ..analysis.bindings import reaching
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
from .imports import Imports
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


def is_question(node: ast.expr, availability: Availability) -> bool:
    """A mention of Apex that only asks whether it is there, such as `if amp is None`."""
    test = tested_by(node)
    return (
        test is not None
        and availability.truth(node) is not None
        and availability.simplify(test) is not test
    )


class Scaffolding:
    def __init__(self, imports: Imports, availability: Availability, options: Options) -> None:
        self.imports = imports
        self.project = imports.flow.project
        self.availability = availability
        self.edits = imports.plan.edits
        self.spell = Spelling(options, self.edits)

    def remove(self, references: list[Reference], everything_moved: bool) -> None:
        """Once the imports are dealt with."""
        moved = self.imports.moved
        guards = [g for g in self.availability.guards if moved.issuperset(tried_aliases(g))]
        for guard in guards:
            self.edits.keep_only(guard, guard.body, guard.orelse, guard.finalbody)
        questions: list[ast.expr] = [r.node for r in references if self._has_moved(r)]
        questions += self._flags(guards) + (self._probes() if everything_moved else [])
        for question in questions:
            if self.imports.is_editable(module_of(question)):
                self._answer(question)

    def _has_moved(self, reference: Reference) -> bool:
        root = root_name(reference.node)
        aliases = [b for b in reaching(root) if isinstance(b, ast.alias)] if root else []
        return self.imports.moved.issuperset(aliases)

    def _flags(self, guards: list[ast.Try]) -> list[ast.expr]:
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
            self._drop_imports(name, reads)
            for wrapper in wrappers:
                self._drop_imports(wrapper, calls)
            for module in unique(map(module_of, own)):
                exported = any(constant(c) == name for c in find(ast.Constant, module.tree)) or any(
                    other is not module
                    and any(a.name == name for s in other.imports for a in s.names)
                    for other in self.project.search(name)
                )
                if not exported and all(
                    tested_by(r) and self.imports.is_editable(module_of(r)) for r in reads
                ):
                    for target in own:
                        if (
                            module_of(target) is module
                            and len(getattr(parent(target), "targets", ())) == 1
                        ):
                            self.edits.remove(statement_of(target))
        return found

    def _drop_imports(self, name: str, answered: Sequence[ast.expr]) -> None:
        """Of a flag, in files where every use of it is a test that gets answered."""
        for module in unique(map(module_of, answered)):
            uses = [call_of(use) or use for use in module.mentions(name)]
            needless = all(use in answered and tested_by(use) for use in uses)
            if (
                needless
                and self.imports.is_editable(module)
                and not self._is_reexported(module, name)
            ):
                for statement in module.imports:
                    self.imports.drop(
                        statement, [a for a in statement.names if bound_name(a) == name]
                    )

    def _is_reexported(self, module: Module, name: str) -> bool:
        return module.path.stem == "__init__" or any(
            self.project.module_at(source) is module
            for other in self.project.search(name)
            for statement in other.imports
            if isinstance(statement, ast.ImportFrom)
            and any(a.name in (name, "*") for a in statement.names)
            if (source := self.project.locate(other.path, statement.module or "", statement.level))
        )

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
