"""A pass in a generator expression runs where its items are asked for, not where it stands."""

import ast

from ..python.bindings import reads_of_result
from ..python.flow import Flow
from ..python.modules import scope_of
from ..python.syntax import last_name, local_ancestors, parent, within
from .coverage import Coverage

_LAZY = ("enumerate", "zip", "iter", "map", "filter", "tqdm", "chain", "islice")


def consumers(flow: Flow, call: ast.Call) -> list[ast.expr]:
    """Where the generator that it is in, if any, is handed on for the last time."""
    around = (each for each in local_ancestors(call) if isinstance(each, ast.GeneratorExp))
    pending: list[ast.expr] = [g for g in around if not within(call, g.generators[0].iter)]
    found = []
    for current in pending:
        onward = _handed_on(flow, current)
        pending += [each for each in onward if each not in pending]
        found += [] if onward else [current]
    return found


def _handed_on(flow: Flow, generator: ast.expr) -> list[ast.expr]:
    above = parent(generator)
    if isinstance(above, ast.Return):
        return [site.call for site in flow.calls.callers(scope_of(generator))]
    if isinstance(above, ast.Call) and last_name(above.func) in _LAZY:
        return [above]
    return reads_of_result(generator)[1:]


def runs_too_late(coverage: Coverage, call: ast.Call) -> bool:
    """Whether the block around it may be over by then."""
    takers = [parent(each) or each for each in consumers(coverage.passes.flow, call)]
    return any(_only_keeps(each) or not coverage.may_be_cast(each) for each in takers)


def _only_keeps(taker: ast.AST) -> bool:
    is_unpacked = isinstance(taker, ast.Assign) and isinstance(taker.targets[0], ast.Tuple)
    return isinstance(taker, ast.Return | ast.Assign) and not is_unpacked
