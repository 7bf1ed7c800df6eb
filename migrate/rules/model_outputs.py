"""At O2 and O3 Apex handed the model's outputs back in fp32."""

import ast

from .. import codes
from ..analysis.bindings import uses_of
from ..analysis.modules import text_of
from ..analysis.passes import Kind
from ..analysis.precision import Precision
from ..analysis.syntax import (
    arguments,
    last_name,
    parent,
    statement_of,
    unique,
)
from ..analysis.tensors import Tensors, has_integer_name, is_torch_loss
from .context import Context
from .widening import FORGETS_DTYPE

_OWN_LOSS = r"class \w*(Loss|Criterion)"


def model_outputs(context: Context) -> list[ast.expr]:
    """At O2 and O3 the model returned fp32. These calls and targets are known to be tensors."""
    tensors, found = context.tensors, list[ast.expr]()
    for call in (c for scope in context.activity.scopes for c in scope.calls):
        if not (context.activity.covers(call) and context.passes.is_model_call(call)):
            continue
        above = parent(call)
        target = above.targets[0] if isinstance(above, ast.Assign) else None
        if isinstance(target, ast.Tuple):
            for index, name in enumerate(target.elts):
                if isinstance(name, ast.Name) and _is_worth_it(
                    context, tensors, name, tensors.is_floating(call, index)
                ):
                    found.append(name)
        elif _is_worth_it(
            context,
            tensors,
            target if isinstance(target, ast.Name) else call,
            tensors.is_floating(call),
        ):
            found.append(call)
    return found


def _is_worth_it(context: Context, tensors: Tensors, node: ast.expr, floating: bool | None) -> bool:
    if floating is False or has_integer_name(node) or "loss" in last_name(node).lower():
        return False
    uses: list[ast.expr] = [*uses_of(node)] if isinstance(node, ast.Name) else [node]
    cast_anyway = all(
        (isinstance(above := parent(use), ast.Attribute) and above.attr in FORGETS_DTYPE)
        or (isinstance(above, ast.Call) and is_torch_loss(context.passes, above))
        or last_name(above.func if isinstance(above, ast.Call) else above or use)
        in ("argmax", "max", "topk")
        or isinstance(above, ast.Expr)
        for use in uses
    )
    return not cast_anyway and (bool(floating) or tensors.is_used_as_floating(node))


def widen_outputs(context: Context, outputs: list[ast.expr]) -> None:
    for output in outputs:
        if isinstance(output, ast.Name):
            context.edits.after(statement_of(output), f"{output.id} = {output.id}.float()")
        else:
            context.edits.call_method(output, ".float()")


def widen_loss_inputs(context: Context, precision: Precision, calls: list[ast.Call]) -> None:
    """At O2 a loss of the user's own got fp32 outputs, also those that `model_outputs` missed."""
    for call in unique(calls):
        is_function = (
            "loss" in last_name(call.func).lower()
            and context.flow.calls.resolved(call)
            and not context.passes.is_pass(call)
        )
        is_module = context.passes.kind(call) is Kind.CRITERION
        if not (is_function or is_module) or is_torch_loss(context.passes, call):
            continue
        for given in filter(precision.may_be_half, arguments(call)):
            if precision.tensors.is_floating(given) or precision.tensors.is_used_as_floating(given):
                context.edits.call_method(given, ".float()")
            elif context.flow.calls.resolved(call) or context.project.search("forward", _OWN_LOSS):
                message = (
                    f"at O2 this loss got `{text_of(given)}` in fp32; it may now be in half"
                    " precision, so cast its tensors with `.float()`"
                )
                context.plan.note(codes.HALF_OUTPUTS, given, message)
