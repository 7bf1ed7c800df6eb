"""Inheritance among the project's classes, and what their attributes hold."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from typing import TYPE_CHECKING

from ..project.plain_text import Around
from . import values as v
from .attributes import is_superseded
from .modules import Scope, body_scope, module_of, scope_of
from .syntax import Function, decorator_names, dotted, unique
from .values import Value

if TYPE_CHECKING:
    from .flow import Flow

_AS_BASE = Around((r"(?<!\w)", r"\s+as\b|\b[^():=]*\)\s*:"))


class Classes:
    def __init__(self, flow: Flow) -> None:
        self.flow = flow
        self._lineages = flow.solver.answers(self._lineage)
        self._outside = flow.solver.answers(self._outside_bases)
        self._heirs = flow.solver.answers(self._descendants)

    def lineage(self, node: ast.ClassDef) -> list[ast.ClassDef]:
        """The class and its bases inside the project, nearest first."""
        return list(self._lineages[node]) or [node]

    def _lineage(self, node: ast.ClassDef) -> list[ast.ClassDef]:
        found = [node]
        for current in found:
            bases = [value for base in current.bases for value in self.flow.values(base)]
            found += unique(b.node for b in bases if isinstance(b, v.Class) and b.node not in found)
        return found

    def descendants(self, node: ast.ClassDef) -> tuple[ast.ClassDef, ...]:
        return self._heirs[node]

    def _descendants(self, node: ast.ClassDef) -> Iterator[ast.ClassDef]:
        wanted = v.Class(node)
        for module in self.flow.project.search(node.name, _AS_BASE, near=[module_of(node)]):
            for other in module.classes:
                if any(wanted in self.flow.values(base) for base in other.bases):
                    yield other
                    yield from self.descendants(other)

    def family(self, node: ast.ClassDef) -> list[ast.ClassDef]:
        """Every class whose methods can run on an instance of this one or of a subclass."""
        return unique(c for kind in (node, *self.descendants(node)) for c in self.lineage(kind))

    def outside_bases(self, node: ast.ClassDef) -> list[str]:
        return list(self._outside[node])

    def _outside_bases(self, node: ast.ClassDef) -> list[str]:
        bases = [base for kind in self.lineage(node) for base in kind.bases]
        return [name for base in bases for name in self.flow.externals(base)]

    def is_autograd_function(self, node: ast.ClassDef) -> bool:
        bases = self.outside_bases(node)
        return any(b.startswith("torch.autograd.") and b.endswith("Function") for b in bases)

    def method(self, node: ast.ClassDef, name: str) -> Scope | None:
        for kind in self._lineages[node] or (node,):
            for binding in body_scope(kind).bindings.get(name, ()):
                if isinstance(binding, Function):
                    return body_scope(binding)
        return None

    def attribute(self, base: v.Class | v.Instance | v.Super, name: str) -> Iterator[Value]:
        is_self = isinstance(base, v.Instance) and base.site is None
        kinds = [base.node, *(self.descendants(base.node) if is_self else ())]
        for kind in kinds:
            lineage = self.lineage(kind)[isinstance(base, v.Super) :]
            definer = next((c for c in lineage if name in body_scope(c).bindings), None)
            for binding in body_scope(definer).bindings[name] if definer else ():
                yield from self._class_attribute(binding, bound=not isinstance(base, v.Class))
        if isinstance(base, v.Instance):
            # Set by a base class outside the project, or by setattr.
            users = [kind for kind in self.lineage(base.node) if _mentions(kind, name)]
            yield v.Member(v.Instance(users[-1] if users else base.node), name)
            for kind in self.family(base.node) if is_self else self.lineage(base.node):
                for target in filterfalse(is_superseded, self_stores(kind, name)):
                    yield from self.flow.bound(target)

    def _class_attribute(self, binding: ast.AST, bound: bool) -> Iterator[Value]:
        if not isinstance(binding, Function):
            yield from self.flow.bound(binding)
            return
        decorators = decorator_names(binding)
        if "property" in decorators or "cached_property" in decorators:
            for result in body_scope(binding).results:
                yield from self.flow.values(result)
        elif "setter" not in decorators:
            takes_self = "classmethod" in decorators or (bound and "staticmethod" not in decorators)
            yield v.Callable(binding, takes_self)

    def may_share_instance(self, value: Value, others: Iterable[Value]) -> bool:
        """Whether `self` in some method may be one of the other values, or the reverse."""
        if type(value) is not v.Instance:
            return False
        lineages, kind, is_self = self._lineages, value.node, value.site is None
        bases = lineages[kind] or (kind,)
        for other in others:
            if type(other) is v.Instance and (
                (other.site is None and other.node in bases)
                or (is_self and (other.node is kind or kind in lineages[other.node]))
            ):
                return True
        return False


def _mentions(kind: ast.ClassDef, name: str) -> bool:
    return bool(module_of(kind).attributes_in(kind, name))


def self_stores(kind: ast.ClassDef, name: str) -> list[ast.Attribute]:
    """The targets `self.name` in the methods of one class."""
    return [
        target
        for target in module_of(kind).attributes_in(kind, name)
        if type(target.ctx) is ast.Store
        and any(
            scope.self_parameter and scope.self_parameter.arg == dotted(target.value)
            for scope in scope_of(target).chain()
        )
    ]
