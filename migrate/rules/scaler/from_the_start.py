"""Optimizers that get a scaler where they are built, with mixed precision on or off."""

import ast

from ...analysis.apex.initialize import Initialize
from ...analysis.apex.optimizers import may_be_list
from ...analysis.gradients.origins import open_values
from ...analysis.python import values as v
from ...analysis.python.bindings import is_certainly_bound, reaching, source_of
from ...analysis.python.modules import is_elif, scope_of
from ...analysis.python.syntax import (
    block_of,
    enclosing_statements,
    find,
    is_pure,
    last_name,
    parent,
    start,
    targets_in,
    within,
)
from ..context import Context, real_scope
from .checkpoints import LOSS_SCALERS
from .storage import Home

_REPORTS = ("print", "info", "warning", "format")
_EXITS = (ast.Return, ast.Break, ast.Continue, ast.Yield, ast.YieldFrom)


def switches_of(home: Home) -> dict[Initialize, ast.If]:
    """The `if args.fp16:` around each `initialize`, if every scaler can be made above its own."""
    found = {i: branch for i in home.initializes if (branch := _switch_around(home.context, i))}
    return found if len(found) == len(home.initializes) == len(home.scopes) else {}


def _switch_around(context: Context, initialize: Initialize) -> ast.If | None:
    branch, (optimizer, *more) = parent(initialize.statement), initialize.optimizers
    if more or not isinstance(branch, ast.If) or not isinstance(optimizer, ast.Name):
        return None
    terms = context.guards.around(initialize.call, branch) + context.guards.own_terms(initialize)
    terms += [each for name, each in initialize.options.items() if "loss_scale" in name]
    earlier = (each for each in branch.body if start(each) < start(initialize.statement))
    fits = (
        initialize.statement in branch.body
        and not is_elif(branch)
        and not any(isinstance(each, ast.Try) for each in enclosing_statements(branch))
        and all(map(_only_imports_or_reports, earlier))
        and all(map(is_pure, terms))
        and not any(use.name == LOSS_SCALERS for use in context.setup.uses)
        and is_certainly_bound(optimizer.id, branch)
        and not may_be_list(context.flow, optimizer)
        and _is_built_above(context, optimizer, branch)
    )
    return branch if fits else None


def _only_imports_or_reports(statement: ast.stmt) -> bool:
    """Other code may change the options that the scaler reads, or skip `initialize`."""
    raised = find(ast.Call, *find(ast.Raise, statement))
    calls = (call for call in find(ast.Call, statement) if call not in raised)
    is_plain = not (targets_in(statement) or _leaves(statement))
    return is_plain and all(last_name(call.func) in _REPORTS for call in calls)


def _leaves(*statements: ast.stmt) -> bool:
    return any(isinstance(node, _EXITS) for node in find(ast.AST, *statements))


def has_scaler(home: Home, holder: ast.expr) -> bool:
    """Whether every object that it may be has come past one of those."""
    context, flow = home.context, home.context.flow
    own = {x for initialize in home.initializes for x in flow.values(initialize.optimizers[0])}
    starters = {*context.activity.after}
    for value in set(flow.values(holder)) - own:
        root = v.origin(value)
        if isinstance(root, v.Unknown) and isinstance(root.node, ast.arg):
            function = scope_of(root.node)
            sites = flow.calls.sites(function)
            is_traced = set(flow.calls.callers(function)) == set(sites)
            is_spelled = all(site.argument(root.node) for site in sites)  # not in `*args`
            is_known = is_traced and is_spelled and not flow.calls.escapes(function)
            if not (is_known and home.has_all_callers_in_sight(function)):
                return False
        elif isinstance(root, v.Returned):  # A factory makes another one at each of its calls.
            if not starters.issuperset(site.callee for site in flow.calls.callees(root.call)):
                return False
        elif not isinstance(root, v.Initialized):
            return False
    return own.issuperset(open_values(flow, holder)) and context.activity.owns(real_scope(holder))


def _is_built_above(context: Context, optimizer: ast.Name, branch: ast.If) -> bool:
    """By calls in the same block, with no way out in between."""
    block = block_of(branch)
    above = block[: block.index(branch)]
    for binding in reaching(optimizer):
        first = next((n for n, each in enumerate(above) if within(binding, each)), None)
        if first is None or not isinstance(source_of(binding), ast.Call) or _leaves(*above[first:]):
            return False
    made = open_values(context.flow, optimizer)
    return all(isinstance(each, v.Returned | v.Instance) for each in made)
