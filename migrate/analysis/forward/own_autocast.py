"""The autocast blocks that a project already has."""

import ast
from dataclasses import dataclass

from ..facts import Facts
from ..python import values as v
from ..python.bindings import assigned_value, reaching, sole_value
from ..python.flow import Flow
from ..python.modules import Scope, scope_of
from ..python.syntax import argument, arguments, branches, may_follow, parent, root_name

_AUTOCAST = ("torch.cuda.amp.autocast",)
_IDLE = frozenset({("contextlib.suppress",), ("contextlib.nullcontext",)})


@dataclass(frozen=True)
class OwnAutocast:
    enabled: ast.expr | None
    is_direct: bool
    """The `with` itself calls autocast, and can call nothing else."""

    @property
    def is_fixed(self) -> bool:
        return self.is_direct and (self.enabled is None or isinstance(self.enabled, ast.Constant))


def own_autocast(flow: Flow, block: ast.With) -> OwnAutocast | None:
    for manager in (item.context_expr for item in block.items):
        for call in (x.call for x in flow.values(sole_value(manager)) if isinstance(x, v.Returned)):
            if _is_autocast(flow, call):
                is_direct = manager is call and len(flow.values(call.func)) == 1
                return OwnAutocast(switch_of(flow, call), is_direct)
    return None


def switch_of(flow: Flow, call: ast.Call) -> ast.expr | None:
    """The `enabled` of a call of torch's autocast."""
    position = 0 if any("cuda.amp" in name for name in flow.externals(call.func)) else None
    return argument(call, position, "enabled") if _is_autocast(flow, call) else None


def _is_autocast(flow: Flow, call: ast.Call) -> bool:
    return any(n.startswith("torch.") and n.endswith("autocast") for n in flow.externals(call.func))


def chosen_manager(facts: Facts, block: ast.With) -> tuple[str, ast.expr] | None:
    """The variable beside `initialize` that the block runs, and the autocast that it may hold.

    It holds that or a manager that does nothing, and stays as `initialize` leaves it.
    """
    initialize, *others = facts.setup.initializes
    manager = block.items[0].context_expr
    if others or block.items[1:] or not isinstance(manager, ast.Call) or arguments(manager):
        return None
    name = _variable_behind(facts, manager.func, initialize.scope, set())
    bindings = initialize.scope.bindings.get(name, []) if name else []
    if any(scope_of(b) is not initialize.scope or may_follow(b, initialize.call) for b in bindings):
        return None
    values = map(assigned_value, bindings)
    kinds = {tuple(facts.flow.externals(value)) if value else (): value for value in values}
    autocast = kinds.pop(_AUTOCAST, None)
    root = root_name(autocast) if autocast else None
    is_at_hand = root is not None and all(
        isinstance(b, ast.alias) and not branches(b) for b in reaching(root)
    )
    return (name, autocast) if autocast and is_at_hand and set(kinds) <= _IDLE else None


def _variable_behind(facts: Facts, given: ast.expr | None, home: Scope, seen: set[Scope]) -> str:
    """The variable of `home` that every call after `initialize` hands down to here."""
    if not isinstance(given, ast.Name) or (scope := scope_of(given)) in seen:
        return ""
    if any(isinstance(parent(x), ast.Compare) for x in scope.module.mentions(given.id)):
        return ""  # A test of what it holds would change its answer.
    if scope is home:
        return given.id
    parameter, *others = reaching(given) or [given]
    if others or not isinstance(parameter, ast.arg) or parameter not in scope.parameters:
        return ""
    arguments_given = (site.argument(parameter) for site in facts.activity.callers(scope))
    names = {_variable_behind(facts, each, home, seen | {scope}) for each in arguments_given}
    return names.pop() if len(names) == 1 and not facts.flow.calls.escapes(scope) else ""
