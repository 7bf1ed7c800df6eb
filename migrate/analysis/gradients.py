"""What code does with a `.grad`, and whether that comes out the same on a scaled one."""

import ast
import re

from .bindings import source_of
from .flow import Flow
from .modules import Scope
from .syntax import (
    arguments,
    call_of,
    constant,
    find,
    last_name,
    parent,
    receiver,
    root_name,
)

_LINEAR = frozenset({"mul_", "div_", "detach_", "requires_grad_"})
_NOT_LINEAR = re.compile(
    r"\w*(clip|clamp|norm)\w*|(sign|abs|pow|r?sqrt|square|tanh|sigmoid|exp|log(2|10|1p)|max|min|std"
    r"|var|topk|kthvalue|sort|quantile|median|round|floor|ceil|trunc|hardshrink|lerp|addc(mul|div)"
    r"|gt|ge|lt|le|maximum|minimum|copysign)_?"
)
_SUMS = frozenset({"add", "add_", "sub", "sub_"})
_ABOUT_LAYOUT = frozenset(
    {"shape", "size", "dtype", "device", "is_sparse", "numel", "nelement", "element_size", "dim"}
)
_MAX_CALL_DEPTH = 4


def is_gradient(node: ast.AST) -> bool:
    """`p.grad`, however it is spelled."""
    if isinstance(node, ast.Call) and last_name(node.func) == "getattr":
        return [constant(given) for given in node.args[1:2]] == ["grad"]
    if isinstance(node, ast.Call) and last_name(node.func) == "attrgetter":
        return any(str(constant(given)).partition(".")[0] == "grad" for given in node.args)
    return isinstance(node, ast.Attribute) and node.attr in ("grad", "_grad")


def use_of(gradient: ast.Attribute) -> ast.AST | None:
    """What is done with `p.grad`, or with `p.grad.data`."""
    above = parent(gradient)
    while isinstance(above, ast.Attribute) and above.attr == "data":
        above = parent(above)
    return above


def is_edited_further(use: ast.AST | None) -> bool:
    """`p.grad.mul_(k).clamp_(a, b)`: a harmless method in place, and then one that is not."""
    harmless = _LINEAR | {"zero_"}
    while isinstance(use, ast.Attribute) and use.attr in harmless:
        use = parent(call_of(use) or use)
        if isinstance(use, ast.Attribute) and use.attr not in harmless:
            return True
    return False


def ignores_scale(use: ast.AST | None) -> bool:
    if isinstance(use, ast.Compare):
        return constant(use.comparators[0]) is None
    if isinstance(use, ast.AugAssign):
        by_gradient = any(map(is_gradient, find(ast.Attribute, use.value)))
        return isinstance(use.op, ast.Mult | ast.Div) and not by_gradient
    return isinstance(use, ast.Attribute) and use.attr in _LINEAR | _ABOUT_LAYOUT


def bends_gradients(flow: Flow, function: Scope, given: frozenset[str] = frozenset()) -> bool:
    """Whether it does more than copy, sum and rescale them, which is all that an all-reduce needs.

    `given` are the parameters that hold gradients.
    """
    return _Holders(flow, function, given, depth=0).bends()


def _is_into_gradient(target: ast.AST) -> bool:
    """`p.grad = x` does not make a gradient of `p`."""
    return any(map(is_gradient, find(ast.Attribute, target)))


class _Holders:
    """The names in one function that may hold gradients, or something computed from them."""

    def __init__(self, flow: Flow, function: Scope, given: frozenset[str], depth: int) -> None:
        self.flow = flow
        self.function = function
        self.depth = depth
        self.nodes = find(ast.AST, *(function.body or function.results))
        self.names = set(given)
        while new := self._filled() - self.names:
            self.names |= new

    def _filled(self) -> set[str]:
        targets = (n for n in self.nodes if isinstance(getattr(n, "ctx", None), ast.Store))
        filled = [t for t in targets if (value := source_of(t)) and self._holds(value)]
        for call in self.function.calls:
            if last_name(call.func) in ("append", "extend", "copy_") and self._holds(*call.args):
                filled.append(call.func)
        roots = (root_name(target) for target in filled if not _is_into_gradient(target))
        return {root.id for root in roots if root and root.id != "self"}

    def _holds(self, *nodes: ast.AST) -> bool:
        return any(map(self._is_held, nodes))

    def _is_held(self, node: ast.AST) -> bool:
        if is_gradient(node):
            return True
        if isinstance(node, ast.Name):
            return node.id in self.names
        if isinstance(node, ast.Attribute) and (
            node.attr in _ABOUT_LAYOUT or node.attr.startswith("new")
        ):
            return False
        if isinstance(node, ast.Compare) or last_name(getattr(node, "func", node)) == "len":
            return False
        return self._holds(*ast.iter_child_nodes(node))

    def bends(self) -> bool:
        return any(map(self._is_bent, self.nodes))

    def _is_bent(self, node: ast.AST) -> bool:
        if isinstance(node, ast.BinOp):
            return self._is_bent_by(node.op, node.left, node.right)
        if isinstance(node, ast.AugAssign):
            return self._is_bent_by(node.op, node.target, node.value)
        if isinstance(node, ast.Compare):
            sides = (node.left, *node.comparators)
            orders = isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
            return orders and self._holds(*sides) and 0 not in map(constant, sides)
        return isinstance(node, ast.Call) and self._is_bent_in(node)

    def _is_bent_by(self, operator: ast.operator, left: ast.expr, right: ast.expr) -> bool:
        if isinstance(operator, ast.Add | ast.Sub):
            return self._holds(left) != self._holds(right)
        if isinstance(operator, ast.Mult):
            return self._holds(left) and self._holds(right)
        return self._holds(right) if isinstance(operator, ast.Div) else self._holds(left, right)

    def _is_bent_in(self, call: ast.Call) -> bool:
        name, owner = last_name(call.func), receiver(call)
        operands = [owner, *call.args] if owner and not self.flow.externals(owner) else call.args
        if _NOT_LINEAR.fullmatch(name) and self._holds(*operands):
            return True
        if name in _SUMS and len(operands) > 1:
            return self._holds(operands[0]) != self._holds(operands[-1])
        if self.depth == _MAX_CALL_DEPTH or not self._holds(*arguments(call)):
            return False
        return any(
            _Holders(self.flow, site.callee, site.taking(self._holds), self.depth + 1).bends()
            for site in self.flow.calls.resolved(call)
        )
