"""CUDA autocast refuses `binary_cross_entropy` even in fp32, where Apex allowed it."""

import ast
from collections.abc import Callable

from .. import codes
from ..analysis import values as v
from ..analysis.flow import Flow
from ..analysis.modules import Module, scope_of
from ..analysis.syntax import (
    arguments,
    blocks,
    find,
    last_name,
    local_ancestors,
    receiver,
    statement_of,
    unique,
    unparse,
)
from .context import Context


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
            own = [module.scope]
            for scope in own:
                own += scope.inner
            scopes += [s for s in own if s.outer and s not in context.activity.after]
    for call in (call for scope in unique(scopes) for call in scope.calls):
        cast = scope_of(call) not in context.activity or context.activity.covers(call)
        if cast and is_bce(context.flow, call) and not is_outside(call) and not _is_protected(call):
            _protect(context, call)


def _is_protected(call: ast.Call) -> bool:
    managers = [
        item
        for above in local_ancestors(call)
        if isinstance(above, ast.With)
        for item in above.items
    ]
    return any(
        ("autocast(" in (text := unparse(item)) and "False" in text) or "disable_casts" in text
        for item in managers
    )


def _protect(context: Context, call: ast.Call) -> None:
    statement, off = statement_of(call), context.spell.autocast(call, "False")
    for operand in arguments(call)[:2]:
        if not isinstance(operand, ast.Starred) and receiver(operand, "float") is None:
            context.edits.call_method(operand, ".float()")
    others = [c for c in find(ast.Call, statement) if c is not call and not is_bce(context.flow, c)]
    # Anything else in the statement that needs autocast keeps it.
    mixed = any(
        context.passes.kind(c) or context.passes.effects(c) or context.flow.calls.callees(c)
        for c in others
    )
    if (
        mixed
        or blocks(statement)
        or find(ast.MatMult, statement)
        or scope_of(call) is not scope_of(statement)
    ):
        context.edits.replace(call.func, f"{off}(", call.func, ")")
    else:
        context.edits.wrap([statement], f"with {off}:")
    message = "binary cross entropy now runs in fp32 with autocast off, which refuses it"
    context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", call, message)
