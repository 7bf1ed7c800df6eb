"""What O2 and O3 did to a model besides casting it, and no longer happens."""

import ast

from ... import codes
from ...analysis.dtypes.tensors import is_in_place
from ...analysis.python import values as v
from ...analysis.python.modules import place
from ...analysis.python.syntax import (
    call_of,
    last_name,
    loops_around,
    parent,
    receiver,
    unique,
)
from ..context import Context

_NO_EDITS = ("detach_", "share_memory_")


def note_copies(context: Context) -> None:
    """Apex replaced `forward` with a closure over the model, which a deep copy shared."""
    if not any(i.halves_weights for i in context.setup.initializes):
        return
    calls = [c for scope in context.activity.scopes for c in scope.calls]
    calls = list(filter(context.activity.covers, calls))
    copies = (call for call in calls if "copy.deepcopy" in context.flow.externals(call.func))
    for copy in (each for each in copies if each.args and context.passes.is_model(each.args[0])):
        if any(v.Returned(copy) in context.flow.values(call.func) for call in calls):
            message = (
                "at O2 and O3 calling this copy ran the original's weights; it now runs its own"
            )
            context.plan.note(codes.COPY_RUNS_ITSELF, copy, message)


def note_weight_edits(context: Context) -> None:
    """At O2 a step copied the master weights over the model's."""
    if not any(i.halves_weights and "O2" in i.usual_levels for i in context.setup.initializes):
        return
    loops = _loops_over(context, *context.events.scale_losses)
    loops -= _loops_over(context, *(i.call for i in context.setup.initializes))
    modules = unique(scope.module for scope in context.activity.scopes)
    edits = [
        attribute
        for module in modules
        for attributes in module.attributes.values()
        for attribute in attributes
        if _is_an_edit(attribute) and context.activity.covers(attribute)
        if _is_trained(context, attribute) and loops & _loops_over(context, attribute)
    ]
    if edits:
        message = (
            "if this runs between two steps, at O2 the second undid its change to the weights, and"
            " now the change lasts"
        )
        context.plan.note(codes.WEIGHT_EDITS_LAST, min(edits, key=place), message)


def _is_an_edit(attribute: ast.Attribute) -> bool:
    name = attribute.attr
    if name == "data":
        above = parent(attribute)
        written = above if isinstance(above, ast.Subscript) else attribute
        return isinstance(written.ctx, ast.Store)
    writes = is_in_place(name) and name not in _NO_EDITS
    return bool(call_of(attribute)) and (writes or name == "load_state_dict")


def _is_trained(context: Context, edit: ast.Attribute) -> bool:
    edited = edit.value
    if isinstance(edited, ast.Attribute) and edited.attr == "data":
        edited = edited.value
    if edit.attr == "load_state_dict":
        return _is_stepped(context, edited)
    if isinstance(edited, ast.Attribute):
        return last_name(edited) == "weight" and context.passes.is_part_of_model(edited.value)
    origins = map(v.origin, context.flow.values(edited))
    calls = (each.call for each in origins if isinstance(each, v.Returned))
    owners = filter(None, (receiver(call, "parameters", "named_parameters") for call in calls))
    return any(_is_stepped(context, owner) for owner in owners)


def _is_stepped(context: Context, network: ast.expr) -> bool:
    is_copy = "copy.deepcopy" in context.flow.makers(context.flow.values(network))
    return not is_copy and bool(context.events.owners.trainers_of(network))


def _loops_over(context: Context, *nodes: ast.AST) -> set[ast.AST]:
    """Those around the nodes, and around the calls that lead to them."""
    return {loop for node in context.flow.calls.leading_to(*nodes) for loop in loops_around(node)}
