"""Whether an expression is surely one floating tensor, which is all that `.float()` is safe on."""

from __future__ import annotations

import ast

from ..apex.program import Program
from ..forward.passes import Passes
from ..python.bindings import as_read, reaching, source_of, uses_of
from ..python.modules import scope_of
from ..python.syntax import (
    argument,
    arguments,
    branches,
    call_of,
    dotted,
    early_exits,
    exclusive,
    find,
    last_name,
    local_ancestors,
    loops_around,
    parent,
    receiver,
    start,
)
from .floating import Floating, FloatingOrigins
from .torch_ops import FLOATING, KEEPS_THE_TENSOR, RANKING, REFUSES_INTEGERS, SHAPING

_ONLY_OF_TENSORS = (KEEPS_THE_TENSOR | FLOATING | RANKING | {"argmax", "size", "item"}) - {
    *("cat", "stack", "einsum", "cuda", "sort", "multi_dot")
}
_PLACE_OF_INDICES = {
    **dict.fromkeys(("torch.nn.Embedding", "torch.nn.functional.one_hot"), 0),
    **dict.fromkeys(("torch.nn.NLLLoss", "torch.nn.NLLLoss2d", "torch.nn.functional.nll_loss"), 1),
    **dict.fromkeys(("torch.gather", "torch.index_select"), 2),
}
_Arms = list[tuple[ast.If | ast.IfExp, bool]]


class Tensors:
    """All questions answer False where they cannot tell, a cycle included."""

    def __init__(self, passes: Passes, program: Program) -> None:
        self.passes = passes
        self.flow = passes.flow
        self._origins = FloatingOrigins(passes.callees, program)
        self._layers = FloatingOrigins(passes.callees, program, only_layers=True)
        self._used: dict[tuple[ast.AST, bool], bool] = {}

    def is_floating(self, node: ast.AST) -> bool:
        if self._is_one(self._origins, node) or self._is_known_by_use(node, floating=True):
            return True
        operand = _kept_tensor(node)
        return operand is not None and self.is_floating(operand)

    def is_updated_in_place(self, update: ast.AST | None) -> bool:
        """`total += x` on a tensor, which keeps its dtype."""
        target = update.target if isinstance(update, ast.AugAssign) else None
        return isinstance(target, ast.Name) and self._origins.of(as_read(target)) is Floating.YES

    def is_from_a_layer(self, node: ast.AST) -> bool:
        """Then it is not in float64, unless the weights are."""
        return self._is_one(self._layers, node)

    def _is_one(self, origins: FloatingOrigins, node: ast.AST) -> bool:
        found = origins.of(node)
        is_tensor = found is Floating.IF_TENSOR and self._is_known_by_use(node, floating=False)
        return is_tensor or found is Floating.YES

    def is_tensor(self, node: ast.AST) -> bool:
        """Of any dtype."""
        return self.is_floating(node) or self._is_known_by_use(node, floating=False)

    def holds_indices(self, parameter: ast.arg) -> bool:
        """One tensor, that on every path is given to an op which refuses a floating one there."""
        uses = (x for x in uses_of(parameter) if self._is_index(x) and _sees_it(x, parameter))
        is_sure = _on_all_paths([_own_branches(use, parameter) for use in uses])
        members = (getattr(parent(use), "attr", None) for use in uses_of(parameter))
        return is_sure and ("data" in members or self._is_used_so(parameter, floating=False))

    def _is_index(self, node: ast.AST) -> bool:
        above, callees = parent(node), self.passes.callees
        if isinstance(above, ast.Subscript):  # `batch["ids"]` says nothing of the other items
            return above.value is node and has_axes(above) and self._is_index(above)
        if isinstance(above, ast.Attribute):
            is_view = above.attr in SHAPING & KEEPS_THE_TENSOR
            return is_view and self._is_index(call_of(above) or above)
        if not isinstance(above, ast.Call) or above.func is node:
            return False
        names = self.flow.externals(above.func) or callees.makers(above)
        places = (_PLACE_OF_INDICES.get(name, -1) for name in names)
        return bool(names) and all(at >= 0 and argument(above, at) is node for at in places)

    def _is_known_by_use(self, node: ast.AST, floating: bool) -> bool:
        bindings = reaching(node) if isinstance(node, ast.Name) and _is_read(node) else []
        return self._is_used_so(node, floating) or (
            bool(bindings) and all(self._is_used_so(each, floating) for each in bindings)
        )

    def _is_used_so(self, node: ast.AST, floating: bool) -> bool:
        """Whether something that is sure to follow would raise on anything else."""
        if (node, floating) not in self._used:
            self._used[node, floating] = False
            self._used[node, floating] = self._by_use(node, floating)
        return self._used[node, floating]

    def _by_use(self, node: ast.AST, floating: bool) -> bool:
        if isinstance(node, ast.arg) or (isinstance(node, ast.Name) and not _is_read(node)):
            uses = (use for use in uses_of(node) if _sees_it(use, node))
            needy = (use for use in uses if self._is_used_so(use, floating))
            return _on_all_paths([_own_branches(use, node) for use in needy])
        above = parent(node)
        if isinstance(above, ast.Assign):
            target = above.targets[0]
            return isinstance(target, ast.Name) and self._is_used_so(target, floating)
        if isinstance(above, ast.Subscript) and above.value is node:
            is_view = isinstance(node, ast.Call) and last_name(node.func) in ("view", "reshape")
            return (is_view or has_axes(above)) and self._is_used_so(above, floating)
        if isinstance(above, ast.Attribute):
            if above.attr in (REFUSES_INTEGERS if floating else _ONLY_OF_TENSORS):
                return call_of(above) is not None
            passes_on = above.attr in SHAPING & KEEPS_THE_TENSOR or above.attr == "cpu"
            return passes_on and self._is_used_so(call_of(above) or above, floating)
        call = parent(above) if isinstance(above, ast.keyword) and above.arg else above
        return isinstance(call, ast.Call) and self._is_argument_so(node, call, floating)

    def _is_argument_so(self, node: ast.AST, call: ast.Call, floating: bool) -> bool:
        if sites := self.passes.callees.in_project(call):
            taking = ([p for p in s.callee.parameters if s.argument(p) is node] for s in sites)
            return all(each and self._is_used_so(each[0], floating) for each in taking)
        if self.passes.callees.may_be_bce(call):
            return node in arguments(call)[:2]
        if argument(call, 0) is not node:
            return False
        if self.passes.callees.is_torch_loss(call) or call in self.passes.scale_losses:
            return True
        if receiver(call, "scale") and last_name(parent(call) or call) == "backward":
            return True
        if self.passes.callees.op_of_layer(call) in REFUSES_INTEGERS:
            return True
        is_function = receiver(call) is None or bool(self.flow.externals(call.func))
        return (
            is_function
            and self.passes.callees.is_torch_op(call)
            and last_name(call.func) in (REFUSES_INTEGERS if floating else _ONLY_OF_TENSORS)
        )


