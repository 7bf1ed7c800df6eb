"""Whether a condition keeps its value once `initialize` has run."""

import ast

from .activity import Activity
from .flow import is_self
from .modules import module_of, scope_of
from .syntax import Function, call_of, constant, find, is_pure, last_name, parent, walk_local

_CHANGED_BY_TORCH = frozenset({"training", "requires_grad", "grad", "dtype"})
_BUILTINS = frozenset({"bool", "int", "float", "str", "lower", "upper", "startswith", "get"})
_SETTERS = frozenset({"setattr", "delattr", "update", "pop", "setdefault"})


def is_steady(test: ast.expr, activity: Activity) -> bool:
    """Nothing that it reads is assigned by code that may run later."""
    if not is_pure(test) or any(last_name(c.func) not in _BUILTINS for c in find(ast.Call, test)):
        return False
    return not any(
        _may_change(node, activity)
        for node in walk_local(test)
        if parent(node) is not None and not call_of(node)
    )


def _may_change(node: ast.AST, activity: Activity) -> bool:
    if isinstance(node, ast.Name):
        home = scope_of(node).lookup(node.id)
        bindings = home.bindings[node.id] if home else []
        return any(isinstance(b, ast.Name) and _runs_later(b, activity) for b in bindings)
    if isinstance(node, ast.Attribute):
        return node.attr in _CHANGED_BY_TORCH or _is_set_later(node, node.attr, activity)
    key = constant(node)
    is_key = isinstance(key, str) and not isinstance(parent(node), ast.Compare | ast.Tuple)
    return is_key and _is_set_later(node, str(key), activity)


def _is_set_later(read: ast.AST, name: str, activity: Activity) -> bool:
    """As an attribute or under a key, of any object: the name is all that we go by."""
    modules = activity.flow.project.search(name) if name.isidentifier() else [module_of(read)]
    for node in (node for module in modules for node in ast.walk(module.tree)):
        if isinstance(node, Function):
            changes = node.name == name  # a property
        elif isinstance(node, ast.Attribute | ast.Subscript):
            is_target = not isinstance(node.ctx, ast.Load) and last_name(node) == name
            changes = is_target and _runs_later(node, activity)
        elif isinstance(node, ast.Call) and last_name(node.func) in _SETTERS:
            names = [*map(constant, node.args), *(keyword.arg for keyword in node.keywords)]
            changes = name in names and _runs_later(node, activity)
        else:
            changes = False
        if changes:
            return True
    return False


def _runs_later(node: ast.AST, activity: Activity) -> bool:
    """Whoever holds an object may call its methods at any time, but not its constructor."""
    scope = scope_of(node)
    if scope.name == "__init__" and scope not in activity.after:
        return activity.covers(node) and not is_self(getattr(node, "value", node))
    return activity.covers(node) or (scope.owner_class is not None and scope.name != "__init__")
