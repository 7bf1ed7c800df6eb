"""Questions about the order of one setup's gradient events."""

import ast
from dataclasses import replace

from ..analysis.events import Act, Event, Events, Slots
from ..analysis.guards import Guards
from ..analysis.modules import scope_of
from ..analysis.syntax import (
    start,
    unique,
)
from ..analysis.trace import Trace, Tracer


class Order:
    def __init__(self, events: Events, guards: Guards) -> None:
        self.events = events
        self.tracer = Tracer(events, guards)
        self.trace = self.tracer.run({})
        self.bare: dict[ast.AST, Slots] = {}
        """The bare backward passes that must be scaled, and for which optimizers."""

    def of(self, *acts: Act) -> list[Event]:
        return sorted(
            unique(event for _, event in self.trace.nodes(*acts)), key=lambda e: start(e.node)
        )

    def after(self, event: Event, slot: int, *stops: Act) -> list[Event]:
        """What can happen to one optimizer after an event, up to the given kinds of event."""

        def stop(other: Event) -> bool:
            return slot in other.slots and other.act in (*stops, Act.INITIALIZE)

        nodes = [node for node, other in self.trace.nodes(event.act) if other == event]
        found = self.trace.reachable(nodes, stop)
        return [other for other in found if slot in other.slots or not other.slots]

    def with_bare_scaled(self, original: Trace) -> Trace:
        original.events = [
            replace(event, act=Act.BACKWARD, slots=self.bare[event.node])
            if event and event.act is Act.BARE_BACKWARD and event.node in self.bare
            else event
            for event in original.events
        ]
        return original

    def sites(self, node: ast.AST) -> list[ast.AST]:
        """The node, and every call that leads to it."""
        found = [node]
        for current in found:
            callers = (
                self.events.passes.activity.callers(scope_of(current))
                if scope_of(current).outer
                else []
            )
            found += [site.call for site in callers if site.call not in found]
        return found
