"""One parsed file: its scopes, and indexes of the names in it."""

from __future__ import annotations

import ast
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from ...sources import SourceFile
from ...sources.lexing import LINE
from ...sources.limits import MAX_DEPTH
from ...sources.nodes import children
from ...sources.parsing import nested_too_deeply, parse
from .syntax import (
    Definition,
    Function,
    ancestors,
    decorator_names,
    dotted,
    parent,
    start,
    unparse,
)

# One node of each kind serves all trees, so it has no parent.
_OPERATORS = frozenset(
    kind
    for family in (ast.operator, ast.cmpop, ast.boolop, ast.unaryop)
    for kind in family.__subclasses__()
)


class Scope:
    """A module, class, function or lambda body."""

    def __init__(self, node: ast.AST, outer: Scope | None, module: Module) -> None:
        self.node = node
        self.outer = outer
        self.module = module
        self.bindings: dict[str, list[ast.AST]] = {}
        self.declared_global: set[str] = set()
        self.declared_nonlocal: set[str] = set()
        self.stored_attributes: dict[str, list[ast.Attribute]] = {}
        self.calls: list[ast.Call] = []
        self.results: list[ast.expr] = []
        self.yields: list[ast.Yield | ast.YieldFrom] = []
        self.inner: list[Scope] = []
        self.name = node.name if isinstance(node, Definition) else "<module>"
        self.body: list[ast.stmt] = node.body if isinstance(node, Definition | ast.Module) else []
        spec: ast.arguments | None = getattr(node, "args", None)
        self.positional = spec.posonlyargs + spec.args if spec else []
        self.parameters = self.positional + spec.kwonlyargs if spec else []
        """Less `*args` and `**kwargs`."""
        self.owner_class: ast.ClassDef | None = None
        """The class of which this is a method."""
        self.self_parameter: ast.arg | None = None
        """`self` or `cls` of a method."""
        if outer and isinstance(outer.node, ast.ClassDef) and isinstance(node, Function):
            self.owner_class = outer.node
            if "staticmethod" not in decorator_names(node):
                self.self_parameter = next(iter(self.positional), None)
        takes_self = self.owner_class or [each.arg for each in self.positional[:1]] == ["self"]
        self.is_forward_method = bool(takes_self) and getattr(node, "name", "") == "forward"
        """Unlike a helper such as `forward(model, batch)`, which is part of the training code."""
        node.__dict__["own_scope"] = self
        self._chain: list[Scope] = [self]
        if outer:
            self._chain += [s for s in outer._chain if not isinstance(s.node, ast.ClassDef)]
            outer.inner.append(self)

    def __repr__(self) -> str:
        return f"<{self.module.path.name}:{self.name}>"

    def chain(self) -> list[Scope]:
        """The scopes whose names are visible here, innermost first."""
        return list(self._chain)

    def lookup(self, name: str) -> Scope | None:
        if name in self.declared_global:
            return self.module.scope
        for scope in self._chain:
            if name in scope.bindings:
                return scope
        return None


