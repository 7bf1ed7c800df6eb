"""Values that a `.float()` made, and that nothing but autocast could lower again."""

import ast
from collections.abc import Iterator, Sequence

from ..forward.passes import Effect
from ..python.bindings import as_read, assigned_value, reaching, source_of
from ..python.modules import scope_of
from ..python.solver import Solver
from ..python.syntax import constant, last_name, parent, receiver
from .callees import results_of
from .precision import Precision
from .torch_ops import ELEMENTWISE, FLOATING, LOWERED, SHAPING

_KEEPS_FP32 = (SHAPING | ELEMENTWISE | FLOATING | {"sum", "pow"}) - LOWERED - {"to", "where"}


class ExplicitFp32:
    def __init__(self, precision: Precision) -> None:
        self.precision = precision
        self.passes = precision.passes
        self._solver = Solver()

    def holds(self, node: ast.AST) -> bool:
        """On every path to it."""
        return set(self._solver.ask(self._paths, node, None)) == {True}

    def may_hold(self, node: ast.AST) -> bool:
        return True in self._solver.ask(self._paths, node, None)

    def _paths(self, node: ast.AST, index: int | None) -> Iterator[bool]:
        """With an index, of that item of a tuple."""
        above = parent(node)
        if isinstance(node, ast.Call) and receiver(node, "float") is not None:
            yield True
            return
        if isinstance(node, ast.Tuple | ast.List):
            is_exact = index is not None and not any(isinstance(e, ast.Starred) for e in node.elts)
            sources: Sequence[ast.AST | None] = node.elts[index:][:1] if is_exact else node.elts
            index = None
        elif isinstance(getattr(node, "ctx", None), ast.Store) and not assigned_value(node):
            sources = [source_of(node)]
            if isinstance(above, ast.AugAssign):  # in place, so it keeps its dtype
                sources = [as_read(node)] if isinstance(node, ast.Name) else [node]
            is_unpacked = isinstance(above, ast.Tuple) and isinstance(parent(above), ast.Assign)
            items = getattr(above, "elts", []) if is_unpacked else []
            is_exact = node in items and not any(isinstance(e, ast.Starred) for e in items)
            index = items.index(node) if is_exact else None
        else:
            sources = self._sources(node)
            key = constant(node.slice) if isinstance(node, ast.Subscript) else index
            index = key if isinstance(key, int) and key >= 0 else None
        yield from () if sources and all(sources) else [False]
        for source in (each for each in sources if each and constant(each) is not None):
            yield from self._solver.ask(self._paths, source, index)

    def _sources(self, node: ast.AST) -> Sequence[ast.AST | None]:
        callees = self.passes.callees
        if isinstance(getattr(node, "ctx", None), ast.Store):
            return [assigned_value(node)]
        if isinstance(node, ast.Name):
            return reaching(node)
        if isinstance(node, ast.arg):
            # A function without layers has autocast turned off around its call instead.
            function = scope_of(node)
            has_layers = {Effect.MODEL, Effect.NETWORK} & {*self.passes.effects_of(function)}
            callers = callees.flow.calls.callers(function) if has_layers else []
            return [site.argument(node) for site in callers]
        if isinstance(node, ast.Subscript):
            return [node.value]
        if isinstance(node, ast.Attribute):
            return [node.value] if node.attr in ("T", "data") else self.precision.own_stores(node)
        if isinstance(node, ast.UnaryOp):
            return [node.operand] if isinstance(node.op, ast.USub) else []
        if isinstance(node, ast.IfExp):
            return [node.body, node.orelse]
        if isinstance(node, ast.BinOp) and not isinstance(node.op, ast.MatMult):
            return [each for each in (node.left, node.right) if not isinstance(each, ast.Constant)]
        if isinstance(node, ast.Call) and (sites := callees.in_project(node)):
            return [result for site in sites for result in results_of(site)]
        if isinstance(node, ast.Call) and last_name(node.func) in _KEEPS_FP32:
            return [callees.operand_of(node)] if callees.is_torch_op(node) else []
        return []
