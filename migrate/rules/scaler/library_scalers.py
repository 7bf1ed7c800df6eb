"""timm's `ApexScaler` becomes its `NativeScaler`. No other library's use of Apex is known."""

import ast
from typing import NoReturn

from ... import codes
from ...analysis.apex.outside_users import is_timms, outside_users, runs_timms_scaler
from ...analysis.python.bindings import reaching, read_at
from ...analysis.python.modules import bound_name, module_of, scope_of
from ...analysis.python.syntax import argument, parent, unparse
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
    calls = (call for scope in context.activity.scopes for call in scope.calls)
    steps = [call for call in calls if runs_timms_scaler(context.flow, call)]
    clipping = (call for call in steps if argument(call, 2, "clip_grad") is not None)
    return (
        (context.options.device, context.options.dtype) == ("cuda", "float16")
        and not context.setup.uses
        and not any("loss_scale" in each.options for each in context.setup.initializes)
        and all(argument(call, None, "parameters") is not None for call in clipping)
    )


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
