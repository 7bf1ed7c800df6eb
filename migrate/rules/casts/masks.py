"""Masks such as `-1e9`, which raise when they fill scores that are now in half precision."""

import ast

from ... import codes
from ...analysis.dtypes.new_casts import follows_a_new_cast
from ...analysis.dtypes.precision import Precision
from ...analysis.dtypes.torch_ops import (
    HALF_MAX,
    LOWERED_ONLY_BY_AUTOCAST,
)
from ...analysis.python.bindings import assigned_value, reaching, sole_value
from ...analysis.python.modules import Module, module_of, scope_of, text_of
from ...analysis.python.syntax import (
    argument,
    branches,
    call_of,
    constant,
    dotted,
    find,
    last_name,
    receiver,
    same,
    unique,
    within,
)
from ..context import Context
from .op_differences import is_editable


def limit_masks(context: Context, precision: Precision) -> None:
    program = context.program
    if not context.project.files_with("register_half_function"):
        for module in unique([*program.model_files("einsum"), *program.modules_with("einsum")]):
            _limit_literals(context, module)
    if any(i.halves_weights for i in context.setup.initializes):
        _limit_masks_of_another_dtype(context, precision)


def is_below_half(fill: ast.expr) -> bool:
    """`-1e9`, which half precision cannot hold."""
    is_negative = isinstance(fill, ast.UnaryOp) and isinstance(fill.op, ast.USub)
    number = constant(fill.operand) if isinstance(fill, ast.UnaryOp) else None
    return is_negative and isinstance(number, int | float) and HALF_MAX < number < float("inf")


def _limit_literals(context: Context, module: Module) -> None:
    names = ("masked_fill", "masked_fill_")
    for method in (each for name in names for each in module.attributes.get(name, ())):
        call, scores = call_of(method), method.value
        fill = argument(call, 1, "value") if call else None
        if not (fill and is_below_half(fill) and dotted(scores) and is_editable(context, fill)):
            continue
        calls = scope_of(fill).calls
        has_product = any(last_name(each.func) in LOWERED_ONLY_BY_AUTOCAST for each in calls)
        if has_product or follows_a_new_cast(context.passes.callees, scores):
            _limit(context, fill, scores, f"`{text_of(fill)}` does not fit half precision")


def _limit(context: Context, fill: ast.expr, scores: ast.expr, reason: str) -> None:
    context.edits.replace(fill, "max(", fill, f", torch.finfo({text_of(scores)}.dtype).min)")
    message = f"{reason}, so it is limited to the range of the tensor that it fills"
    context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", fill, message)


def _limit_masks_of_another_dtype(context: Context, precision: Precision) -> None:
    """`finfo(x.dtype).min` fitted half scores only while the weights and inputs were half."""
    for call in context.program.calls_named("masked_fill", "masked_fill_"):
        scores, fill = receiver(call), argument(call, 1, "value")
        if scores is None or fill is None or not precision.cannot_rule_out_half(scores):
            continue
        if all(same(sole_value(each), sole_value(scores)) for each in _dtype_owners(fill)):
            continue
        message = "this follows the dtype of weights or inputs, which are now fp32"
        if dotted(scores) and context.project.tree.is_target(module_of(call).path):
            _limit(context, fill, scores, message)
        else:
            message += "; use the dtype of the tensor that it fills, or it may overflow"
            context.plan.note(codes.HALF_OUTPUTS, fill, message)


def _dtype_owners(fill: ast.expr) -> list[ast.expr]:
    """The tensors whose dtype a number is computed from, or chosen by."""
    parts, owners = [fill], []
    for part in parts:
        own = [each.value for each in find(ast.Attribute, part) if each.attr == "dtype"]
        owners += own
        names = (name for name in find(ast.Name, part) if name not in find(ast.Name, *own))
        for binding in (each for name in names for each in reaching(name)):
            tests = [b.test for b, _ in branches(binding) if not within(fill, b)]
            parts += [x for x in (assigned_value(binding), *tests) if x and x not in parts]
    return owners
