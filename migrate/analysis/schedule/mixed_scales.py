"""Apex kept true gradients between backward passes. Scaled ones must not meet those."""

import ast
from collections.abc import Iterator

from ... import codes
from ..forward.slices import slice_of
from ..gradients.events import Act, Event
from ..gradients.order import Order
from ..gradients.protocol import Grads, Outcome
from ..obstacle import Obstacle
from ..python.modules import text_of
from ..python.syntax import argument, branches, exclusive, find, loops_around, receiver, within
from .early_readers import sets_gradients

_CLEARING = (Act.ZERO, Act.MAYBE_ZERO)


def check_zeroing(order: Order, steps: list[Event]) -> Iterator[Event]:
    """Gradients that survive a step were true values, and would be added to scaled ones.

    It raises if some do, and gives the steps after which that cannot be ruled out.
    """
    for step, slot in ((each, slot) for each in steps for slot in each.slots):
        first = order.after(step, slot, *_CLEARING, Act.BACKWARD)
        soon = [event for event in first if event.act in _CLEARING]
        met = [e for e in first if e.act is Act.BACKWARD and _is_applied(order, e, slot)]
        met = [e for e in met if not order.tracer.guards.are_exclusive(step.node, e.node)]
        clearings = [e for e in order.after(step, slot, Act.STEP) if e.act in _CLEARING]
        if met and _is_never_cleared(order, step, slot, met, soon):
            raise _uncleared(step, "the gradients are not cleared after this step")
        if met and soon and _is_cleared_too_rarely(order, step, met, soon):
            raise _uncleared(step, "the gradients are cleared less often than this step runs")
        owners = [receiver(event.node, "zero_grad") for event in clearings]
        models = [each for each in owners if each and not order.events.slots(each)]
        if models and len(models) == len(owners):
            for optimizer in order.events.optimizers[slot]:
                for left in order.events.setup.optimizers.beside(optimizer, models):
                    raise _uncleared(step, f"the gradients of `{text_of(left)}` are not cleared")
        if met or (models and all(event.act is Act.MAYBE_ZERO for event in clearings)):
            yield step


def _uncleared(step: Event, fault: str) -> Obstacle:
    message = (
        f"{fault}, so unscaled ones would be added to scaled ones; call the optimizer's"
        " `zero_grad()` after each step"
    )
    return Obstacle(codes.GRADIENT_ORDER, step.node, message)


def _is_applied(order: Order, backward: Event, slot: int) -> bool:
    return any(e.act is Act.STEP for e in order.after(backward, slot, *_CLEARING, Act.STEP))


def _is_never_cleared(
    order: Order, step: Event, slot: int, met: list[Event], clearings: list[Event]
) -> bool:
    """On any path to one of these backward passes. A framework may clear between its calls."""
    prepared = {e for each in clearings for e in order.after(each, slot, Act.BACKWARD)}
    repeats = any(loops_around(site) for site in order.sites(step.node))
    # Two arms of one `if` may never run in turn.
    return repeats and any(e not in prepared and not exclusive(step.node, e.node) for e in met)


def _is_cleared_too_rarely(
    order: Order, step: Event, met: list[Event], clearings: list[Event]
) -> bool:
    """Outside a loop that steps in each round, or in only some of those rounds."""
    backwards, cleared = (
        [s for e in kind for s in order.sites(e.node)] for kind in (met, clearings)
    )
    for site in order.sites(step.node):
        for loop in loops_around(site):
            signs = _signs_within(loop, site)
            steps_once = signs & {ast.Eq, ast.GtE} and ast.Mod not in signs
            if steps_once or find(ast.Break, loop) or not any(within(b, loop) for b in backwards):
                continue
            inside = [_signs_within(loop, each) for each in cleared if within(each, loop)]
            always_steps = not (signs or find(ast.Continue, loop))
            if all(always_steps and ast.Mod in each for each in inside):
                return True
    return False


def _signs_within(loop: ast.AST, node: ast.AST) -> set[type]:
    """The kinds of syntax in the tests on the way from the top of a loop to the node."""
    tests = [branch.test for branch, _ in branches(node) if within(branch, loop)]
    return set(map(type, find(ast.AST, *tests)))


def stray_gradients(order: Order, backwards: list[Event]) -> Iterator[tuple[Event, ast.expr]]:
    """Backward passes through a network of another optimizer, which then adds its own to them."""
    events = order.events
    for event in (e for e in backwards if e.node in events.scale_losses):
        assert isinstance(event.node, ast.Call)
        loss = argument(event.node, 0, "loss") if event.slots != events.everything else None
        for call in slice_of(events.passes, loss, through_detach=False).calls if loss else ():
            trainers = events.owners.trainers_of(call.func)
            for slot in trainers if trainers.isdisjoint(event.slots) else ():
                later = order.after(event, slot, *_CLEARING, Act.STEP)
                if any(e.act is Act.BACKWARD and _is_applied(order, e, slot) for e in later):
                    yield event, call.func


def preset_gradients(order: Order, outcome: Outcome, scaled_steps: list[Event]) -> Iterator[Event]:
    """Those that are set by hand before a backward pass, which Apex added to them unscaled."""
    for event in order.of(Act.READ):
        is_set = sets_gradients(order.events, event.node)
        for slot in event.slots - outcome.finds(event, Grads.SCALED) if is_set else ():
            later = order.after(event, slot, *_CLEARING, Act.STEP)
            if any(other.act is Act.BACKWARD for other in later):
                yield event
            elif Grads.NONE in outcome.gradients(event, slot) and any(
                other in scaled_steps for other in later
            ):
                message = (
                    "this gradient is not scaled, and the step would unscale it; add its term to"
                    " the loss that is scaled"
                )
                raise Obstacle(codes.GRADIENT_ORDER, event.node, message)
