"""Apex's code behind a flag that nothing turns on."""

import ast
from itertools import takewhile

from ... import codes
from ...analysis.apex.names import SCALE_LOSS
from ...analysis.apex.setups import Setup, scaled_optimizers
from ...analysis.conditions.guards import conjuncts, scales_by_itself
from ...analysis.gradients.libraries import makes_optimizer
from ...analysis.gradients.origins import built_by, open_values
from ...analysis.python import values as v
from ...analysis.python.bindings import assigned_value
from ...analysis.python.modules import Module, module_of, scope_of, text_of
from ...analysis.python.syntax import (
    branches,
    constant,
    dotted,
    find,
    is_pure,
    receiver,
    statement_of,
)
from ..plan import Obstacle, Plan


def drop_unusable_branches(setup: Setup) -> Plan | None:
    """Keep the plain backward pass alone, where the other could only ever have raised."""
    calls, plan = setup.calls(SCALE_LOSS), Plan()
    if setup.optimizers.all or setup.initializes or len(calls) < len(setup.uses):
        return None
    if any({"autocast", "GradScaler"} & {*m.names, *m.attributes} for m in setup.modules):
        return None  # With the flag on, half precision could then run without a scale.
    for call in calls:
        branch, truth = next(iter(branches(call)), (None, False))
        if not (isinstance(branch, ast.If) and truth and _never_runs(setup, call, branch)):
            return None
        plan.edits.keep_only(branch, branch.orelse)
        message = (
            f"no `amp.initialize` leads here, so this failed if `{text_of(branch.test)}` was true;"
            " the branch is gone, and training is in fp32 either way"
        )
        plan.note(codes.NO_INITIALIZE, call, message)
    return plan


def _never_runs(setup: Setup, call: ast.Call, branch: ast.If) -> bool:
    """An optimizer that comes from outside the project may have been initialized there."""
    makers = [m for given in scaled_optimizers(call) for m in built_by(setup.flow, given)]
    flags = open_values(setup.flow, branch.test)
    return (
        branch.body[-1] is statement_of(call)
        and all(isinstance(each, ast.Import | ast.ImportFrom) for each in branch.body[:-1])
        and any(receiver(each, "backward") for each in find(ast.Call, *branch.orelse))
        and bool(makers and dotted(branch.test))
        and all(map(makes_optimizer, makers))
        and all(isinstance(x, v.Constant) and not x.node.value for x in flags)
    )


def drop_switched_off(setup: Setup, obstacle: Obstacle) -> Plan | None:
    """A setup that has no native form, and that a hard-coded `False` keeps from running."""
    nodes = [*(each.call for each in setup.initializes), *(use.node for use in setup.uses)]
    switches = [
        {name for branch, truth in branches(node) for name in _switches(setup, branch, truth)}
        for node in nodes
    ]
    if not setup.initializes or len(setup.modules) > 1 or not set.intersection(*switches):
        return None
    switch, plan = min(set.intersection(*switches)), Plan()
    _drop_arms(setup, plan, setup.modules[0], switch)
    plan.summary = f"removed Apex's code, which never ran: `{switch}` is always False"
    message = (
        f"turning `{switch}` on no longer gives mixed precision, since its branches are gone; to"
        f" keep them, use `--strategy shim`, or mend this first: {obstacle.message}"
    )
    plan.note(codes.SWITCHED_OFF, obstacle.node, message)
    return plan


def drop_dead_scaler(setup: Setup, plan: Plan) -> None:
    """The project's own GradScaler code, which a hard-coded `False` keeps from running."""
    for call in setup.calls(SCALE_LOSS):
        for branch, truth in branches(call):
            if not truth and any(map(scales_by_itself, find(ast.Call, branch))):
                for switch in _switches(setup, branch, True):
                    _drop_arms(setup, plan, module_of(call), switch)
                    message = f"`{switch}` is always False, so the code behind it is gone"
                    plan.note(codes.SWITCHED_OFF, branch, message)


def _drop_arms(setup: Setup, plan: Plan, module: Module, switch: str) -> None:
    for branch in (n for n in ast.walk(module.tree) if isinstance(n, ast.If)):
        for truth in (True, False):
            if switch in _switches(setup, branch, truth):
                plan.edits.answer(branch, not truth)


def _switches(setup: Setup, branch: ast.If | ast.IfExp, truth: bool) -> list[str]:
    """The variables that keep this arm from running."""
    terms = conjuncts(branch.test, truth) if isinstance(branch, ast.If) else []
    idle = takewhile(is_pure, terms)  # A call before the switch runs all the same.
    return [t.id for t in idle if isinstance(t, ast.Name) and _is_always_false(setup, t)]


def _is_always_false(setup: Setup, name: ast.Name) -> bool:
    """And out of reach of other files, and of code that sets variables by name."""
    module, home = module_of(name), scope_of(name).lookup(name.id)
    bindings = home.bindings.get(name.id, []) if home else []
    return (
        bool(bindings)
        and all(constant(assigned_value(binding)) is False for binding in bindings)
        and setup.flow.project.files_with(name.id) == [module.path]
        and not module.lookups_by_name
        and {"vars", "setattr"}.isdisjoint(module.names)
        and {name.id, "__dict__"}.isdisjoint(module.attributes)
        and module.path.suffix == ".py"  # A notebook's cells are given parameters from outside.
    )
