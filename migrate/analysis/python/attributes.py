"""Order among assignments to `self.x`, as in `self.opt = Wrapper(self.opt)` after another."""

import ast

from .modules import scope_of
from .syntax import (
    block_of,
    dominates,
    dotted,
    enclosing_statements,
    end,
    find,
    loops_around,
    parent,
    start,
    statement_of,
    within,
)


def own_stores(read: ast.Attribute) -> tuple[list[ast.Attribute], bool]:
    """The assignments in the same function that this read may see, and whether it sees no other."""
    if parent(read) is None or read.attr not in scope_of(read).stored_attributes:
        return [], False
    earlier = [store for store in _stores_beside(read) if end(statement_of(store)) <= start(read)]
    certain = [at for at, store in enumerate(earlier) if dominates(statement_of(store), read)]
    if not certain:
        return earlier, False
    seen = earlier[certain[-1] :]
    repeats = any(not within(seen[0], loop) for loop in loops_around(read))
    return seen, not (repeats or _shares_owner(seen[0], read))


def is_superseded(store: ast.Attribute) -> bool:
    """Whether the function assigns again before any other could look."""
    statement = statement_of(store)
    around = [block_of(each) for each in enclosing_statements(store)]
    for later in (s for s in _stores_beside(store) if start(s) > end(statement)):
        if any(statement_of(later) in block for block in around):
            returns = find(ast.Return, *scope_of(store).body)
            leaves = any(end(statement) <= start(each) < start(later) for each in returns)
            is_repeated = loops_around(store) != loops_around(later)
            return not (leaves or is_repeated or _shares_owner(store, later))
    return False


def _stores_beside(path: ast.Attribute) -> list[ast.Attribute]:
    if not isinstance(path.value, ast.Name) or parent(path) is None:
        return []
    scope = scope_of(path)
    return [
        other
        for other in scope.stored_attributes.get(path.attr, ())
        if dotted(other) == dotted(path) and isinstance(statement_of(other), ast.Assign)
    ]


def _shares_owner(first: ast.Attribute, second: ast.Attribute) -> bool:
    """Whether a method is called, or the object is passed on, between the two."""
    after, before = end(statement_of(first)), start(statement_of(second))
    for name in scope_of(first).module.names[dotted(first.value) or ""]:
        above = parent(name)
        is_method = (
            isinstance(above, ast.Attribute) and getattr(parent(above), "func", None) is above
        )
        if after <= start(name) < before and (is_method or not isinstance(above, ast.Attribute)):
            return True
    return False
