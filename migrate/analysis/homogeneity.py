"""How a computation changes when all gradients are multiplied by the loss scale.

The degree of a value is the power of the scale that it picks up: 1 for a gradient or its norm,
2 for a squared norm, 0 for a direction. Code whose effects all have degree 0 needs no unscaling.
"""

import ast
from fractions import Fraction

from .flow import Flow
from .modules import Scope
from .syntax import arguments, constant, find, last_name, receiver, unparse

Degree = tuple[Fraction, str]
"""A number, times an exponent that is only known at run time if the string is not empty."""

ZERO: Degree = (Fraction(0), "")
ONE: Degree = (Fraction(1), "")
_ANY: Degree = (Fraction(0), "any")  # of zero, an epsilon or an empty list: fits every degree
_KEEPING = frozenset(
    {"norm", "vector_norm", "abs", "sum", "mean", "max", "min", "std", "item", "detach", "clone"}
    | {
        "float",
        "double",
        "view",
        "reshape",
        "flatten",
        "stack",
        "cat",
        "tensor",
        "to",
        "cpu",
        "list",
    }
)
_BLIND = frozenset({"sign", "isnan", "isinf", "isfinite", "size", "numel", "len", "zeros_like"})


class _Unknown(Exception):
    pass


def degree_of_call(flow: Flow, function: Scope) -> Degree | None:
    """The degree of the result, or None if the scale changes anything else that it does."""
    walker = _Walker(flow, (function,))
    try:
        return walker.function(function)
    except _Unknown:
        return None


class _Walker:
    def __init__(self, flow: Flow, stack: tuple[Scope, ...]) -> None:
        self.flow = flow
        self.stack = stack
        self.names: dict[str, Degree] = {}
        self.result = _ANY

    def function(self, function: Scope) -> Degree:
        self._block(function.body)
        return ZERO if self.result == _ANY else self.result

    def _block(self, block: list[ast.stmt]) -> None:
        for statement in block:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        if isinstance(node, ast.Assign):
            degree = self._degree(node.value)
            for target in node.targets:
                self._store(target, degree)
        elif isinstance(node, ast.AugAssign):
            self._store(node.target, self._degree(ast.BinOp(node.target, node.op, node.value)))
        elif isinstance(node, ast.Return):
            self.result = _common(self.result, self._degree(node.value) if node.value else _ANY)
        elif isinstance(node, ast.Expr):
            self._degree(node.value)
        elif isinstance(node, ast.If):
            self._degree(node.test)
            before = dict(self.names)
            self._block(node.body)
            taken, self.names = self.names, before
            self._block(node.orelse)
            for name, degree in taken.items():
                self.names[name] = _common(self.names.get(name, _ANY), degree)
        elif isinstance(node, ast.For):
            for _ in range(2):
                self._store(node.target, self._degree(node.iter))
                self._block(node.body)
        elif isinstance(node, ast.With):
            self._block(node.body)
        elif any(n.attr == "grad" for n in find(ast.Attribute, node)) or any(
            self.names.get(name.id, ZERO) not in (ZERO, _ANY) for name in find(ast.Name, node)
        ):
            raise _Unknown

    def _store(self, target: ast.expr, degree: Degree) -> None:
        if isinstance(target, ast.Name | ast.Tuple):
            self.names.update({name.id: degree for name in find(ast.Name, target)})
        else:
            _common(degree, self._degree(target))

    def _degree(self, node: ast.expr) -> Degree:
        if isinstance(node, ast.Constant):
            tiny = isinstance(node.value, int | float) and abs(node.value) < 1e-5
            return _ANY if tiny or node.value is None else ZERO
        if isinstance(node, ast.Name):
            return self.names.get(node.id, ZERO)
        if isinstance(node, ast.Attribute):
            return (
                ONE
                if node.attr == "grad"
                else ZERO
                if node.attr == "device"
                else self._degree(node.value)
            )
        if isinstance(node, ast.Subscript):
            return self._degree(node.value)
        if isinstance(node, ast.BinOp):
            return self._operation(node)
        if isinstance(node, ast.Call):
            return self._call(node)
        if isinstance(node, ast.ListComp | ast.GeneratorExp):
            for generator in node.generators:
                self._store(generator.target, self._degree(generator.iter))
            return self._degree(node.elt)
        if isinstance(node, ast.Lambda):
            return ZERO
        parts = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.expr)]
        degree = _ANY
        for part in parts:
            degree = _common(_ANY if isinstance(node, ast.BoolOp) else degree, self._degree(part))
        if isinstance(node, ast.JoinedStr):
            _common(degree, ZERO)
        return ZERO if isinstance(node, ast.Compare | ast.BoolOp) else degree

    def _operation(self, node: ast.BinOp) -> Degree:
        left, right = self._degree(node.left), self._degree(node.right)
        if isinstance(node.op, ast.Pow):
            return _power(left, node.right)
        if not isinstance(node.op, ast.Mult | ast.Div):
            return _common(left, right)
        left, right = (ZERO if side == _ANY else side for side in (left, right))
        if right == ZERO:
            return left
        if left[1] or right[1]:
            raise _Unknown
        return left[0] + (right[0] if isinstance(node.op, ast.Mult) else -right[0]), ""

    def _call(self, call: ast.Call) -> Degree:
        name, owner = last_name(call.func), receiver(call)
        operands = [owner] if owner is not None and not self.flow.externals(owner) else []
        operands += arguments(call)
        degrees = [self._degree(operand) for operand in operands] or [ZERO]
        if name == "append" and isinstance(owner, ast.Name):
            self.names[owner.id] = _common(degrees[0], degrees[-1])
            return ZERO
        if name in _BLIND or name in _KEEPING:
            return degrees[0] if name in _KEEPING else ZERO
        if name in ("sqrt", "pow", "square") and operands:
            exponent = {"sqrt": ast.Constant(0.5), "square": ast.Constant(2)}.get(
                name, operands[-1]
            )
            return _power(degrees[0], exponent)
        if any(degree not in (ZERO, _ANY) for degree in degrees) or "clip" in name:
            raise _Unknown
        result = _ANY
        for site in self.flow.calls.callees(call):
            if site.callee not in self.stack and len(self.stack) < 4:
                inner = _Walker(self.flow, (*self.stack, site.callee))
                result = _common(result, inner.function(site.callee))
        return ZERO if result == _ANY else result


def _common(first: Degree, second: Degree) -> Degree:
    if first != second and _ANY not in (first, second):
        raise _Unknown
    return second if first == _ANY else first


def _power(base: Degree, exponent: ast.expr) -> Degree:
    if base in (ZERO, _ANY):
        return base
    inverse = (
        isinstance(exponent, ast.BinOp)
        and isinstance(exponent.op, ast.Div)
        and constant(exponent.left) == 1
    )
    magnitude = exponent.right if isinstance(exponent, ast.BinOp) and inverse else exponent
    number = constant(magnitude)
    if isinstance(number, int | float) and number:
        return base[0] * (1 / Fraction(number) if inverse else Fraction(number)), base[1]
    if base[1] == (unparse(magnitude) if inverse else ""):
        return base[0], "" if inverse else unparse(magnitude)
    raise _Unknown
