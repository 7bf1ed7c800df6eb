"""`if fp16: ... else: ...` collapses where both branches come out the same."""

import ast

from ...analysis.apex.names import MASTER_PARAMS, apex_aliases
from ...analysis.apex.setups import scaled_uses
from ...analysis.apex_classes.unfreezing import may_gain_parameters
from ...analysis.python.modules import scope_of
from ...analysis.python.syntax import (
    argument,
    branches,
    dotted,
    find,
    is_pure,
    receiver,
    shallow_copy,
    unique,
    unparse,
)
from ..context import Context
from .scale_loss import only_backward


def merge_twins(context: Context, flagged: list[ast.AST]) -> None:
    calls = (*context.events.scale_losses, *context.setup.calls(MASTER_PARAMS))
    needed = {pair for call in flagged for pair in branches(call)}
    anchors = [call for call in calls if needed.isdisjoint(branches(call))]
    for branch, truth in unique(pair for anchor in anchors for pair in branches(anchor)[:3]):
        if not is_pure(branch.test):
            continue
        if isinstance(branch, ast.IfExp):
            kept, other = (branch.body, branch.orelse) if truth else (branch.orelse, branch.body)
            if _plain(context, kept) == unparse(other):
                context.edits.replace(branch, other)
        elif not context.edits.is_edited(branch):
            ours, theirs = (branch.body, branch.orelse) if truth else (branch.orelse, branch.body)
            if _plain(context, *ours) == _plain(context, *theirs):
                context.edits.keep_only(branch, ours)


def model_behind(context: Context, call: ast.Call) -> ast.expr | None:
    """A model in sight whose `parameters()` are exactly what `master_params` yields here."""
    optimizers = context.setup.matching(call.args[0]) if call.args else []
    built = [each for o in optimizers for each in context.setup.optimizers.constructions(o)]
    scope = scope_of(call)
    twins = [c for branch, _ in branches(call)[:2] for c in find(ast.Call, branch)]
    candidates = [receiver(c, "parameters") for c in twins if not c.args]
    candidates += [
        receiver(c, "forward") or c.func for c in scope.calls if context.passes.is_model_call(c)
    ]
    for model in candidates:
        if (
            model is not None
            and dotted(model)
            and optimizers
            and all(context.setup.optimizers.holds_exactly(o, model) for o in optimizers)
            and not any(may_gain_parameters(context.flow, model, each) for each in built)
        ):
            return model
    return None


def _plain(context: Context, *nodes: ast.AST) -> str:
    """The code as it would read had it never used Apex."""
    return "\n".join(unparse(plain) for node in nodes for plain in _without_apex(context, node))


def _without_apex(context: Context, node: ast.AST) -> list[ast.AST]:
    if apex_aliases(node) or (isinstance(node, ast.Assign) and context.edits.is_dropped(node)):
        return []
    if isinstance(node, ast.With) and len(node.items) == 1:
        call = node.items[0].context_expr
        if (
            isinstance(call, ast.Call)
            and call in context.events.scale_losses
            and (only_backward(call) or scaled_uses(call) == [])
        ):
            return [plain for statement in node.body for plain in _without_apex(context, statement)]
    if isinstance(node, ast.Name):
        for call in context.events.scale_losses:
            if only_backward(call) is node:
                return [argument(call, 0, "loss") or node]
    if (
        isinstance(node, ast.Call)
        and node in context.setup.calls(MASTER_PARAMS)
        and (model := model_behind(context, node)) is not None
    ):
        return [ast.Call(ast.Attribute(model, "parameters"), [], [])]
    plain = shallow_copy(node)
    for name, value in ast.iter_fields(node):
        if isinstance(value, ast.AST):
            setattr(plain, name, _without_apex(context, value)[0])
        elif isinstance(value, list) and all(isinstance(item, ast.AST) for item in value):
            setattr(plain, name, [p for item in value for p in _without_apex(context, item)])
    return [plain]
