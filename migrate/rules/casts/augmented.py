"""At O1 `half += fp32` gave a new tensor in fp32. Under autocast the sum would stay half."""

import ast
from collections.abc import Iterator

from ... import codes
from ...analysis.dtypes.torch_ops import LOWERED, SHAPING
from ...analysis.forward.coverage import Coverage
from ...analysis.project.skipping import is_skipped
from ...analysis.python.bindings import as_read, sole_value
from ...analysis.python.syntax import constant, find, last_name, unique
from ..context import Context
from .op_differences import is_changed, is_editable
from .strict_writes import is_stored_tensor
from .widening import Widener

_LARGEST_HALF = 65504
_PROMOTED = (ast.Add, ast.Sub, ast.Mult, ast.Div)
_KEEPS_THE_DTYPE = SHAPING - {"to", "type", "type_as"}
_WITH_A_WEIGHT_OR_MASK = r"\w ?[-+*/]= ?.*(self\.|\de\+?\d)"


def widen_augmented(context: Context, widener: Widener, coverage: Coverage) -> None:
    for update, name in _updates(context):
        if not (is_changed(context, coverage, update) and is_editable(context, update)):
            continue
        old = as_read(name)
        if not (_is_fp32(widener, update.value) and widener.precision.may_be_half(old)):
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


def _updates(context: Context) -> Iterator[tuple[ast.AugAssign, ast.Name]]:
    program = context.program
    parts = program.modules_with("forward", pattern=_WITH_A_WEIGHT_OR_MASK)
    for scope in (s for module in unique([*program.own_modules, *parts]) for s in module.scopes):
        for update in find(ast.AugAssign, *scope.body):
            if isinstance(update.op, _PROMOTED) and isinstance(update.target, ast.Name):
                yield update, update.target


def _is_fp32(widener: Widener, value: ast.expr) -> bool:
    context, made = widener.context, sole_value(value)
    numbers = (constant(each) for each in find(ast.Constant, made))
    is_large = any(isinstance(n, int | float) and abs(n) > _LARGEST_HALF for n in numbers)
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
