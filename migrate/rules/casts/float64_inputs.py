"""Apex cast float64 inputs down. Under autocast they raise a dtype error."""

import ast

from ... import codes
from ...analysis.dtypes.float64 import (
    float64_conversions,
    is_float64_tensor,
    may_have_float64_weights,
    viewed,
)
from ...analysis.dtypes.floating import WITH_WEIGHTS
from ...analysis.dtypes.precision import Precision
from ...analysis.dtypes.torch_ops import LOWERED
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.passes import Kind
from ...analysis.python.modules import module_of, scope_of, text_of
from ...analysis.python.syntax import arguments, dotted, find, last_name, receiver, unique
from ...sources.nodes import walk
from ..context import Context
from .op_differences import is_changed, is_editable, tensors_among

_METHODS = ("matmul", "mm", "bmm", "mv", "addmm", "addmv", "addbmm", "baddbmm")


def narrow_float64_inputs(
    context: Context, precision: Precision, coverage: Coverage, sources: list[ast.Call]
) -> None:
    passes, project = context.passes, context.project
    # A program that asks for float64 may have its model in it when mixed precision is off.
    calls = [] if context.program.has_float64 else find(ast.Call, *coverage.regions)
    for call in calls:
        if passes.kind(call) is Kind.MODEL or passes.callees.is_torch_loss(call):
            for given in arguments(call):
                if is_float64_tensor(context.program, given):
                    context.edits.call_method(given, ".float()")
    _narrow_inside_networks(context, precision, coverage)
    for source in sources[:1]:
        is_shown = project.tree.is_target(module_of(source).path)
        message = (
            f"the tensor that is made at {project.describe(source)} holds NumPy's float64. Apex"
            " cast that down and autocast does not: add `.float()` if it reaches a layer or a loss"
        )
        context.plan.note(
            codes.FLOAT64_INPUT, source if is_shown else context.setup.anchor, message
        )


def _narrow_inside_networks(context: Context, precision: Precision, coverage: Coverage) -> None:
    program, flow = context.program, context.flow
    conversions = float64_conversions(program)
    files = (
        [*map(module_of, conversions), *context.program.model_files("forward")]
        if conversions
        else []
    )
    for node in (each for module in unique(files) for each in walk(module.tree)):
        factors = _factors(context, node)
        wide = [each for each in factors if is_float64_tensor(program, each)]
        if not (wide and is_changed(context, coverage, node) and is_editable(context, node)):
            continue
        others = [each for each in factors if each not in wide]
        if any(m.startswith("numpy.") for x in others for m in flow.makers(flow.values(x))):
            continue  # NumPy computes this product.
        # Elsewhere, as in a transform of the data, the other factor may be an array.
        is_in_a_pass = coverage.in_region(node) or coverage.is_run_by_torch(scope_of(node))
        if not (is_in_a_pass or any(map(precision.may_be_half, others))):
            continue
        # With mixed precision off, the other factor may be in float64 too.
        if donor := next(filter(None, map(_named_tensor, others)), None):
            cast = f".to({text_of(donor)}.dtype)"
        elif len(factors) == 1 or any(map(context.tensors.is_from_a_layer, others)):
            cast = "" if may_have_float64_weights(program) else ".float()"
        else:
            continue
        for factor in wide if cast else ():
            context.edits.call_method(factor, cast)
            message = "Apex cast this float64 tensor down and autocast does not, so it is cast here"
            context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", factor, message)


def _factors(context: Context, node: ast.AST) -> list[ast.expr]:
    """The tensors that a product multiplies, or the input of a layer that has weights."""
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.MatMult):
        return [node.left, node.right]
    if not isinstance(node, ast.Call):
        return []
    name, is_function = last_name(node.func), bool(context.flow.externals(node.func))
    is_product = name in (
        LOWERED - context.program.products_left_alone if is_function else _METHODS
    )
    if is_product and context.passes.callees.is_torch_op(node):
        operands = node.args if is_function else [*filter(None, [receiver(node)]), *node.args]
        return tensors_among(operands)[: 3 if name.startswith(("add", "badd")) else 2]
    has_wide_input = len(node.args) == 1 and is_float64_tensor(context.program, node.args[0])
    makers = context.passes.callees.makers(node) if has_wide_input else []
    return node.args if makers and all(map(WITH_WEIGHTS.fullmatch, makers)) else []


def _named_tensor(factor: ast.expr | None) -> ast.expr | None:
    """A variable that surely has its dtype. `x[0]` may be an item of a list."""
    if isinstance(factor, ast.Call):
        return None if receiver(factor, "to") else _named_tensor(viewed(factor))
    return factor if factor and dotted(factor) else None
