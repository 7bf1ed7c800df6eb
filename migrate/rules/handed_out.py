"""Results that go to code outside the project, which Apex cast too and no region covers."""

import ast
import sys

from .. import codes
from ..analysis.bindings import reaching, sole_value
from ..analysis.modules import scope_of, text_of
from ..analysis.precision import Half, Precision
from ..analysis.syntax import arguments, dotted, parent, receiver, walk_local
from .context import Context
from .regions import Coverage

# These only store, count or reshape what they are given.
_HARMLESS = frozenset({"torch", "apex", "numpy", "einops", "horovod", "tqdm"}).union(
    sys.stdlib_module_names
)


def widen_handed_out(
    context: Context, precision: Precision, coverage: Coverage, halves_weights: bool
) -> None:
    """`precision` knows which values have got a `.float()` by now."""
    unknown = _widen_results(context, precision)
    for call in (call for scope in context.activity.scopes for call in scope.calls):
        if coverage.is_outside(call) and _is_outside_code(context, call):
            for given in filter(precision.may_be_half, arguments(call)):
                if _is_floating_tensor(precision, given):
                    context.edits.call_method(given, ".float()")
                else:
                    unknown.append(given)
    # At O1 outputs were in half precision under Apex as well.
    for given in unknown if halves_weights else ():
        if set(precision.verdicts(given)) != {Half.OPAQUE}:
            name = f"`{text_of(given)}`" if dotted(given) else "this"
            message = (
                f"at O2 outside code got {name} in fp32; it may now be in half precision, so cast"
                " its tensors with `.float()`"
            )
            context.plan.note(codes.HALF_OUTPUTS, given, message)


def _widen_results(context: Context, precision: Precision) -> list[ast.expr]:
    """A framework computes metrics on what its callbacks return. Returns what stays as it is."""
    unknown: list[ast.expr] = []
    for result in (result for scope in context.activity.roots for result in scope.results):
        for item in walk_local(result):
            if isinstance(item, ast.Name | ast.Call) and _is_displayed(item, result):
                if not precision.may_be_half(item):
                    continue
                if _is_floating_tensor(precision, item):
                    context.edits.call_method(item, ".float()")
                elif context.flow.calls.escapes(scope_of(item)) or _is_hook(context, item):
                    unknown.append(item)
    return unknown


def _is_hook(context: Context, node: ast.AST) -> bool:
    owner = scope_of(node).owner_class
    bases = context.flow.classes.outside_bases(owner) if owner else []
    return not all(map(_is_harmless, bases))


def _is_displayed(node: ast.AST, result: ast.expr) -> bool:
    """Whether the node is the result itself, or an item of tuples, lists and dicts that are."""
    above = parent(node)
    return node is result or (
        isinstance(above, ast.Tuple | ast.List | ast.Dict) and _is_displayed(above, result)
    )


def _is_outside_code(context: Context, call: ast.Call) -> bool:
    """A function of another library, or an object that one made, or a method of that object."""
    flow = context.flow
    if not context.activity.casts_at(call) or flow.calls.resolved(call):
        return False
    names = flow.externals(call.func) or flow.makers(flow.values(receiver(call) or call.func))
    return bool(names) and not any(map(_is_harmless, names))


def _is_harmless(name: str) -> bool:
    return name.partition(".")[0] in _HARMLESS


def _is_floating_tensor(precision: Precision, value: ast.expr) -> bool:
    made, tensors = sole_value(value), precision.tensors
    bindings = reaching(value) if isinstance(value, ast.Name) else []
    is_tensor = (
        receiver(made, "view", "contiguous", "detach") is not None
        or tensors.is_floating(made)
        or (bool(bindings) and all(map(tensors.is_used_as_floating, bindings)))
    )
    return is_tensor and precision.is_surely_floating(value)
