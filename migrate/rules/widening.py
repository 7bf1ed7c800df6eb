"""Adds `.float()` where Apex gave fp32 and a region would leave half precision."""

import ast

from ..analysis.bindings import uses_of
from ..analysis.modules import Scope, scope_of
from ..analysis.precision import Precision
from ..analysis.syntax import (
    arguments,
    call_of,
    constant,
    end,
    find,
    last_name,
    parent,
    receiver,
    statement_of,
)
from ..analysis.tensors import Tensors, has_integer_name, is_torch_loss, operand_of
from ..analysis.torch_ops import LOSSES, LOWERED, NEED_FP32
from .bce import is_bce
from .context import Context
from .regions import Coverage

_FORGETS_DTYPE = frozenset(
    {"float", "double", "long", "int", "item", "tolist", "argmax", "size", "shape", "bool", "type"}
)


def model_outputs(context: Context) -> list[ast.expr]:
    """At O2 and O3 the model returned fp32. These calls and targets are known to be tensors."""
    tensors, found = Tensors(context.passes), list[ast.expr]()
    for call in (c for scope in context.activity.scopes for c in scope.calls):
        if not (context.activity.covers(call) and context.passes.is_model_call(call)):
            continue
        above = parent(call)
        target = above.targets[0] if isinstance(above, ast.Assign) else None
        if isinstance(target, ast.Tuple):
            for index, name in enumerate(target.elts):
                if isinstance(name, ast.Name) and _is_worth_it(
                    context, tensors, name, tensors.is_floating(call, index)
                ):
                    found.append(name)
        elif _is_worth_it(
            context,
            tensors,
            target if isinstance(target, ast.Name) else call,
            tensors.is_floating(call),
        ):
            found.append(call)
    return found


def _is_worth_it(context: Context, tensors: Tensors, node: ast.expr, floating: bool | None) -> bool:
    if floating is False or has_integer_name(node) or "loss" in last_name(node).lower():
        return False
    uses: list[ast.expr] = [*uses_of(node)] if isinstance(node, ast.Name) else [node]
    cast_anyway = all(
        (isinstance(above := parent(use), ast.Attribute) and above.attr in _FORGETS_DTYPE)
        or (use is node and isinstance(above, ast.Call) and is_torch_loss(context.passes, above))
        or isinstance(above, ast.Expr)
        for use in uses
    )
    return not cast_anyway and (bool(floating) or tensors.is_used_as_floating(node))


def widen_outputs(context: Context, outputs: list[ast.expr]) -> None:
    for output in outputs:
        if isinstance(output, ast.Name):
            context.edits.after(statement_of(output), f"{output.id} = {output.id}.float()")
        else:
            context.edits.call_method(output, ".float()")


def widen_at_uses(
    context: Context, precision: Precision, coverage: Coverage, halves_weights: bool
) -> None:
    """Outside a region nothing casts for us, and autocast never casts `.cpu()`."""
    uncast = _uncast_scopes(context, coverage)

    def runs_uncast(node: ast.AST) -> bool:
        return scope_of(node) in uncast and not coverage.in_region(node)

    operands: dict[ast.expr, bool] = {}
    """Each with whether it leaves for the CPU."""
    for scope in context.activity.scopes:
        for call in filter(context.activity.covers, scope.calls):
            if _leaves_for_the_cpu(call, halves_weights):
                operands.update(dict.fromkeys(filter(None, [receiver(call)]), True))
            elif runs_uncast(call):
                operands.update(dict.fromkeys(_need_fp32(context, call), False))
        for operation in find(ast.BinOp, *scope.body) if scope in uncast else ():
            if context.activity.covers(operation) and runs_uncast(operation):
                sides = {ast.Pow: [operation.left], ast.MatMult: [operation.left, operation.right]}
                operands.update(
                    {
                        side: False
                        for kind in sides
                        if isinstance(operation.op, kind)
                        for side in sides[kind]
                    }
                )
    widened: list[ast.expr] = []
    anywhere, outside = precision, precision.given((), runs_uncast)
    # In source order, so that a value which is already widened is not widened again.
    for operand in sorted(operands, key=lambda node: (scope_of(node).module.path, end(node))):
        is_one = not isinstance(operand, ast.Starred | ast.List | ast.Tuple)
        if is_one and (anywhere if operands[operand] else outside).may_be_half(operand):
            context.edits.call_method(operand, ".float()")
            widened.append(operand)
            anywhere, outside = (
                precision.given(widened, precision.counts),
                precision.given(widened, runs_uncast),
            )


def _leaves_for_the_cpu(call: ast.Call, halves_weights: bool) -> bool:
    moves = receiver(call, "cpu") or (
        receiver(call, "to") and constant(call.args[0] if call.args else None) == "cpu"
    )
    following = parent(call)
    if isinstance(following, ast.Attribute) and following.attr in _FORGETS_DTYPE:
        return False
    if (
        isinstance(following, ast.Attribute)
        and following.attr == "numpy"
        and (read := call_of(following))
    ):
        if last_name(parent(read) or read) in ("tolist", "argmax", "astype", "item", "shape"):
            return False
    return bool(moves) or (halves_weights and receiver(call, "numpy") is not None)


def _need_fp32(context: Context, call: ast.Call) -> list[ast.expr]:
    name, passes = last_name(call.func), context.passes
    if is_bce(context.flow, call) or is_torch_loss(passes, call):
        return arguments(call)[:2]
    if name not in NEED_FP32 | LOWERED or not passes.is_torch_op(call):
        return []
    first = [operand] if (operand := operand_of(passes, call)) is not None else []
    return first + (
        arguments(call) if name in LOWERED | LOSSES | {"cosine_similarity", "dist"} else []
    )


def _uncast_scopes(context: Context, coverage: Coverage) -> set[Scope]:
    """The functions that may run outside every region."""
    found = list(coverage.opened)
    for scope in found:
        for call in scope.calls:
            if context.activity.covers(call) and not coverage.in_region(call):
                found += [
                    s.callee for s in context.flow.calls.callees(call) if s.callee not in found
                ]
    return set(found)
