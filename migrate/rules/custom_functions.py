"""Apex's casts stayed on in the backward pass of an autograd Function. Autocast's do not."""

import ast

from .. import codes
from ..analysis.flow import Flow
from ..analysis.modules import Module, Scope, body_scope
from ..analysis.syntax import Function, decorator_names, find, last_name, unparse
from ..analysis.torch_ops import LOWERED
from ..edits import Edits
from .context import Context
from .plan import Obstacle
from .spelling import Spelling

_MAX_HELPER_DEPTH = 2
_CAST_DECORATORS = {
    "custom_fwd",
    "custom_bwd",
    "float_function",
    "half_function",
    "promote_function",
}


def methods_of(kind: ast.ClassDef) -> dict[str, Scope]:
    return {
        method.name: method
        for method in body_scope(kind).inner
        if isinstance(method.node, Function)
    }


def multiplies_matrices(flow: Flow, function: Scope, depth: int = 0) -> bool:
    if any(last_name(call.func) in LOWERED for call in function.calls) or find(
        ast.MatMult, *function.body
    ):
        return True
    if any(
        last_name(call.func).startswith("conv") and "grad" in unparse(call.func)
        for call in function.calls
    ):
        return True
    callees = [site.callee for call in function.calls for site in flow.calls.resolved(call)]
    return depth < _MAX_HELPER_DEPTH and any(
        multiplies_matrices(flow, callee, depth + 1) for callee in callees
    )


def restore_casts_in_backward(context: Context, modules: list[Module]) -> None:
    for kind in (kind for module in modules for kind in module.classes):
        methods = methods_of(kind)
        forward, backward = methods.get("forward"), methods.get("backward")
        if not (forward and backward and context.flow.classes.is_autograd_function(kind)):
            continue
        used = {
            name
            for m in (forward, backward)
            if isinstance(m.node, Function)
            for name in decorator_names(m.node)
        }
        if (
            used & _CAST_DECORATORS
            or "staticmethod" not in used
            or not multiplies_matrices(context.flow, backward)
        ):
            continue
        if "setup_context" in methods:
            message = (
                "this backward pass multiplies matrices, and `custom_bwd` does not work with"
                " `setup_context`"
            )
            raise Obstacle(codes.CONFLICTING_AUTOCAST, backward.node, message)
        add_custom_decorators(context.edits, context.spell, forward, backward)
        message = (
            f"`{kind.name}.backward` multiplies matrices, so it now runs under the forward pass's"
            " autocast"
        )
        context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", kind, message)


def add_custom_decorators(
    edits: Edits, spell: Spelling, forward: Scope | None, backward: Scope | None
) -> None:
    for method, name in ((forward, "custom_fwd"), (backward, "custom_bwd")):
        if method and isinstance(method.node, Function):
            edits.add_decorator(
                method.node, f"torch.amp.{name}(device_type={spell.device(method.node)})"
            )
