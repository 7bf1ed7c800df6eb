"""Calls that must run with autocast off, in code that an autocast block may enclose."""

import ast
import re
from collections.abc import Callable
from itertools import takewhile

from ...analysis.dtypes.torch_ops import LOSSES, LOWERED, NEVER_CAST, WIDENED_ON_CUDA
from ...analysis.forward.indifference import is_indifferent
from ...analysis.python.modules import place, scope_of
from ...analysis.python.syntax import (
    block_of,
    blocks,
    end,
    find,
    last_name,
    local_ancestors,
    statement_of,
    unique,
    unparse,
)
from ..context import Context
from .widening import Widener

_CASTS_OFF = re.compile(r"autocast\(.*(?<!cache_enabled=)False|disable_casts")
_MOST_BETWEEN = 2


def is_protected(node: ast.AST) -> bool:
    blocks_around = (above for above in local_ancestors(node) if isinstance(above, ast.With))
    managers = [unparse(item) for block in blocks_around for item in block.items]
    return any(map(_CASTS_OFF.search, managers))


def widen_beside(
    context: Context, widener: Widener, calls: list[ast.Call], is_alike: Callable[[ast.Call], bool]
) -> None:
    """Autocast no longer widens the sums and powers that share a block with the calls."""
    whole = (call for call in calls if may_take_its_statement(context, call, is_alike))
    for statement in unique(map(statement_of, whole)):
        others = [node for node in find(ast.expr, statement) if node not in calls]
        for operand in sorted((x for n in others for x in _widened_by(context, n)), key=end):
            if widener.precision.cannot_rule_out_half(operand):
                widener.widen(operand, is_tensor=True)


def _widened_by(context: Context, node: ast.expr) -> list[ast.expr]:
    callees = context.passes.callees
    if isinstance(node, ast.BinOp):
        is_reciprocal = isinstance(node.op, ast.Div) and isinstance(node.left, ast.Constant)
        return [node.left] if isinstance(node.op, ast.Pow) else [node.right] * is_reciprocal
    if not (isinstance(node, ast.Call) and last_name(node.func) in WIDENED_ON_CUDA | LOSSES):
        return []
    first = callees.operand_of(node) if callees.is_torch_op(node) else None
    operands = node.args[:2] if first and last_name(node.func) in LOSSES else [first]
    return [each for each in operands if each and not isinstance(each, ast.Starred)]


def protect(context: Context, calls: list[ast.Call], is_alike: Callable[[ast.Call], bool]) -> None:
    """Statements share one block, with what lies between them if autocast is nothing to that."""
    statements: set[ast.stmt] = set()
    for call in calls:
        if may_take_its_statement(context, call, is_alike):
            statements.add(statement_of(call))
        else:
            off = context.spell.autocast(call, "False")
            context.edits.replace(call.func, f"{off}(", call.func, ")")
    for first in list(statements):
        rest = block_of(first)[block_of(first).index(first) + 1 :][: _MOST_BETWEEN + 1]
        between = list(takewhile(lambda each: each not in statements, rest))
        if between != rest and all(_may_join(context, each) for each in between):
            statements.update(between)
    for first in sorted(statements, key=place):
        block = block_of(first)
        index = block.index(first)
        if not (index and block[index - 1] in statements):
            run = list(takewhile(statements.__contains__, block[index:]))
            context.edits.wrap(run, f"with {context.spell.autocast(first, 'False')}:")


def _may_join(context: Context, statement: ast.stmt) -> bool:
    """Only plain tensor code: a function, a property or a write through an index may need casts."""
    is_plain = isinstance(statement, ast.Assign) and not find(ast.Subscript, *statement.targets)
    return (
        is_plain
        and all(map(context.passes.callees.is_torch_op, find(ast.Call, statement)))
        and all(each.attr in NEVER_CAST for each in find(ast.Attribute, statement))
        and is_indifferent(context.passes, statement)
    )


def may_take_its_statement(
    context: Context, call: ast.Call, is_alike: Callable[[ast.Call], bool]
) -> bool:
    statement = statement_of(call)
    others = [other for other in find(ast.Call, statement) if not is_alike(other)]
    # Anything else in the statement that needs autocast keeps it.
    mixed = any(
        context.passes.kind(c) or context.passes.effects(c) or context.flow.calls.callees(c)
        for c in others
        if not any(map(is_alike, find(ast.Call, c)))
    ) or any(context.passes.kind(c) or is_product(context, c) for c in others)
    return not (
        mixed
        or blocks(statement)
        or find(ast.MatMult, statement)
        or scope_of(call) is not scope_of(statement)
    )


def is_product(context: Context, call: ast.Call) -> bool:
    return last_name(call.func) in LOWERED and context.passes.callees.is_torch_op(call)
