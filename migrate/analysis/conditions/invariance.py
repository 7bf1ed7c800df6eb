"""Whether a condition keeps its value once `initialize` has run."""

import ast
from collections.abc import Iterator

from ...sources.nodes import walk
from ..apex.activity import Activity
from ..project.plain_text import Around
from ..python import values as v
from ..python.bindings import reaching, sole_value
from ..python.flow import Flow, is_self
from ..python.memo import Worklist
from ..python.modules import Module, Scope, module_of, scope_of
from ..python.syntax import (
    NOT_CONSTANT,
    Function,
    ancestors,
    arguments,
    branches,
    call_of,
    constant,
    default_of,
    dotted,
    early_exits,
    find,
    is_docstring,
    last_name,
    local_ancestors,
    loops_around,
    parent,
    root_name,
    start,
    unique,
    unparse,
    walk_local,
    within,
)

_CHANGED_BY_TORCH = frozenset({"training", "requires_grad", "grad", "dtype"})
_BUILTINS = frozenset(
    {"bool", "int", "float", "str", "lower", "upper", "startswith", "get", "getattr", "hasattr"}
    | {"is_available", "device_count"}
)
_AS_KEY = Around(("", r"['\"]\s*\]"))
_SETTERS = ("setattr", "delattr", "update", "pop", "setdefault")
_MAY_SET = Around(
    (r"(?<=\.)|(?<=\.\s)", r"\b(?![.(])"),
    (r"(?<=['\"])", r"['\"]"),
    (r"(?<=def\s)", r"\b"),
    (r"(?<!\w)", r"\s(\[|=[^=])"),
)


def is_steady(test: ast.expr, activity: Activity, seen: frozenset[Scope] = frozenset()) -> bool:
    """Nothing that it reads is assigned by code that may run later."""
    calls = (call for call in find(ast.Call, test) if last_name(call.func) not in _BUILTINS)
    if find(ast.NamedExpr, test) or not all(_is_steady_getter(c, activity, seen) for c in calls):
        return False
    return not any(
        _may_change(node, activity)
        for node in walk_local(test)
        if parent(node) is not None and not call_of(node)
    )


def varies_by_call(test: ast.expr, activity: Activity) -> bool:
    """It reads a parameter that gets a loop's variable, or now one literal and now another."""
    names = [name for name in find(ast.Name, test) if parent(name) is not None]
    bindings = [binding for name in names for binding in reaching(name)]
    for binding in bindings:
        function = scope_of(binding).node
        if not (isinstance(binding, ast.arg) and isinstance(function, Function)):
            continue
        sites = activity.flow.calls.callers(scope_of(binding))
        given = [site.argument(binding) for site in sites]
        spelled = [each or default_of(function, binding) for each in given]
        literals = {constant(each) for each in spelled}
        if len(literals) > 1 and NOT_CONSTANT not in literals:
            return True
        for name in find(ast.Name, *filter(None, given)):
            sources = reaching(name)
            if any(within(each, loop) for each in sources for loop in loops_around(name)):
                return True
            bindings += [source for source in sources if source not in bindings]
    return False


def is_used_up(guard: ast.expr, call: ast.AST) -> bool:
    """`not self.ready`, in a function that sets `self.ready = True` whenever it makes the call."""
    spelled = unparse(guard)
    for statement in find(ast.Assign, *scope_of(call).body):
        if not any(unparse(target) in spelled for target in statement.targets):
            continue
        is_handler = any(isinstance(a, ast.ExceptHandler) for a in local_ancestors(statement))
        if is_handler or not set(branches(statement)) <= set(branches(call)):
            continue
        value = constant(statement.value)
        for name in map(unparse, statement.targets):
            falsified = {True: f"not {name}", False: name, None: f"{name} is not None"}
            spent = falsified[value] if isinstance(value, bool | None) else f"{name} is None"
            if spelled == spent and _is_tested_before(name, statement, call):
                return True
    return False


def is_changed_around(guard: ast.expr, call: ast.Call, flow: Flow) -> bool:
    """In the `if` around the call, or by the functions that this runs."""
    code = Worklist[ast.AST]([call, *(branch for branch, _ in branches(call)[:1])])
    for each in code:
        callees = (s.callee for c in find(ast.Call, each) for s in flow.calls.resolved(c))
        code.add(line for callee in callees for line in callee.body)
    names = set(map(last_name, find(ast.expr, guard))) - {""}
    modules = unique(map(module_of, code))
    changes = (each for module in modules for name in names for each in _changes_in(module, name))
    return not set(code).isdisjoint(x for each in changes for x in (each, *ancestors(each)))


