"""What to do about code that may read gradients: unscale first, state an assumption, or give up."""

import ast
from dataclasses import replace

from ... import codes
from ..gradients import libraries
from ..gradients.escapes import Escape
from ..gradients.events import Act, Event
from ..gradients.order import Order
from ..gradients.origins import makers_of, open_values
from ..gradients.protocol import Grads, Outcome
from ..gradients.reach import Held
from ..obstacle import Obstacle
from ..python import values as v
from ..python.modules import scope_of
from ..python.syntax import arguments, find, statement_of


def sort_possible_reader(
    order: Order, outcome: Outcome, event: Event
) -> tuple[Event | None, list[Escape]]:
    """The reader to unscale for, if any, and the escapes that are only assumed to be harmless."""
    escapes = order.escapes.at(event.node)
    if _is_event_loop(order, outcome, event):
        return None, [escape for escape in escapes if not escape.held]
    worst = max(escapes, key=lambda escape: escape.held)
    ready, is_assumed = set(), False
    for slot in outcome.finds(event, Grads.SCALED):
        acts = {later.act for later in order.after(event, slot, Act.ZERO, Act.STEP)}
        may_go_unstepped = Act.STEP not in acts or Act.ZERO in acts or Act.BACKWARD in acts
        if worst.held is Held.OPTIMIZER and may_go_unstepped:
            raise _may_step(order, worst)
        is_last = Act.BACKWARD not in acts and Grads.TRUE not in outcome.gradients(event, slot)
        if is_last and Act.STEP in acts and _has_room_before(order, event):
            ready.add(slot)
        elif worst.held and (Act.STEP in acts or Act.BACKWARD in acts or Act.ZERO in acts):
            raise _may_read(order, worst)
        elif worst.held or Act.STEP in acts:
            is_assumed = True
    reader = replace(event, slots=frozenset(ready)) if ready else None
    return reader, escapes if is_assumed else []


def _is_event_loop(order: Order, outcome: Outcome, event: Event) -> bool:
    """The project's own framework, firing handlers. `check_handlers` answers for those."""
    if not outcome.scaled_after.intersection(order.tracer.pauses):
        return False
    events, here = order.events, scope_of(event.node)
    is_around_handler = any(
        site.callee in events.passes.activity.roots and Act.BACKWARD in events.acts_of(site.callee)
        for call in here.calls
        for site in events.flow.calls.callees(call)
    )
    held = [escape.node for escape in order.escapes.at(event.node) if escape.held]
    return is_around_handler and bool(held) and all(map(order.escapes.runs_own_handler, held))


def _has_room_before(order: Order, event: Event) -> bool:
    """Not so where a block or a wrapped function ends, having run the backward pass itself."""
    code = statement_of(event.node) if isinstance(event.node, ast.withitem) else event.node
    inside = order.events.of(code)
    return all(Act.BACKWARD not in (e.act, *order.events.acts_in(e)) for e in inside)


def check_handlers(order: Order, outcome: Outcome) -> list[Escape]:
    """A framework that calls the backward pass and the step may call others in between.

    Returns what is assumed to be harmless.
    """
    if not outcome.scaled_after.intersection(order.tracer.pauses):
        return []
    roots = [root for root in order.events.passes.activity.roots if not order.events.trains(root)]
    handlers = [h for h in (*order.escapes.handlers, *roots) if h not in order.tracer.listeners]
    found = [escape for handler in handlers for escape in order.escapes.within(handler)]
    found = [e for e in found if e.held and not _only_fires_handlers(order, e.node)]
    for escape in (*order.escapes.readers_of_libraries, *found):
        if not escape.is_far:
            message = (
                f"{escape.quoted} is outside code that can reach the gradients, and may run while"
                " they are scaled; for plain torch, use it only in the function that calls"
                " `optimizer.step()`"
            )
            raise Obstacle(codes.GRADIENTS_OUT_OF_SIGHT, escape.node, message)
    return found


def _only_fires_handlers(order: Order, node: ast.AST) -> bool:
    """`evaluator.run(loader)`: all handlers are checked anyway."""
    flow = order.events.flow
    if isinstance(node, ast.Call):
        if order.events.reach.held_by(*arguments(node), plainly=True):
            return set() < set(flow.externals(node.func)) <= libraries.EVALUATORS
        node = node.func
    makers = [maker for x in open_values(flow, node) for maker in makers_of(flow, x)]
    return bool(makers) and all(map(libraries.only_fires_handlers, makers))


def _may_step(order: Order, escape: Escape) -> Obstacle:
    message = (
        f"{escape.quoted} is outside code that may be given the optimizer, so it may step while"
        f" the gradients are scaled{_limit(order, escape)}; for plain torch, move it below an"
        " `optimizer.step()` of your own"
    )
    return Obstacle(codes.STEP_NOT_FOUND, escape.node, message)


def _may_read(order: Order, escape: Escape) -> Obstacle:
    message = (
        f"{escape.quoted} may read the gradients between two backward passes, when they are"
        f" scaled, and we cannot follow its code{_limit(order, escape)}; move it next to the step"
    )
    return Obstacle(codes.GRADIENTS_OUT_OF_SIGHT, escape.node, message)


def _limit(order: Order, escape: Escape) -> str:
    values = (x for node in find(ast.expr, escape.node) for x in order.events.flow.values(node))
    is_cut = any(isinstance(x, v.Untraced) for x in values)
    return " (the analysis reached its limit on following this value)" if is_cut else ""
