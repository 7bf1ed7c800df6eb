"""Which assignments a name may have its value from."""

import ast

from .modules import Scope, scope_of
from .syntax import (
    Comprehension,
    Loop,
    ancestors,
    dominates,
    end,
    exclusive,
    find,
    last_name,
    local_ancestors,
    loops_around,
    parent,
    receiver,
    start,
    statement_of,
    within,
)

_Sorted = tuple[list[ast.AST], list[ast.AST], list[ast.AST], list[tuple[tuple[int, int], ast.AST]]]


def reaching(name: ast.Name) -> list[ast.AST]:
    """The bindings that can reach this use: targets, parameters, imports and definitions."""
    cached: list[ast.AST] | None = name.__dict__.get("reaching")
    if cached is None:
        cached = name.__dict__["reaching"] = reaching_at(name.id, name)
    return cached


def reaching_at(identifier: str, use: ast.AST) -> list[ast.AST]:
    scope = scope_of(use)
    home = scope.lookup(identifier)
    if home is None:
        return []
    candidates = home.bindings.get(identifier, [])
    if len(candidates) == 1:
        return candidates
    for above in ancestors(use):
        if hasattr(above, "generators") and isinstance(above, Comprehension):
            own = [n for g in above.generators for n in find(ast.Name, g.target)]
            if not within(use, above.generators[0].iter) and any(n.id == identifier for n in own):
                return [n for n in own if n.id == identifier]
    candidates, local, foreign, latest_first = _by_scope(home, identifier, scope)
    here = start(use)
    for at, binding in latest_first:
        if (at <= here or type(binding) is ast.arg) and _always_precedes(binding, use):
            return _ordered(local, use, binding)
    return candidates if home is not scope else _ordered(local, use, None) + foreign


def _by_scope(home: Scope, identifier: str, user: Scope) -> _Sorted:
    """The bindings outside comprehensions: all, the user's, the others, and the user's by place."""
    known: dict[str, _Sorted] = vars(user).setdefault("by_scope", {})
    if identifier not in known:
        found = [c for c in home.bindings.get(identifier, ()) if not _in_comprehension(c)]
        local = [c for c in found if scope_of(c) is user]
        latest_first = [(start(c), c) for c in sorted(local, key=start, reverse=True)]
        known[identifier] = (
            found,
            local,
            [c for c in found if scope_of(c) is not user],
            latest_first,
        )
    return known[identifier]


def is_certainly_bound(identifier: str, use: ast.AST) -> bool:
    """On every path to the use. A name of an outer scope is taken to be."""
    bindings = reaching_at(identifier, use)
    if any(scope_of(b) is not scope_of(use) or _always_precedes(b, use) for b in bindings):
        return True
    plain = {parent(binding) for binding in bindings if isinstance(parent(binding), ast.Assign)}

    def always_binds(statement: ast.stmt) -> bool:
        arms = (statement.body, statement.orelse) if isinstance(statement, ast.If) else ()
        return all(any(map(always_binds, arm)) for arm in arms) if arms else statement in plain

    choices = {above for b in bindings for above in local_ancestors(b) if isinstance(above, ast.If)}
    return any(dominates(choice, use) and always_binds(choice) for choice in choices)


def _ordered(bindings: list[ast.AST], use: ast.AST, last_certain: ast.AST | None) -> list[ast.AST]:
    repeating = [
        loop for loop in loops_around(use) if not (last_certain and within(last_certain, loop))
    ]
    first, here = start(last_certain) if last_certain else (0, 0), start(use)
    return [
        binding
        for binding in bindings
        if binding is last_certain
        or (repeating and any(within(binding, loop) for loop in repeating))
        or (
            first <= start(binding) <= here
            and _takes_effect(binding) <= here
            and not exclusive(binding, use)
        )
    ]


def _takes_effect(binding: ast.AST) -> tuple[int, int]:
    statement = statement_of(binding)
    assigns = isinstance(statement, ast.Assign | ast.AugAssign | ast.AnnAssign)
    if assigns and not isinstance(parent(binding), ast.NamedExpr):
        return end(statement)
    return end(statement.iter) if isinstance(statement, ast.For) else start(binding)


def _always_precedes(binding: ast.AST, use: ast.AST) -> bool:
    if isinstance(binding, ast.arg):
        return True
    if isinstance(binding, ast.ExceptHandler) or isinstance(parent(binding), ast.NamedExpr):
        return False
    statement = statement_of(binding)
    if isinstance(statement, Loop):
        return any(within(use, inner) for inner in statement.body)
    if isinstance(statement, ast.With) and any(within(use, inner) for inner in statement.body):
        return True
    while not dominates(statement, use):
        above = parent(statement)
        if not isinstance(above, ast.With):
            return False
        statement = above
    return True