def _kept_tensor(node: ast.AST) -> ast.expr | None:
    """`x` in `x[0]`, `x.data` and `x.detach()`. If that is a floating tensor, so are these."""
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "data"):
        return node.value
    is_plain = isinstance(node, ast.Call) and argument(node, None, "dtype") is None
    return receiver(node, *KEEPS_THE_TENSOR) if is_plain else None


def is_written_into(value: ast.AST) -> bool:
    """`x` in `x[i] = y`, `x.view(-1).fill_(0)` and `out=x`. A cast would change only a copy."""
    above = parent(value)
    if isinstance(above, ast.keyword):
        callee = last_name(getattr(parent(above), "func", above))
        return above.arg == "out" and callee not in ("dict", "update")
    if isinstance(above, ast.Call) and above.args[:1] == [value]:
        return is_in_place(last_name(above.func))
    if not isinstance(above, ast.Subscript | ast.Attribute) or above.value is not value:
        return False
    if not isinstance(above.ctx, ast.Load):
        return True
    if (call := call_of(above)) is None:
        return is_written_into(above)
    name = last_name(above)
    return is_in_place(name) or (name in SHAPING | {"detach"} and is_written_into(call))


def is_in_place(method: str) -> bool:
    return method.endswith("_") and not method.startswith("_") and method != "requires_grad_"


def has_axes(item: ast.AST) -> bool:
    """`x[i, :n]`, which only a tensor or an array takes."""
    parts = getattr(item.slice, "elts", []) if isinstance(item, ast.Subscript) else []
    return any(isinstance(part, ast.Slice) for part in parts)


def may_be_a_tensor_index(index: ast.expr) -> bool:
    """Writing through one needs equal dtypes, where a slice or a number casts."""
    parts = index.elts if isinstance(index, ast.Tuple) else [index]
    return not all(isinstance(part, ast.Slice | ast.Constant) or _is_count(part) for part in parts)


def _is_count(index: ast.expr) -> bool:
    bindings = reaching(index) if isinstance(index, ast.Name) else []
    return bool(bindings) and all(map(_counts, bindings))


def _counts(target: ast.AST) -> bool:
    source, items = source_of(target), getattr(parent(target), "elts", [target])
    name = dotted(source.func) if isinstance(source, ast.Call) else None
    is_outermost = isinstance(parent(parent(target) or target), ast.For | ast.comprehension)
    return name == "range" or (name == "enumerate" and is_outermost and items[0] is target)


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _own_branches(use: ast.Name, binding: ast.AST) -> _Arms:
    return [arm for arm in reversed(branches(use)) if arm not in branches(binding)]


def _on_all_paths(uses: list[_Arms]) -> bool:
    """One of them is under no condition, or there are some in both arms of an `if`."""
    return [] in uses or any(
        all(_on_all_paths([a[1:] for a in uses if a[0] == (branch, t)]) for t in (True, False))
        for branch in {arms[0][0] for arms in uses}
    )


def _sees_it(use: ast.Name, binding: ast.AST) -> bool:
    """A use after an exit, or after another assignment, may never see this value."""
    tests = [each for each in local_ancestors(use) if isinstance(each, ast.BoolOp)]
    is_tested = any(each.id == use.id and each is not use for each in find(ast.Name, *tests))
    return (
        not is_tested
        and set(early_exits(use)) <= set(early_exits(binding))
        and scope_of(use) is scope_of(binding)
        and not any(_may_replace(each, binding, use) for each in reaching(use))
    )


def _may_replace(other: ast.AST, binding: ast.AST, use: ast.Name) -> bool:
    """Not if the two are the arms of one `if`, and the use comes before they run again."""
    is_next = start(binding) < start(use) and loops_around(binding) == loops_around(use)
    return other is not binding and not (
        (is_next and exclusive(other, binding)) or _averages_itself(other)
    )


def _averages_itself(target: ast.AST) -> bool:
    """`loss = loss.mean()` and `loss /= n` give a tensor with a gradient only if they get one."""
    above, value = parent(target), source_of(target)
    if isinstance(above, ast.AugAssign):
        return isinstance(above.op, ast.Div)
    is_divided = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Div)
    operand = getattr(value, "left", None) if is_divided else value and receiver(value, "mean")
    is_same = operand is not None and dotted(operand) == dotted(target)
    return is_same and isinstance(above, ast.Assign)