class Module:
    def __init__(self, source: SourceFile) -> None:
        self.source = source
        self.path: Path = source.path
        self.tree = parse(source.text)
        self.scope = Scope(self.tree, None, self)
        self.names: dict[str, list[ast.Name]] = defaultdict(list)
        self.attributes: dict[str, list[ast.Attribute]] = defaultdict(list)
        self.definitions: dict[str, list[Definition]] = defaultdict(list)
        self.imports: list[ast.Import | ast.ImportFrom] = []
        self.star_imports: list[ast.ImportFrom] = []
        self._mentions: dict[str, list[ast.Name | ast.Attribute]] = {}
        self._by_class: dict[str, dict[ast.ClassDef, list[ast.Attribute]]] = {}
        self.tree.__dict__["scope"] = self.scope
        self._index(self.tree, self.scope, self.scope, 1)

    @cached_property
    def lines(self) -> list[str]:
        return LINE.findall(self.source.text)

    @cached_property
    def scopes(self) -> list[Scope]:
        found = [self.scope]
        for scope in found:
            found += scope.inner
        return found

    @cached_property
    def classes(self) -> list[ast.ClassDef]:
        found = (node for nodes in self.definitions.values() for node in nodes)
        return [node for node in found if isinstance(node, ast.ClassDef)]

    @cached_property
    def renamed(self) -> dict[str, list[str]]:
        """What each name is called here after `import name as other`."""
        found: dict[str, list[str]] = {}
        for alias in (alias for statement in self.imports for alias in statement.names):
            if alias.asname:
                found.setdefault(alias.name, []).append(alias.asname)
        return found

    @property
    def lookups_by_name(self) -> list[ast.expr]:
        """What may read or set one of its variables by a name that is computed."""
        found: list[ast.expr] = [
            name
            for word in ("globals", "locals", "vars", "eval", "exec")
            for name in self.names.get(word, ())
            if word != "vars" or not getattr(parent(name), "args", None)
        ]
        tables = (n for n in self.attributes.get("modules", ()) if dotted(n) == "sys.modules")
        return found + [each for each in tables if not isinstance(parent(each), ast.Compare)]

    @cached_property
    def mentions_apex(self) -> bool:
        return "apex" in self.source.text or "amp_C" in self.source.text

    @cached_property
    def line_offsets(self) -> list[int]:
        offsets = [0]
        for line in self.lines:
            offsets.append(offsets[-1] + len(line))
        return offsets

    def column(self, line: int, byte_offset: int) -> int:
        """ast counts columns in UTF-8 bytes; we count characters."""
        text = self.lines[line - 1] if 0 < line <= len(self.lines) else ""
        if text.isascii():
            return byte_offset
        return len(text.encode("utf-8", "surrogatepass")[:byte_offset].decode("utf-8", "ignore"))

    def span(self, node: ast.AST) -> tuple[int, int]:
        first, last = node.__dict__["lineno"], node.__dict__["end_lineno"]
        return (
            self.line_offsets[first - 1] + self.column(first, node.__dict__["col_offset"]),
            self.line_offsets[last - 1] + self.column(last, node.__dict__["end_col_offset"]),
        )

    def mentions(self, identifier: str) -> list[ast.Name | ast.Attribute]:
        """Where the identifier is read, as a name or as an attribute."""
        if identifier not in self._mentions:
            found: list[ast.Name | ast.Attribute] = [
                *self.names.get(identifier, ()),
                *self.attributes.get(identifier, ()),
            ]
            self._mentions[identifier] = [node for node in found if type(node.ctx) is ast.Load]
        return list(self._mentions[identifier])

    def attributes_in(self, kind: ast.ClassDef, name: str) -> Sequence[ast.Attribute]:
        if name not in self._by_class:
            found = self._by_class[name] = {}
            for node in self.attributes.get(name, ()):
                for above in ancestors(node):
                    if type(above) is ast.ClassDef:
                        found.setdefault(above, []).append(node)
        return self._by_class[name].get(kind, ())

    def _index(self, above: ast.AST, outer: Scope, inner: Scope, depth: int) -> None:
        """Of what lies below a node. Its body has the inner scope, and all else the outer."""
        if depth > MAX_DEPTH:
            located = (n for n in (above, *ancestors(above)) if hasattr(n, "lineno"))
            raise nested_too_deeply(start(next(located))[0])
        for node in children(above):
            if type(node) in _OPERATORS:
                continue
            scope = inner if inner is outer or _is_inside(node, above) else outer
            fields = node.__dict__
            fields["parent"], fields["scope"] = above, scope
            if type(node) is ast.Name:
                self.names[node.id].append(node)
                if type(node.ctx) is ast.Store:
                    self._bind(scope, node.id, node)
            elif type(node) is not ast.Constant:
                own = self._record(node, scope) if type(node) in _RECORDED else scope
                self._index(node, scope, own, depth + 1)

    def _record(self, node: ast.AST, scope: Scope) -> Scope:
        """Index one node, and return the scope of its body."""
        if type(node) is ast.Attribute:
            self.attributes[node.attr].append(node)
            if type(node.ctx) is ast.Store:
                scope.stored_attributes.setdefault(node.attr, []).append(node)
        elif type(node) is ast.Call:
            scope.calls.append(node)
        elif isinstance(node, Definition):
            self.definitions[node.name].append(node)
            self._bind(scope, node.name, node)
            return Scope(node, scope, self)
        elif isinstance(node, ast.Lambda):
            inner = Scope(node, scope, self)
            inner.results.append(node.body)
            return inner
        elif isinstance(node, ast.arg):
            self._bind(scope, node.arg, node)
        elif isinstance(node, ast.Return) and node.value:
            scope.results.append(node.value)
        elif isinstance(node, ast.Yield | ast.YieldFrom):
            scope.yields.append(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            self.imports.append(node)
            for alias in node.names:
                if alias.name != "*":
                    self._bind(scope, bound_name(alias), alias)
                elif isinstance(node, ast.ImportFrom):
                    self.star_imports.append(node)
        elif isinstance(node, ast.Global):
            scope.declared_global.update(node.names)
            for name in node.names if scope.outer else ():  # an import may precede the declaration
                for binding in scope.bindings.pop(name, ()):
                    self._bind(scope, name, binding)
        elif isinstance(node, ast.Nonlocal):
            scope.declared_nonlocal.update(node.names)
        elif isinstance(node, ast.ExceptHandler) and node.name:
            self._bind(scope, node.name, node)
        return scope

    def _bind(self, scope: Scope, name: str, node: ast.AST) -> None:
        if name in scope.declared_global:
            scope = self.scope
        elif name in scope.declared_nonlocal and scope.outer:
            scope = scope.outer.lookup(name) or scope.outer
        scope.bindings.setdefault(name, []).append(node)


_RECORDED = frozenset(
    {ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda, ast.arg, ast.Return}
    | {ast.Yield, ast.YieldFrom, ast.Import, ast.ImportFrom, ast.Global, ast.Nonlocal}
    | {ast.ExceptHandler, ast.Attribute, ast.Call}
)


def _is_inside(node: ast.AST, definition: ast.AST) -> bool:
    """Unlike its decorators, its bases and the annotation of its result."""
    return isinstance(definition, ast.Lambda) or isinstance(node, ast.stmt | ast.arguments)


def bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def scope_of(node: ast.AST) -> Scope:
    """The scope in which the node is evaluated."""
    scope: Scope = node.__dict__["scope"]
    return scope


def body_scope(definition: ast.AST) -> Scope:
    scope: Scope = definition.__dict__["own_scope"]
    return scope


def module_of(node: ast.AST) -> Module:
    scope: Scope = node.__dict__["scope"]
    return scope.module


def is_elif(statement: ast.stmt) -> bool:
    """Which `ast` does not tell from an `if` inside an `else`."""
    module = module_of(statement)
    return module.source.text.startswith("elif", module.span(statement)[0])


def text_of(node: ast.AST) -> str:
    """The node as the user wrote it, or on one line if they used several."""
    module = module_of(node)
    first, last = module.span(node)
    text = module.source.text[first:last]
    return unparse(node) if "\n" in text or "\r" in text else text


def place(node: ast.AST) -> tuple[Path, tuple[int, int]]:
    """A sort key that gives the same order on every run."""
    return module_of(node).path, start(node)
