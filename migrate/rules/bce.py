"""CUDA autocast refuses `binary_cross_entropy` even in fp32, where Apex allowed it."""

import ast
from collections.abc import Callable
from functools import partial

from .. import codes
from ..analysis import values as v
from ..analysis.flow import Flow
from ..analysis.modules import Module, scope_of
from ..analysis.syntax import (
    arguments,
    last_name,
    receiver,
    unique,
)
from .context import Context
from .islands import is_protected, protect


def is_bce(flow: Flow, call: ast.Call) -> bool:
    if len(arguments(call)) < 2:
        return False
    if last_name(call.func) == "binary_cross_entropy":
        return any(name.startswith("torch.") for name in flow.externals(call.func))
    if not flow.project.files_with("BCELoss"):
        return False
    values = flow.values(call.func)
    names = flow.makers(values) + [x.name for x in values if isinstance(x, v.External)]
    return (
        any(
            name.startswith("torch.") and name.endswith(("BCELoss", ".binary_cross_entropy"))
            for name in names
        )
        and last_name(call.func) != "BCELoss"
    )


def run_bce_in_fp32(
    context: Context, modules: list[Module], is_outside: Callable[[ast.AST], bool]
) -> None:
    scopes = list(context.activity.scopes)
    for module in modules:
        if "BCELoss" in module.source.text or "binary_cross_entropy" in module.source.text:
            scopes += [s for s in module.scopes if s.outer and s not in context.activity.after]
    for call in (call for scope in unique(scopes) for call in scope.calls):
        cast = scope_of(call) not in context.activity or context.activity.covers(call)
        if cast and is_bce(context.flow, call) and not is_outside(call) and not is_protected(call):
            _protect(context, call)


def _protect(context: Context, call: ast.Call) -> None:
    for operand in arguments(call)[:2]:
        if not isinstance(operand, ast.Starred) and receiver(operand, "float") is None:
            context.edits.call_method(operand, ".float()")
    protect(context, call, partial(is_bce, context.flow))
    message = "binary cross entropy now runs in fp32 with autocast off, which refuses it"
    context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", call, message)
