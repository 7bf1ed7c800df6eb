"""Adds `.float()` where Apex gave fp32 and a region would leave half precision."""

import ast
import enum
from collections.abc import Iterator

from .. import codes
from ..analysis.bindings import reaching, uses_of
from ..analysis.flow import is_self
from ..analysis.modules import Scope, scope_of, text_of
from ..analysis.precision import Half, Precision, has_floating_name
from ..analysis.syntax import (
    argument,
    arguments,
    call_of,
    constant,
    end,
    find,
    is_pure,
    last_name,
    parent,
    receiver,
    root_name,
    unique,
)
from ..analysis.tensors import has_integer_name, is_torch_loss, operand_of
from ..analysis.torch_ops import LOWERED, NEED_FP32, WIDENED_ON_CUDA
from .bce import is_bce
from .context import Context
from .plan import Obstacle
from .regions import Coverage

FORGETS_DTYPE = frozenset(
    {"float", "double", "long", "int", "item", "tolist", "argmax", "size", "shape", "bool", "type"}
)
_ALSO_OF_NUMPY = frozenset({"sum", "cumsum", "prod", "cumprod", "pow", "std", "var"})
_MAX_ALIASES = 4


class _Use(enum.Enum):
    """What an operation shows about its operand."""

    TO_CPU = "a tensor of any dtype"
    FLOATING = "a floating tensor"
    PARTNER = "a floating tensor, which must match the other operands"
    ANY = "perhaps integers, perhaps a NumPy array"


def widen_at_uses(
    context: Context, precision: Precision, coverage: Coverage, halves_weights: bool
) -> list[ast.expr]:
    """Outside a region nothing casts for us, and autocast never casts `.cpu()`."""
    return _Widener(context, precision, coverage).widen(halves_weights)


class _Widener:
    def __init__(self, context: Context, precision: Precision, coverage: Coverage) -> None:
        self.context = context
        self.precision = precision
        self.coverage = coverage
        self.uncast = uncast_scopes(context, coverage)
        # The CPU's autocast leaves softmax, sums and the like in half precision, in a region too.
        self.on_cpu = context.options.device == "cpu"

    def widen(self, halves_weights: bool) -> list[ast.expr]:
        widened: list[ast.expr] = []
        anywhere, outside = self.precision, self.precision.given((), self._runs_uncast)
        uses = [(operands, use) for operands, use in self._uses(halves_weights) if operands]
        # In source order, so that a value which is already widened is not widened again.
        uses.sort(key=lambda each: (scope_of(each[0][0]).module.path, end(each[0][0])))
        for operands, use in uses:
            known = anywhere if use is _Use.TO_CPU or self.on_cpu else outside
            halves = self._halves(known, operands, use)
            for operand in halves:
                if use is not _Use.TO_CPU or _is_known_as_floating(known, operand):
                    self.context.edits.call_method(operand, ".float()")
                else:
                    _widen_if_floating(self.context, operand)
            if halves:
                widened += halves
                anywhere = self.precision.given(widened, self.precision.counts)
                outside = self.precision.given(widened, self._runs_uncast)
        return widened

    def _runs_uncast(self, node: ast.AST) -> bool:
        return scope_of(node) in self.uncast and not self.coverage.in_region(node)

    def _uses(self, halves_weights: bool) -> Iterator[tuple[list[ast.expr], _Use]]:
        activity = self.context.activity
        for scope in activity.scopes:
            for call in filter(activity.casts_at, scope.calls):
                stays_half = self.on_cpu and last_name(call.func) in WIDENED_ON_CUDA
                if _leaves_for_the_cpu(call, halves_weights):
                    yield list(filter(None, [receiver(call)])), _Use.TO_CPU
                elif stays_half or self._runs_uncast(call):
                    yield _need_fp32(self.context, call)
            for operation in find(ast.BinOp, *scope.body) if scope in self.uncast else ():
                if not (activity.casts_at(operation) and self._runs_uncast(operation)):
                    continue
                if isinstance(operation.op, ast.Pow):
                    yield [operation.left], _Use.ANY
                elif isinstance(operation.op, ast.MatMult):
                    yield [operation.left, operation.right], _Use.PARTNER

    def _halves(self, known: Precision, given: list[ast.expr], use: _Use) -> list[ast.expr]:
        """The operands of one operation that get a cast."""
        for spread in given:
            if isinstance(spread, ast.Starred) and known.may_be_half(spread):
                message = "these operands must be fp32 here; pass them one by one"
                raise Obstacle(codes.FP32_ISLAND, spread, message)

        def is_tensor(operand: ast.expr) -> bool:
            return _is_tensor(self.context, known, operand, self.coverage)

        no_tensors = ast.Starred | ast.List | ast.Tuple | ast.Constant
        operands = [operand for operand in given if not isinstance(operand, no_tensors)]
        halves = list(filter(known.may_be_half, operands))
        if use is _Use.PARTNER and halves and is_tensor(halves[0]):
            return [operand for operand in operands if receiver(operand, "float") is None]
        if use in (_Use.PARTNER, _Use.ANY):
            return [half for half in halves if known.is_surely_floating(half) and is_tensor(half)]
        return halves


def _is_known_as_floating(precision: Precision, operand: ast.expr) -> bool:
    """By how it was made, how it is used or what it is called."""
    if precision.is_surely_floating(operand) and not _has_other_givers(precision, operand):
        return True
    if Half.TOKENS in precision.verdicts(operand):
        return False
    bindings = reaching(root) if (root := root_name(operand)) else []
    is_used_so = any(map(precision.tensors.is_used_as_floating, bindings))
    return is_used_so or _is_named_as_floating(operand)


