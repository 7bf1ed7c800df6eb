"""timm's `ApexScaler` becomes its `NativeScaler`. No other library's use of Apex is known."""

import ast
from typing import NoReturn

from ... import codes
from ...analysis.apex.outside_users import is_timms, outside_users, runs_timms_scaler
from ...analysis.conditions.invariance import is_steady, varies_by_call
from ...analysis.python.bindings import reaching, read_at
from ...analysis.python.modules import bound_name, module_of, scope_of
from ...analysis.python.syntax import (
    argument,
    branches,
    early_exits,
    loops_around,
    parent,
    receiver,
    unparse,
)
from ..context import Context
from ..outcome import OutOfSight

_NATIVE = "NativeScaler"


def replace_library_scalers(context: Context) -> None:
    users = outside_users(context.setup)
    for built in users:
        if not (is_timms(context.flow, built.func) and _native_one_does_the_same(context)):
            _give_up(built)
        _replace(context, built, users)
        message = (
            f"this is now timm's `{_NATIVE}`. It clips the `parameters` that it is given, and a run"
            " that resumes from a checkpoint of Apex starts with the initial loss scale"
        )
        context.plan.note(codes.SAVED_SCALE_DROPPED, built, message)


def _native_one_does_the_same(context: Context) -> bool:
    calls = [call for scope in context.activity.scopes for call in scope.calls]
    steps = [call for call in calls if runs_timms_scaler(context.flow, call)]
    clipping = (call for call in steps if argument(call, 2, "clip_grad") is not None)
    plain = [c for c in calls if context.passes.is_backward(c) and context.activity.covers(c)]
    return (
        (context.options.device, context.options.dtype) == ("cuda", "float16")
        and not context.setup.uses
        and not any("loss_scale" in each.options for each in context.setup.initializes)
        and all(argument(call, None, "parameters") is not None for call in clipping)
        # It divides the whole gradient by the scale. Apex divided only what it had just added.
        and all(map(_starts_from_zero, steps))
        and all(any(_runs_instead(context, call, step) for step in steps) for call in plain)
    )


def _starts_from_zero(step: ast.Call) -> bool:
    """A `zero_grad` runs whenever it does."""
    return any(
        set(branches(call)) <= set(branches(step))
        and set(early_exits(call)) <= set(early_exits(step))
        and loops_around(call) == loops_around(step)
        for call in scope_of(step).calls
        if receiver(call, "zero_grad")
    )


def _runs_instead(context: Context, backward: ast.Call, step: ast.Call) -> bool:
    """For the whole run, as in the `else` of `if loss_scaler is not None:`."""
    tests = (
        branch.test for branch, truth in branches(step) if (branch, not truth) in branches(backward)
    )
    activity = context.activity
    return any(is_steady(test, activity) and not varies_by_call(test, activity) for test in tests)


def _replace(context: Context, built: ast.Call, users: list[ast.Call]) -> None:
    name, edits = built.func, context.edits
    if isinstance(name, ast.Attribute):
        edits.replace(name, name.value, f".{_NATIVE}")
        return
    alias, *others = (reaching(name) if isinstance(name, ast.Name) else []) or [name]
    statement = parent(alias)
    if others or not (isinstance(alias, ast.alias) and isinstance(statement, ast.ImportFrom)):
        _give_up(built)
    if not set(module_of(built).mentions(bound_name(alias))) <= {each.func for each in users}:
        _give_up(built)  # A test of its class would change its answer.
    edits.replace(name, _NATIVE)
    if not scope_of(built).lookup(_NATIVE):
        edits.replace(alias, _NATIVE)
    elif not is_timms(context.flow, read_at(_NATIVE, built)):
        _give_up(built)
    elif statement.names == [alias]:
        edits.remove(statement)
    else:
        edits.remove_item(statement.names, alias, alias is statement.names[-1])


def _give_up(built: ast.Call) -> NoReturn:
    message = (
        f"`{unparse(built.func)}` is another library's, and may call the real Apex; use that"
        " library's class for `torch.amp`"
    )
    raise OutOfSight(codes.NO_SCALE_LOSS, built, message)