def _in_comprehension(binding: ast.AST) -> bool:
    return ast.comprehension in map(type, local_ancestors(binding))


def assigned_value(target: ast.AST) -> ast.expr | None:
    """The expression given to this very target, also in `a, b = x, y`."""
    above = parent(target)
    if isinstance(above, ast.Assign | ast.AnnAssign | ast.NamedExpr):
        return above.value
    if isinstance(above, ast.Tuple | ast.List):
        whole = assigned_value(above)
        if isinstance(whole, ast.Tuple | ast.List) and len(whole.elts) == len(above.elts):
            return next(v for t, v in zip(above.elts, whole.elts, strict=True) if t is target)
    return None


def source_of(target: ast.AST) -> ast.expr | None:
    """The whole expression from which a target gets its value, however it is unpacked."""
    if (value := assigned_value(target)) is not None:
        return value
    above = parent(target)
    if isinstance(above, ast.Tuple | ast.List | ast.Starred):
        return source_of(above)
    if isinstance(above, ast.For | ast.AsyncFor | ast.comprehension):
        return above.iter
    if isinstance(above, ast.withitem):
        return above.context_expr
    return above.value if isinstance(above, ast.AugAssign) else None


def sole_value(expression: ast.expr) -> ast.expr:
    """Look through names that can only have one value here."""
    seen = set()
    while expression not in seen:
        seen.add(expression)
        found = reaching(expression) if isinstance(expression, ast.Name) else []
        value = assigned_value(found[0]) if len(found) == 1 else None
        if value is None:
            break
        expression = value
    return expression


def uses_of(binding: ast.AST) -> list[ast.Name]:
    """The reads that an assignment or a parameter can reach."""
    identifier = binding.arg if isinstance(binding, ast.arg) else getattr(binding, "id", "")
    module = scope_of(binding).module
    known: dict[str, dict[ast.AST, list[ast.Name]]] = vars(module).setdefault("uses", {})
    if identifier not in known:
        known[identifier] = {}
        for name in module.names.get(identifier, ()):
            for each in reaching(name) if isinstance(name.ctx, ast.Load) else ():
                known[identifier].setdefault(each, []).append(name)
    return list(known[identifier].get(binding, ()))


def reads_of_result(value: ast.expr) -> list[ast.expr]:
    """The expression itself, and the reads of each variable that it is assigned to."""
    return [
        value,
        *(use for name in getattr(parent(value), "targets", []) for use in uses_of(name)),
    ]


_FILLERS = frozenset({"append", "extend", "update", "add", "insert", "setdefault"})


def fillings(path: ast.Name | ast.Attribute, scope: Scope | None = None) -> list[ast.expr]:
    """What the function puts into this container: `x.append(v)`, `x[k] = v`, `x[k] += v`."""
    module = scope_of(path).module
    is_name = isinstance(path, ast.Name)
    known = vars(module).setdefault("fillings", {})
    name = last_name(path)
    if (name, is_name) not in known:
        namesakes = module.names[name] if is_name else module.attributes[name]
        known[name, is_name] = [(scope_of(n), value) for n in namesakes for value in _filling(n)]
    if not known[name, is_name]:
        return []
    home = scope_of(path).lookup(name)
    return [
        value
        for place, value in known[name, is_name]
        if scope in (None, place) and (not is_name or place.lookup(name) is home)
    ]


def _filling(container: ast.AST) -> list[ast.expr]:
    above = parent(container)
    if isinstance(above, ast.Subscript) and above.value is container:
        if isinstance(above.ctx, ast.Store):
            value = source_of(above)
            return [value] if value else []
        return _filling(above)
    call = parent(above) if isinstance(above, ast.Attribute) and above.attr in _FILLERS else None
    if not isinstance(call, ast.Call):
        return []
    return call.args[-1:] + [each.value for each in call.keywords if receiver(call, "update")]


def as_read(target: ast.Name) -> ast.Name:
    """`loss` in `loss += x`, as the use that it also is."""
    if "as_read" not in target.__dict__:
        read = ast.copy_location(ast.Name(target.id, ast.Load()), target)
        read.__dict__.update(parent=parent(target), scope=scope_of(target))
        target.__dict__["as_read"] = read
    use: ast.Name = target.__dict__["as_read"]
    return use


def read_at(path: str, place: ast.AST) -> ast.expr:
    """`a.b.c` as if the user had written it there, to ask what it would mean."""
    expression = ast.parse(path, mode="eval").body
    line, column = start(place)
    above = statement_of(place)
    node: ast.AST | None = expression
    holder: ast.AST = above
    while node is not None:
        node.__dict__.update(parent=holder, scope=scope_of(above), lineno=line, col_offset=column)
        node.__dict__.update(end_lineno=line, end_col_offset=column)
        holder, node = node, getattr(node, "value", None)
    return expression
