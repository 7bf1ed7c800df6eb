"""Calls that must run with autocast off, in code that an autocast block may enclose."""

import ast
import re
from collections.abc import Callable
from itertools import takewhile

from ... import codes
from ...analysis.dtypes.explicit_fp32 import ExplicitFp32
from ...analysis.dtypes.precision import Precision
from ...analysis.dtypes.torch_ops import LOWERED, NEVER_CAST, SHAPING
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.indifference import is_indifferent
from ...analysis.forward.passes import Effect
from ...analysis.python.bindings import sole_value
from ...analysis.python.modules import Module, module_of, place, scope_of
from ...analysis.python.syntax import (
    arguments,
    block_of,
    blocks,
    find,
    last_name,
    local_ancestors,
    receiver,
    statement_of,
    unique,
    unparse,
)
from ..context import Context
from .op_differences import factors_of, is_changed, is_editable

_CASTS_OFF = re.compile(r"autocast\(.*(?<!cache_enabled=)False|disable_casts")
_PRODUCTS = r"[\w)\]] ?@ ?[\w(]|\b(b?mm|matmul|einsum)\("
_MOST_BETWEEN = 2
_OPERANDS = ("input", "other", "mat1", "mat2", "weight", "bias")
_NOW_HALF = (
    "a factor of this product comes from `.float()`, which kept it in fp32 at O2;"
    " autocast runs it in half precision"
)


def is_protected(node: ast.AST) -> bool:
    blocks_around = (above for above in local_ancestors(node) if isinstance(above, ast.With))
    managers = [unparse(item) for block in blocks_around for item in block.items]
    return any(map(_CASTS_OFF.search, managers))


def protect(context: Context, calls: list[ast.Call], is_alike: Callable[[ast.Call], bool]) -> None:
    """Statements share one block, with what lies between them if autocast is nothing to that."""
    statements: set[ast.stmt] = set()
    for call in calls:
        if _may_take_its_statement(context, call, is_alike):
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


def _may_take_its_statement(
    context: Context, call: ast.Call, is_alike: Callable[[ast.Call], bool]
) -> bool:
    statement = statement_of(call)
    others = [other for other in find(ast.Call, statement) if not is_alike(other)]
    # Anything else in the statement that needs autocast keeps it.
    mixed = any(
        context.passes.kind(c) or context.passes.effects(c) or context.flow.calls.callees(c)
        for c in others
        if not any(map(is_alike, find(ast.Call, c)))
    ) or any(context.passes.kind(c) or _is_product(context, c) for c in others)
    return not (
        mixed
        or blocks(statement)
        or find(ast.MatMult, statement)
        or scope_of(call) is not scope_of(statement)
    )


def _is_product(context: Context, call: ast.Call) -> bool:
    return last_name(call.func) in LOWERED and context.passes.callees.is_torch_op(call)


def keep_explicit_fp32(
    context: Context, precision: Precision, model_files: list[Module], coverage: Coverage
) -> None:
    """At O2 a product of `.float()` operands ran in fp32, even inside the model."""
    explicit = ExplicitFp32(precision)
    is_fp32 = explicit.holds
    # A model that comes from a registry has no known files.
    casting = context.program.modules_with("float", pattern=r"\.{}\(")
    # A value may also be returned from one of those files to a product in another.
    products = context.program.modules_with("import", pattern=_PRODUCTS) if casting else []
    modules = unique([*model_files, *casting, *products])

    def is_lowered(node: ast.AST) -> bool:
        if module_of(node) in model_files:
            return not (
                coverage.is_outside(node) or is_protected(node) or node in context.unused_classes
            )
        is_cast = is_changed(context, coverage, node) and not is_protected(node)
        return is_cast and is_editable(context, node)

    def are_fp32(operands: list[ast.expr]) -> bool:
        """Without autocast they must match."""
        others = [each for each in operands if not is_fp32(each)]
        return others != operands and not any(map(precision.cannot_rule_out_half, others))

    def factors(product: ast.Call | ast.BinOp) -> list[ast.expr]:
        if isinstance(product, ast.BinOp):
            return [product.left, product.right]
        owner = None if context.flow.externals(product.func) else receiver(product)
        named = [each.value for each in product.keywords if each.arg in _OPERANDS]
        return [*filter(None, [owner]), *factors_of(product), *named]

    def products_in(*roots: ast.AST) -> list[ast.Call | ast.BinOp]:
        calls = (call for call in find(ast.Call, *roots) if _is_product(context, call))
        return [*calls, *(n for n in find(ast.BinOp, *roots) if isinstance(n.op, ast.MatMult))]

    def was_fp32(product: ast.Call | ast.BinOp) -> bool:
        """Any other needs autocast, to bring its weights down to its inputs."""
        return any(is_fp32(each) or _is_widened(each) for each in factors(product))

    def may_share_block(call: ast.Call) -> bool:
        return insists(call) or (_is_product(context, call) and was_fp32(call))

    def insists(call: ast.Call) -> bool:
        tensors = [given for given in (receiver(call), *arguments(call)) if given is not None]
        widened = [given for given in tensors if _is_widened(given)]
        if _is_product(context, call):
            return not context.passes.kind(call) and (len(widened) > 1 or are_fp32(factors(call)))
        if not any(map(is_fp32, tensors)) and not widened:
            return False
        if context.passes.kind(call) or not (widened or are_fp32(tensors)):
            return False
        effects = [
            set(context.passes.effects_of(site.callee))
            for site in context.flow.calls.resolved(call)
        ]
        return bool(effects) and all(
            Effect.MATMUL in e and not e & {Effect.MODEL, Effect.NETWORK} for e in effects
        )

    message = "this ran in fp32 at O2 because of its `.float()`, so autocast is now off around it"
    for scope in (scope for module in modules for scope in module.scopes if scope.outer):
        calls = [c for c in scope.calls if insists(c) and is_lowered(c)]
        protect(context, calls, may_share_block)
        for call in calls:
            context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", call, message)
        whole = (c for c in calls if _may_take_its_statement(context, c, may_share_block))
        wrapped = set(map(statement_of, whole))
        own = [p for p in products_in(*scope.body) if scope_of(p) is scope]
        for product in (p for p in own if isinstance(p, ast.BinOp) and is_lowered(p)):
            statement, sides = statement_of(product), factors(product)
            plain = all(map(was_fp32, products_in(statement))) and not (
                blocks(statement) or any(map(context.passes.kind, find(ast.Call, statement)))
            )
            if plain and (all(map(_is_widened, sides)) or are_fp32(sides)):
                if statement not in wrapped:
                    off = context.spell.autocast(product, "False")
                    context.edits.wrap([statement], f"with {off}:")
                wrapped.add(statement)
                context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", product, message)
        for lost in (p for p in own if p not in calls and statement_of(p) not in wrapped):
            had_fp32 = any(map(explicit.may_hold, factors(lost)))
            if had_fp32 and is_editable(context, lost) and is_lowered(lost):
                context.plan.note(codes.PRODUCTS_NOW_HALF, lost, _NOW_HALF)


def _is_widened(expression: ast.expr) -> bool:
    """`x.float()`, also behind a name and with `.t()` or the like after it."""
    node: ast.expr | None = sole_value(expression)
    while node is not None and receiver(node, "float") is None:
        node = node.value if isinstance(node, ast.Attribute) else receiver(node, *SHAPING)
    return node is not None
