"""Arithmetic of a half tensor and an fp32 one, whose result O1 made fp32 and torch does not."""

import ast

from ... import codes
from ...analysis.dtypes.torch_ops import HALF_MAX, LOWERED, SHAPING
from ...analysis.forward.coverage import Coverage
from ...analysis.project.skipping import is_skipped
from ...analysis.python.bindings import as_read, sole_value
from ...analysis.python.syntax import arguments, constant, find, last_name, unique
from ..context import Context
from .op_differences import is_changed, is_editable
from .strict_writes import is_stored_tensor
from .widening import Widener

_PROMOTED = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_KEEPS_THE_DTYPE = SHAPING - {"to"}
_WORTH_PARSING = r"[-+*/]= ?.*(self\.|\de\+?\d)|\*\*=|/ ?\(?[\w.]+\.sum\(\w*\)"


def restore_promotions(context: Context, widener: Widener, coverage: Coverage) -> None:
    program = context.program
    parts = program.modules_with("forward", pattern=_WORTH_PARSING)
    code = [
        s for m in unique([*program.own_modules, *parts]) for each in m.scopes for s in each.body
    ]
    _widen_updated(context, widener, coverage, find(ast.AugAssign, *code))
    for quotient in find(ast.BinOp, *code):
        share, is_division = quotient.left, isinstance(quotient.op, ast.Div)
        if not (is_division and _is_a_total(context, quotient.right)):
            continue
        if is_changed(context, coverage, share) and widener.precision.may_be_half(share):
            widener.widen(share, is_tensor=True)


def _is_a_total(context: Context, divisor: ast.expr) -> bool:
    """torch rounds a tensor of no dimensions to the other's dtype, so a large sum to infinity."""
    total = sole_value(divisor)
    if isinstance(total, ast.BinOp) and isinstance(total.op, ast.Add):
        total = total.left  # with an epsilon
    if not (isinstance(total, ast.Call) and last_name(total.func) == "sum"):
        return False
    callees = context.passes.callees
    return callees.is_torch_op(total) and arguments(total) in ([], [callees.operand_of(total)])


def _widen_updated(
    context: Context, widener: Widener, coverage: Coverage, updates: list[ast.AugAssign]
) -> None:
    """Python bound the name to the fp32 copy that Apex updated."""
    for update in updates:
        name = update.target
        if not (isinstance(name, ast.Name) and isinstance(update.op, (*_PROMOTED, ast.Pow))):
            continue
        if not (is_changed(context, coverage, update) and is_editable(context, update)):
            continue
        old = as_read(name)
        is_promoted = isinstance(update.op, ast.Pow) or _is_fp32(widener, update.value)
        if not (is_promoted and widener.precision.may_be_half(old)):
            continue
        source = sole_value(old)
        if _is_of_weights(context, source):
            continue
        is_product = isinstance(source, ast.Call) and last_name(source.func) in LOWERED
        if (is_product or context.tensors.is_floating(old)) and not is_skipped(update):
            widener.widen_before(update, name)
            message = f"Apex made `{name.id}` fp32 here, and autocast would not, so it is cast"
            context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", update, message)
        else:
            message = f"if `{name.id}` is a half tensor, it now stays one; Apex made it fp32 here"
            context.plan.note(codes.HALF_OUTPUTS, update, message)


def _is_fp32(widener: Widener, value: ast.expr) -> bool:
    context, made = widener.context, sole_value(value)
    numbers = (constant(each) for each in find(ast.Constant, made))
    is_large = any(isinstance(n, int | float) and abs(n) > HALF_MAX for n in numbers)
    if is_large and isinstance(made, ast.BinOp) and isinstance(made.op, ast.Mult):
        return True  # a mask, which would be infinite in half precision
    is_tensor = context.tensors.is_floating(value)
    return _is_of_weights(context, made) or (
        is_tensor and not widener.precision.cannot_rule_out_half(value)
    )


def _is_of_weights(context: Context, value: ast.expr) -> bool:
    """By arithmetic, reshaping or an embedding, none of which lowers them."""
    callees = context.passes.callees
    if isinstance(value, ast.BinOp) and isinstance(value.op, _PROMOTED):
        return any(_is_of_weights(context, each) for each in (value.left, value.right))
    if not isinstance(value, ast.Call):
        return is_stored_tensor(context, value)
    if last_name(value.func) in _KEEPS_THE_DTYPE and callees.is_torch_op(value):
        operand = callees.operand_of(value)
        return operand is not None and _is_of_weights(context, operand)
    makers = callees.makers(value)
    return bool(makers) and all(each.startswith("torch.nn.Embedding") for each in makers)