def _is_named_as_floating(operand: ast.expr) -> bool:
    """By its own name, or by that of the variable which it goes into."""
    while (inner := _view_of(operand)) is not None:
        operand = inner
    whole: ast.AST = operand
    while isinstance(above := parent(whole), ast.Attribute):
        whole = call_of(above) or above
    targets = above.targets if isinstance(above, ast.Assign) else []
    names = [operand, *(target for target in targets if isinstance(target, ast.Name))]
    return any(map(has_floating_name, names)) and not any(map(has_integer_name, names))


def _has_other_givers(precision: Precision, operand: ast.expr) -> bool:
    """A helper that one caller gives an output may get labels from another."""
    return any(
        not (precision.may_be_half(given) and precision.is_surely_floating(given))
        and not precision.tensors.is_floating(given)
        for name in filter(precision.may_be_half, find(ast.Name, operand))
        for binding in reaching(name)
        if isinstance(binding, ast.arg) and binding is not scope_of(binding).self_parameter
        for site in precision.passes.activity.callers(scope_of(binding))
        if (given := site.argument(binding))
    )


def _widen_if_floating(context: Context, operand: ast.expr) -> None:
    while (inner := _view_of(operand)) is not None:
        operand = inner
    if is_pure(operand):
        text = text_of(operand)
        context.edits.replace(
            operand, f"({text}.float() if {text}.is_floating_point() else {text})"
        )
    else:
        message = (
            "Apex gave fp32 here; this may now be in half precision, so add `.float()` unless it"
            " holds integers"
        )
        context.plan.note(codes.HALF_OUTPUTS, operand, message)


def _view_of(operand: ast.expr) -> ast.expr | None:
    if isinstance(operand, ast.Attribute) and operand.attr == "data":
        return None if is_self(operand.value) else operand.value
    return receiver(operand, "detach", "clone", "contiguous", "squeeze", "view", "reshape")


def _is_tensor(
    context: Context, precision: Precision, operand: ast.expr, coverage: Coverage
) -> bool:
    """`x.sum()` and `x ** 2` are NumPy's too, and a helper may be given either."""
    operation = parent(operand)
    call = call_of(operation) if isinstance(operation, ast.Attribute) else operation
    if isinstance(call, ast.Call) and (
        context.flow.externals(call.func) or argument(call, None, "dim")
    ):
        return True
    if precision.tensors.is_floating(operand):
        return True
    names = find(ast.Name, operand)
    from_outside = any(
        isinstance(b, ast.arg)
        for name in names
        if precision.may_be_half(name)
        for b in reaching(name)
    )
    return (
        scope_of(operand) in coverage.opened
        and not from_outside
        and Half.OPAQUE not in precision.verdicts(operand)
    )


def _leaves_for_the_cpu(call: ast.Call, halves_weights: bool) -> bool:
    moves = receiver(call, "cpu") or (
        receiver(call, "to") and constant(call.args[0] if call.args else None) == "cpu"
    )
    leaves = bool(moves) or (halves_weights and receiver(call, "numpy") is not None)
    return leaves and not _forgets_dtype(call)


def _forgets_dtype(value: ast.expr, depth: int = 0) -> bool:
    """Whether all that follows comes out the same in half precision, as `tolist()` does."""
    above = parent(value)
    if isinstance(above, ast.Assign) and isinstance(above.targets[0], ast.Name):
        target = above.targets[0]
        is_local = len(above.targets) == 1 and scope_of(target).lookup(target.id) is scope_of(above)
        uses = uses_of(target) if is_local and depth < _MAX_ALIASES else []
        return bool(uses) and all(_forgets_dtype(use, depth + 1) for use in uses)
    if not isinstance(above, ast.Attribute):
        return False
    if above.attr in ("numpy", "detach", "data"):
        return _forgets_dtype(call_of(above) or above, depth)
    return above.attr in FORGETS_DTYPE or above.attr == "astype"


def _need_fp32(context: Context, call: ast.Call) -> tuple[list[ast.expr], _Use]:
    name, passes = last_name(call.func), context.passes
    if is_bce(context.flow, call):
        return arguments(call)[:2], _Use.FLOATING
    if is_torch_loss(passes, call):
        return arguments(call)[:1], _Use.FLOATING
    if name not in NEED_FP32 | LOWERED or not passes.is_torch_op(call):
        return [], _Use.ANY
    first = [operand] if (operand := operand_of(passes, call)) is not None else []
    if name in LOWERED | {"cosine_similarity", "dist", "cdist"}:
        count = {"einsum": len(call.args), "linear": 2, "addmm": 3, "baddbmm": 3}.get(name, 2)
        return unique([*first, *call.args])[:count], _Use.PARTNER
    return first, _Use.ANY if name in _ALSO_OF_NUMPY else _Use.FLOATING


def uncast_scopes(context: Context, coverage: Coverage) -> set[Scope]:
    """The functions that may run outside every region."""
    found = list(coverage.opened)
    for scope in found:
        for call in scope.calls:
            if context.activity.covers(call) and not coverage.in_region(call):
                found += [
                    s.callee for s in context.flow.calls.callees(call) if s.callee not in found
                ]
    return set(found)
