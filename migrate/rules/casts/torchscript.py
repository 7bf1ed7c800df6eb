"""O1 patched torch's Python functions, and so never reached TorchScript code. Autocast does."""

import ast

from ... import codes
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.passes import Effect
from ...analysis.python import values as v
from ...analysis.python.modules import Scope, body_scope
from ...analysis.python.syntax import Function, call_of, last_name, parent
from ..context import Context
from .op_differences import is_changed

_COMPILERS = ("script", "script_method", "trace", "load")
_MULTIPLIES = frozenset({Effect.MATMUL, Effect.MODEL, Effect.NETWORK})


def note_scripted_products(context: Context, coverage: Coverage) -> None:
    """Inside such code autocast cannot be turned off, so the user has to do that at the call."""
    modules = context.program.modules_with("jit", pattern=r"{}(\.(script|trace|load)| import)")
    for mention in (x for module in modules for name in _COMPILERS for x in module.mentions(name)):
        is_torchs = f"torch.jit.{last_name(mention)}" in context.flow.externals(mention)
        if is_torchs and _multiplies_under_autocast(context, coverage, mention):
            message = (
                "O1 did not cast TorchScript code, so its products of fp32 operands ran in fp32;"
                " they now run in half precision"
            )
            context.plan.note(codes.PRODUCTS_NOW_HALF, mention, message)


def _multiplies_under_autocast(context: Context, coverage: Coverage, compiler: ast.expr) -> bool:
    flow, call = context.flow, call_of(compiler)
    if call is None:
        function = parent(compiler)
        return isinstance(function, Function) and (
            _multiplies(context, body_scope(function))
            and is_changed(context, coverage, function.body[0])
        )
    if last_name(compiler) == "trace" and context.activity.covers(call):
        return False  # It recorded Apex's casts.
    given = [x for each in call.args[:1] for x in flow.values(each)]
    if functions := [body_scope(x.node) for x in given if isinstance(x, v.Callable)]:
        return any(_multiplies(context, function) for function in functions)
    scopes = [*context.activity.scopes, *(s for m in context.program.own_modules for s in m.scopes)]
    calls = (each for scope in scopes for each in scope.calls)
    runs = (each for each in calls if v.Returned(call) in flow.values(each.func))
    return any(is_changed(context, coverage, each) for each in runs)


def _multiplies(context: Context, function: Scope) -> bool:
    is_method = function.owner_class is not None and context.passes.may_run_layers(function)
    return is_method or not _MULTIPLIES.isdisjoint(context.passes.effects_of(function))
