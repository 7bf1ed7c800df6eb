"""Passes that Apex cast and no region reaches. They are more exact now, but the user is told."""

import ast
import re
from collections.abc import Iterator

from .. import codes
from ..analysis.modules import Scope
from ..analysis.passes import Kind, is_lazy_map
from ..analysis.syntax import Function, arguments, decorator_names, dotted, find, last_name
from .context import Context
from .regions import Coverage

_EVALUATES = re.compile(r"eval|test|valid|infer|predict", re.I)
_RUNS_MODEL = re.compile(
    r"eval|test|valid|infer|predict|pipeline|generat|sampl|beam|decod|extract|attack", re.I
)
_NETWORK = re.compile(r"(\w+\.)?\w*(model|net|network)")
_MAX_NOTES = 5

_Found = Iterator[tuple[ast.AST, str]]


def note_unseen_passes(context: Context, coverage: Coverage, casts_networks: bool) -> None:
    found = [
        *_left_out(context, coverage, casts_networks),
        *_run_by_outside_code(context, coverage),
        *_never_seen_called(context),
    ]
    for number, (node, message) in enumerate(found[:_MAX_NOTES], 1):
        rest = [context.project.describe(other, node) for other, _ in found[_MAX_NOTES:]]
        also = f" (likewise {', '.join(rest)})" if rest and number == _MAX_NOTES else ""
        context.plan.note(codes.PASS_STAYS_FP32, node, message + also)


def _left_out(context: Context, coverage: Coverage, casts_networks: bool) -> _Found:
    """Whatever the reason that no region could be put there."""
    passes = context.passes
    told = {(f.path, f.line) for f in context.plan.findings if f.code == codes.PASS_STAYS_FP32.id}
    for scope in coverage.opened:
        lines = {statement.lineno for statement in find(ast.stmt, *scope.body)}
        if any(path == scope.module.path and line in lines for path, line in told):
            continue
        for call in filter(context.activity.casts_at, scope.calls):
            kind = passes.kind(call)
            if is_lazy_map(call) and call.args and passes.is_model(call.args[0]):
                yield call, "`map` runs the model later, in fp32; make a list of its results"
                break
            was_cast = kind is Kind.MODEL or (
                casts_networks and kind is Kind.NETWORK and passes.surely_runs_network(call)
            )
            is_opened = any(s.callee in coverage.opened for s in context.flow.calls.callees(call))
            if was_cast and not is_opened and coverage.is_outside(call):
                yield call, "no region could be put around this pass, so it now runs in fp32"
                break


def _run_by_outside_code(context: Context, coverage: Coverage) -> _Found:
    for call in (c for scope in context.activity.scopes for c in scope.calls):
        name = last_name(call.func)
        outside = any(
            not n.startswith(("torch.", "builtins.")) for n in context.flow.externals(call.func)
        )
        if (
            outside
            and _RUNS_MODEL.search(name)
            and context.activity.casts_at(call)
            and not coverage.in_region(call)
            and any(dotted(given) and context.passes.is_model(given) for given in arguments(call))
        ):
            yield call, f"`{name}` runs the model outside the project, and now does so in fp32"


def _never_seen_called(context: Context) -> _Found:
    project = context.project
    reached = (
        project.import_closure(context.setup.modules) if context.events.scale_losses else set()
    )
    for module in filter(
        None, map(project.module, sorted(reached.intersection(project.files_with("no_grad"))))
    ):
        for scope in module.scopes:
            if scope not in context.activity and _evaluates(scope) and _is_hook(context, scope):
                message = (
                    f"we cannot see training call `{scope.name}`; if it does, this pass now runs"
                    " in fp32"
                )
                yield scope.node, message


def _is_hook(context: Context, function: Scope) -> bool:
    """It is handed on, or is a method of a class that is, and nothing calls it by name."""
    calls, owner = context.flow.calls, function.owner_class
    if owner is None:
        return calls.escapes(function)
    if context.passes.is_module_class(owner) or calls.callers(function):
        return False
    is_registered = bool(owner.decorator_list)
    return is_registered or any(map(context.activity.covers, context.project.mentions(owner.name)))


def _evaluates(function: Scope) -> bool:
    node = function.node
    if not isinstance(node, Function) or not (function.owner_class or _EVALUATES.search(node.name)):
        return False
    no_grad = "no_grad" in decorator_names(node) or any(
        last_name(c.func) == "no_grad" for c in function.calls
    )
    return no_grad and any(_NETWORK.fullmatch(dotted(call.func) or "") for call in function.calls)
