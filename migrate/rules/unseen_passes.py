"""Evaluation that Apex cast and no region reaches. It is more exact now, but the user is told."""

import ast
import re

from .. import codes
from ..analysis.modules import Scope
from ..analysis.syntax import Function, arguments, decorator_names, dotted, last_name, parameters
from .context import Context

_EVALUATES = re.compile(r"eval|test|valid|infer|predict", re.I)
_MAX_NOTES = 3


def note_unseen_passes(context: Context) -> None:
    found: list[tuple[ast.AST, str]] = []
    for call in (c for scope in context.activity.scopes for c in scope.calls):
        name = last_name(call.func)
        outside = any(
            not n.startswith(("torch.", "builtins.")) for n in context.flow.externals(call.func)
        )
        if (
            outside
            and _EVALUATES.search(name)
            and context.activity.casts_at(call)
            and any(dotted(given) and context.passes.is_model(given) for given in arguments(call))
        ):
            found.append(
                (call, f"`{name}` runs the model outside the project, and now does so in fp32")
            )
    project = context.project
    reached = (
        project.import_closure(context.setup.modules) if context.events.scale_losses else set()
    )
    for module in filter(
        None, map(project.module, sorted(reached.intersection(project.files_with("no_grad"))))
    ):
        for scope in module.scopes:
            if (
                scope not in context.activity
                and _evaluates(scope)
                and context.flow.calls.escapes(scope)
            ):
                found.append(
                    (
                        scope.node,
                        f"we cannot see training call `{scope.name}`; if it does, this pass"
                        " now runs in fp32",
                    )
                )
    for node, message in found[:_MAX_NOTES]:
        context.plan.note(codes.PASS_STAYS_FP32, node, message)


def _evaluates(function: Scope) -> bool:
    node = function.node
    if not isinstance(node, Function) or function.owner_class or not _EVALUATES.search(node.name):
        return False
    no_grad = "no_grad" in decorator_names(node) or any(
        last_name(c.func) == "no_grad" for c in function.calls
    )
    networks = {p.arg for p in parameters(node) if re.search("model|net", p.arg)}
    return no_grad and any(dotted(call.func) in networks for call in function.calls)
