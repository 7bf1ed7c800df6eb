"""Calls of an object that cannot be traced, where the code shows that it is a network."""

import ast

from ..python.bindings import sole_value
from ..python.flow import is_self
from ..python.modules import Scope
from ..python.syntax import arguments, last_name, receiver, same
from .passes import Kind, Passes, called_object
from .weight_cache import runs_without_gradients


def untraced_passes(passes: Passes, function: Scope) -> list[ast.Call]:
    """It is put in `eval()`, or gradients are off and nothing else there could be the reason."""
    calls = list(filter(passes.activity.casts_at, function.calls))
    evaluated = [owner for call in calls if (owner := receiver(call, "eval")) is not None]
    inference = [call for call in calls if runs_without_gradients(call, function.node)]
    guessed = [c for c in calls if passes.kind(c) is Kind.NETWORK and not _is_built(passes, c)]
    is_explained = any(passes.is_pass(call) for call in inference if call not in guessed)
    return [
        call
        for call in calls
        if (
            any(same(called_object(call), owner) for owner in evaluated)
            or (call in inference and (not is_explained or is_looked_up(call)))
        )
        and (call in guessed or is_untraced(passes, call))
        and not any(map(passes.is_model, arguments(call)))
    ]


def _is_built(passes: Passes, call: ast.Call) -> bool:
    return passes.is_module(called_object(call))


def is_untraced(passes: Passes, call: ast.Call) -> bool:
    """An object that is called, and that may be anything. Not any method of anything."""
    owner, flow = receiver(call), passes.flow
    if not arguments(call) or (owner is not None and not is_self(owner)):
        return False
    if flow.externals(call.func) or flow.calls.callees(call) or passes.kind(call):
        return False
    if passes.callees.is_without_torch(call):
        return False
    # Unlike a class, a function such as `torch.load` or `getattr` may give anything.
    makers = (maker.rpartition(".")[2] for maker in passes.callees.makers(call))
    return passes.callees.is_opaque(call) or any(name[0].islower() for name in makers)


def is_looked_up(call: ast.Call) -> bool:
    """`getattr(owner, name)(...)`, `table[name](...)` or `registry.get(name)(...)`."""
    source = sole_value(call.func)
    if isinstance(source, ast.Call):
        return last_name(source.func) in ("getattr", "get", "eval")
    return isinstance(source, ast.Subscript)