def _is_tested_before(name: str, assignment: ast.Assign, call: ast.AST) -> bool:
    around = [*(branch for branch, _ in branches(call)), *early_exits(call)]
    return any(name in unparse(b.test) and start(b.test) < start(assignment) for b in around)


def _is_steady_getter(call: ast.Call, activity: Activity, seen: frozenset[Scope]) -> bool:
    sites = activity.flow.calls.resolved(call) if parent(call) and not arguments(call) else ()
    return bool(sites) and all(
        getter not in seen
        and [type(s) for s in getter.body if not is_docstring(s)] == [ast.Return]
        and all(is_steady(result, activity, seen | {getter}) for result in getter.results)
        for getter in (site.callee for site in sites)
    )


def _may_change(node: ast.AST, activity: Activity) -> bool:
    if isinstance(node, ast.Name):
        home = scope_of(node).lookup(node.id)
        bindings = home.bindings[node.id] if home else []
        stores = [binding for binding in bindings if isinstance(binding, ast.Name)]
        if home is None or home.outer is None:
            return any(_runs_later(store, activity) for store in stores)
        value = sole_value(node)
        is_alias = isinstance(value, ast.Attribute) and dotted(value) and len(bindings) == 1
        if is_alias and (root := root_name(value)) and is_self(root):
            return any(_may_change(part, activity) for part in walk_local(value))
        return any(map(activity.covers, stores))
    if isinstance(node, ast.Attribute):
        return node.attr in _CHANGED_BY_TORCH or _is_set_later(node, node.attr, activity)
    key = constant(node)
    is_key = isinstance(key, str) and not isinstance(parent(node), ast.Compare | ast.Tuple)
    return is_key and _is_set_later(node, str(key), activity)


def _is_set_later(read: ast.AST, name: str, activity: Activity) -> bool:
    """As an attribute or under a key, of any object that may be the one that is read."""
    home, project = [module_of(read)], activity.flow.project
    modules = project.search(name, _MAY_SET, near=home) if name.isidentifier() else home
    return any(
        isinstance(node, Function) or _runs_later(node, activity)
        for module in modules
        for node in _changes_in(module, name)
        if not _is_to_another_object(node, read, activity)
    )


def _changes_in(module: Module, name: str) -> list[ast.AST]:
    """The stores and properties of a file, for one attribute or key."""
    known: dict[str, list[ast.AST]] = vars(module).setdefault("changes", {})
    if name not in known:
        known[name] = list(_find_changes(module, name))
    return known[name]


def _find_changes(module: Module, name: str) -> Iterator[ast.AST]:
    targets: list[ast.Name | ast.Attribute | ast.Subscript]
    targets = [*module.attributes.get(name, ()), *module.mentions(name)]
    for target in targets:
        if isinstance(item := parent(target), ast.Subscript):
            targets.append(item)
    if _AS_KEY.is_in(module.source.text, name):
        targets += (node for node in walk(module.tree) if isinstance(node, ast.Subscript))
    yield from (t for t in targets if last_name(t) == name and not isinstance(t.ctx, ast.Load))
    members = (x for x in module.definitions.get(name, ()) if scope_of(x).outer is not None)
    yield from (each for each in members if isinstance(each, Function) and each.decorator_list)
    for call in filter(None, (call_of(m) for each in _SETTERS for m in module.mentions(each))):
        if name in (*map(constant, call.args), *(keyword.arg for keyword in call.keywords)):
            yield call


def _is_to_another_object(change: ast.AST, read: ast.AST, activity: Activity) -> bool:
    """A store to an object that is known to be another than the one that is read."""
    if (
        isinstance(change, ast.Subscript)
        and isinstance(read, ast.Attribute)
        and is_self(read.value)
    ):
        return not is_self(root_name(change) or change)
    is_own = isinstance(change, ast.Attribute) and is_self(change.value)
    if not (is_own and isinstance(read, ast.Attribute) and (kind := scope_of(change).owner_class)):
        return False
    flow = activity.flow
    owners = flow.values(read.value)
    is_known = bool(owners) and (
        any(isinstance(x, v.Instance) for x in owners)
        or any(isinstance(x, v.Returned) and last_name(x.call.func) == "parse_args" for x in owners)
    )
    family = flow.classes.family(kind)
    return is_known and not any(isinstance(x, v.Instance) and x.node in family for x in owners)


def _runs_later(node: ast.AST, activity: Activity) -> bool:
    """Whoever holds an object may call its methods at any time, but not its constructor."""
    scope = scope_of(node)
    if scope.name == "__init__" and scope not in activity.after:
        return activity.covers(node) and not is_self(getattr(node, "value", node))
    return activity.covers(node) or (scope.owner_class is not None and scope.name != "__init__")
