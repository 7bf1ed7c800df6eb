"""What a handler that lets training go on finds different under GradScaler."""

import ast
from collections.abc import Iterator

from ..gradients.events import Act, Event
from ..gradients.failures import survives
from ..gradients.order import Order
from ..gradients.protocol import Grads, Outcome
from ..python.syntax import local_ancestors, loops_around, statement_of, within


def interruptible_steps(order: Order, steps: list[Event]) -> Iterator[Event]:
    """If one runs out of memory, its `update()` is left out and the loop goes on."""
    for step in steps:
        for site in order.sites(step.node):
            for attempt in (each for each in local_ancestors(site) if isinstance(each, ast.Try)):
                is_caught = any(within(site, each) for each in attempt.body)
                is_repeated = any(map(loops_around, order.sites(attempt)))
                if is_caught and is_repeated and survives(attempt.handlers, "RuntimeError"):
                    yield step


def clearings_in_block(order: Order, outcome: Outcome) -> Iterator[Event]:
    """Inside `scale_loss`, Apex had set aside the gradients of the earlier backward passes."""
    adding = [e for e in order.of(Act.BACKWARD) if outcome.finds(e, Grads.SCALED)]
    blocks = [statement_of(e.node) for e in adding if e.node in order.events.scale_losses]
    for event in order.of(Act.ZERO, Act.MAYBE_ZERO):
        if any(within(event.node, block) for block in blocks):
            yield event
