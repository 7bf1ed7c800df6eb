"""What is left of the assignment around `initialize`, which handed its arguments back."""

import ast
from collections.abc import Iterator, Sequence

from ...analysis.apex.initialize import Initialize
from ...analysis.project.index import Project
from ...analysis.python.bindings import uses_of
from ...analysis.python.modules import scope_of
from ...analysis.python.syntax import (
    Function,
    block_of,
    constant,
    dotted,
    find,
    is_pure,
    parent,
    same,
    statement_of,
    unparse,
    within,
)
from ...edits import Line, Part


def rebinding(project: Project, initialize: Initialize) -> tuple[list[Line], list[ast.stmt]]:
    """`a, b = amp.initialize(x, b)` leaves `a = x`. Also the statements that become needless."""
    statement = initialize.statement
    given = [initialize.options[n] for n in ("models", "optimizers") if n in initialize.options]
    targets = (
        statement.targets
        if isinstance(statement, ast.Assign)
        else [getattr(statement, "target", None)]
    )
    if not given:  # the handle of `amp.init`, whose uses were ruled out
        return [], []
    if targets == [None]:
        items = (*initialize.models, *initialize.optimizers)
        return [(item,) for item in items if within(item, statement) and not is_pure(item)], []
    source = ast.Tuple(given, ast.Load()) if len(given) > 1 else given[0]
    pairs = [pair for target in targets if target for pair in pairs_of(target, source)]
    pairs = [(t, s) for t, s in pairs if not same(t, s) and not (dotted(t) == "_" and is_pure(s))]
    needless = _put_back(project, statement, pairs)
    if needless or not pairs:
        return [], needless
    left, right = (_joined(side) for side in zip(*pairs, strict=True))
    return [(*left, " = ", *right)], []


def _put_back(
    project: Project, statement: ast.stmt, pairs: list[tuple[ast.expr, ast.expr]]
) -> list[ast.stmt]:
    """The next lines, if all they do is unpack the results to where the arguments came from."""
    packed = {t.id: s for t, s in pairs if isinstance(t, ast.Name) and is_pure(s)}
    scope = scope_of(statement)
    is_private = isinstance(scope.node, Function) or project.is_script(scope.module)
    if len(packed) < len(pairs) or find(ast.Starred, statement) or not is_private:
        return []
    block, found = block_of(statement), list[ast.stmt]()
    for later in block[block.index(statement) + 1 :]:
        if not (isinstance(later, ast.Assign) and (value := _picked(later.value, packed))):
            break
        if not all(same(*pair) for target in later.targets for pair in pairs_of(target, value)):
            break
        found.append(later)
    uses = [use for target, _ in pairs for use in uses_of(target)]
    # `del results` and `results += more` need it too.
    uses += [
        name
        for name in find(ast.Name, *scope.body)
        if name.id in packed and isinstance(statement_of(name), ast.Delete | ast.AugAssign)
    ]
    is_local = all(scope.lookup(name) is scope for name in packed)
    is_all = is_local and all(statement_of(use) in found for use in uses)
    return found if is_all and not scope.module.lookups_by_name else []


def _picked(read: ast.expr, packed: dict[str, ast.expr]) -> ast.expr | None:
    """What was packed at `results[0][1]`."""
    if not isinstance(read, ast.Subscript):
        return packed.get(dotted(read) or "")
    items, index = getattr(_picked(read.value, packed), "elts", []), constant(read.slice)
    return items[index] if isinstance(index, int) and 0 <= index < len(items) else None


def results(initialize: Initialize) -> tuple[Part, ...]:
    return _joined(
        [initialize.options[n] for n in ("models", "optimizers") if n in initialize.options]
        or [ast.Constant(None)]
    )


def pairs_of(target: ast.expr, source: ast.expr) -> Iterator[tuple[ast.expr, ast.expr]]:
    displays = ast.Tuple | ast.List
    if (
        isinstance(target, displays)
        and isinstance(source, displays)
        and len(target.elts) == len(source.elts)
    ):
        for each in zip(target.elts, source.elts, strict=True):
            yield from pairs_of(*each)
    else:
        yield target, source


def _joined(expressions: Sequence[ast.expr]) -> tuple[Part, ...]:
    parts: list[Part] = []
    for expression in expressions:
        parts += [", ", expression if parent(expression) else unparse(expression)]
    return tuple(parts[1:])
