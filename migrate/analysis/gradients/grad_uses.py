"""What code does with a `.grad`, and whether that comes out the same on a scaled one."""

import ast
import re

from ..python.bindings import source_of
from ..python.flow import Flow, is_self, remembered
from ..python.modules import Scope, scope_of
from ..python.syntax import (
    arguments,
    call_of,
    constant,
    find,
    last_name,
    parent,
    receiver,
    root_name,
    unparse,
)
from . import libraries

_LINEAR = frozenset({"mul_", "div_", "detach_", "requires_grad_"})
_COPIES = frozenset(
    {"append", "extend", "copy_", "clone", "detach", "view", "view_as", "reshape", "flatten", "cat"}
    | {"split", "narrow", "contiguous", "to", "cuda", "cpu", "type", "float", "zero_", "mul", "div"}
    | {"zip", "enumerate", "list", "tuple", "items", "values", "wait", "zeros_like", "empty_like"}
    | {"_flatten_dense_tensors", "_unflatten_dense_tensors", "_take_tensors", "unflatten", "len"}
    | {"broadcast", "type_as", "setdefault", "isinstance"}
)
"""What an all-reduce does with gradients on their way, besides the sums."""
_STATISTICS = frozenset({"norm", "sum", "mean", "max", "min", "item", "isnan", "isinf", "isfinite"})
_SUMS = frozenset({"add", "add_", "sub", "sub_"})
_SETTERS = ("copy_", "add_", "sub_", "addcmul_", "addcdiv_")
_IS_ZERO_OR_GRADIENT = re.compile(r"\b((new_)?zeros(_like)?|zero_)\(|\.grad\b|^None$")
_ABOUT_LAYOUT = frozenset(
    {"shape", "size", "dtype", "device", "is_sparse", "numel", "nelement", "element_size", "dim"}
)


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


def is_set(gradient: ast.Attribute) -> bool:
    """Whether it gets, or is added, a value that does not come from a gradient."""
    above = parent(gradient)
    target = above if isinstance(above, ast.Attribute) and above.attr == "data" else gradient
    use = use_of(gradient)
    given: list[ast.expr] = []
    if isinstance(target.ctx, ast.Store):
        is_scaling = isinstance(use, ast.AugAssign) and isinstance(use.op, ast.Mult | ast.Div)
        given += [] if is_scaling else filter(None, [source_of(target)])
    elif isinstance(use, ast.Attribute) and use.attr in _SETTERS and (call := call_of(use)):
        given += call.args[:1]
    return any(not _IS_ZERO_OR_GRADIENT.search(unparse(value)) for value in given)


def is_edited_further(use: ast.AST | None) -> bool:
    """`p.grad.mul_(k).clamp_(a, b)`: a harmless method in place, and then one that is not."""
    harmless = _LINEAR | {"zero_"}
    while isinstance(use, ast.Attribute) and use.attr in harmless:
        use = parent(call_of(use) or use)
        if isinstance(use, ast.Attribute) and use.attr not in harmless:
            return True
    return False


def is_rescaled(use: ast.AST | None) -> bool:
    return isinstance(use, ast.AugAssign) or getattr(use, "attr", "") in ("mul_", "div_")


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
    return _Holders(flow, function, given).bends()


def reduces_gradients(flow: Flow, call: ast.Call) -> bool:
    """Whether the call is given gradients, and hands them to a collective of torch or Horovod."""
    names = flow.externals(call.func)
    if not any(map(libraries.is_collective, names)) and not flow.calls.resolved(call):
        return False
    function = scope_of(call)
    if "grad" not in function.module.attributes:
        return False
    return _holders_in(flow, function).reduces(call)


@remembered
def _holders_in(flow: Flow, function: Scope) -> "_Holders":
    return _Holders(flow, function, frozenset())


def _is_into_gradient(target: ast.AST) -> bool:
    """`p.grad = x` does not make a gradient of `p`."""
    return any(map(is_gradient, find(ast.Attribute, target)))


class _Holders:
    """The names in one function that may hold gradients, or something computed from them."""

    def __init__(
        self, flow: Flow, function: Scope, given: frozenset[str], callers: tuple[Scope, ...] = ()
    ) -> None:
        self.flow = flow
        self.function = function
        self.callers = callers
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
        return {root.id for root in roots if root and not is_self(root)}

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
        if isinstance(node, ast.Call) and last_name(node.func) in _STATISTICS:
            return False
        return self._holds(*ast.iter_child_nodes(node))

    def reduces(self, call: ast.Call) -> bool:
        if not self._holds(*arguments(call)):
            return False
        if any(map(libraries.is_collective, self.flow.externals(call.func))):
            return True
        return any(
            inner.reduces(each) for inner in self._callees(call) for each in inner.function.calls
        )

    def _callees(self, call: ast.Call) -> list["_Holders"]:
        callers = (*self.callers, self.function)
        sites = (site for site in self.flow.calls.resolved(call) if site.callee not in callers)
        return [_Holders(self.flow, s.callee, s.taking(self._holds), callers) for s in sites]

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
        if isinstance(node, ast.Return | ast.Yield | ast.FormattedValue):
            return not self.callers and node.value is not None and self._holds(node.value)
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
        if not self._holds(*operands, *arguments(call)):
            return False
        if self.flow.calls.resolved(call):
            return any(inner.bends() for inner in self._callees(call))
        if name in _SUMS and len(operands) > 1:
            return self._holds(operands[0]) != self._holds(operands[-1])
        is_collective = any(map(libraries.is_collective, self.flow.externals(call.func)))
        is_listed = name in _COPIES | _LINEAR | _ABOUT_LAYOUT or name.startswith("new")
        return not (is_collective or is_listed)
