"""The orders in which gradient events can happen while mixed precision is on.

Calls that train are followed into their callees, and a condition that was tested once keeps its
truth until something assigns to it, so `if last: clip` and `if last: step` go together.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from .events import Act, Event, Events, Slots
from .guards import Guards, conjuncts, negation
from .modules import Scope, scope_of
from .syntax import (
    Definition,
    Jump,
    Loop,
    blocks,
    constant,
    dotted,
    find,
    header_expressions,
    is_pure,
    last_name,
    parameters,
    targets_in,
    unique,
)

Facts = frozenset[str]
States = set[tuple[int, Facts]]
"""The last event on each path, and the tests known to hold there."""
Marks = dict[tuple[ast.stmt, bool], list[Event]]
"""Events to imagine before (False) or after (True) a statement."""

_MAX_STATES = 400
_MAX_CALL_DEPTH = 12
_CHANGES_BY_ITSELF = re.compile(r"%|iter|step\b|epoch|count|idx|random|\(")


@dataclass
class Trace:
    """A graph of events. Node 0 is the start; an event is repeated for each way to reach it."""

    events: list[Event | None] = field(default_factory=lambda: [None])
    following: dict[int, set[int]] = field(default_factory=lambda: defaultdict(set))

    def nodes(self, *acts: Act) -> list[tuple[int, Event]]:
        return [(n, e) for n, e in enumerate(self.events) if e and e.act in acts]

    def reachable(self, first: int, stops: Callable[[Event], bool]) -> list[Event]:
        """The events after a node, up to and including those that stop the search."""
        seen, pending, found = set[int](), sorted(self.following[first]), []
        for node in pending:
            if node not in seen:
                seen.add(node)
                event = self.events[node]
                found += [event] if event else []
                if not (event and stops(event)):
                    pending += sorted(self.following[node])
        return unique(found)


@dataclass
class _Frame:
    path: tuple[ast.AST, ...]
    optimizers: dict[str, Slots]
    """Which optimizers this call's parameters hold."""
    returns: States = field(default_factory=set)
    breaks: States = field(default_factory=set)
    continues: States = field(default_factory=set)


def trace(events: Events, guards: Guards, marks: Marks | None = None) -> Trace:
    return _Tracer(events, guards, marks or {}).run()


class _Tracer:
    def __init__(self, events: Events, guards: Guards, marks: Marks) -> None:
        self.events = events
        self.guards = guards
        self.marks = marks
        self.activity = events.passes.activity
        self.trace = Trace()
        self._numbers: dict[object, int] = {}
        self._known: dict[ast.AST, list[Event]] = {}

    def run(self) -> Trace:
        roots = [s for s in self.activity.scopes if self._is_root(s) and self.events.trains(s)]
        start: States = {(0, frozenset())}
        for root in roots:
            if root in self.activity.after:
                self._call(root, start, _Frame((), {}))
        # A framework calls the others: over and over, and backward passes before steps.
        hooks = [root for root in roots if root not in self.activity.after]
        stepping = [r for r in hooks if Act.STEP in self.events.acts_of(r)]
        whole = [r for r in stepping if Act.BACKWARD in self.events.acts_of(r)]
        for root in whole:
            self._repeat([root], start)
        early = [r for r in hooks if r not in stepping and Act.BACKWARD in self.events.acts_of(r)]
        late = [root for root in stepping if root not in whole]
        states = start
        for _ in range(2 if early else 0):
            states = self._repeat(early, states)
            states = set().union(*(self._call(root, states, _Frame((), {})) for root in late))
        return self.trace

    def _is_root(self, scope: Scope) -> bool:
        callers = self.events.flow.calls.callers(scope) if scope.outer else []
        if scope in self.activity.after:
            return not callers
        return scope in self.activity.roots and not self.activity.callers(scope)

    def _repeat(self, roots: list[Scope], states: States) -> States:
        seen: States = set()
        while states:
            results = (self._call(root, states, _Frame((), {})) for root in roots)
            states = {(n, _lasting(facts)) for n, facts in set().union(*results)} - seen
            seen |= states
        return seen

    def _call(self, function: Scope, states: States, frame: _Frame) -> States:
        if isinstance(function.node, ast.Lambda):
            return self._expression(function.node.body, states, frame)
        return self._block(function.body, states, frame) | frame.returns

    def _block(self, block: list[ast.stmt], states: States, frame: _Frame) -> States:
        for statement in block:
            if states and not isinstance(statement, Definition):
                states = self._emit(self.marks.get((statement, False), ()), states, frame)
                states = self._statement(statement, states, frame)
                states = self._emit(self.marks.get((statement, True), ()), states, frame)
            if len(states) > _MAX_STATES:
                states = {(node, frozenset()) for node, _ in states}
        return states

    def _statement(self, statement: ast.stmt, states: States, frame: _Frame) -> States:
        if not self._matters(statement):
            return _forget(states, statement)
        if isinstance(statement, ast.With) and (scaling := self._scaling(statement)):
            inside = [e for s in statement.body for e in self._flattened(self._of(s))]
            readers = [
                replace(e, act=Act.READ_IN_BLOCK) for e in inside if e.act in (Act.READ, Act.SYNC)
            ]
            return self._emit([*readers, *scaling], _forget(states, statement), frame)
        for expression in header_expressions(statement):
            states = _forget(self._expression(expression, states, frame), expression)
        if isinstance(statement, ast.If):
            taken, skipped = (
                self._assume(statement.test, truth, states) for truth in (True, False)
            )
            return self._block(statement.body, taken, frame) | self._block(
                statement.orelse, skipped, frame
            )
        if isinstance(statement, Loop):
            return self._loop(statement, states, frame)
        if isinstance(statement, ast.Try):
            return self._attempt(statement, states, frame)
        if isinstance(statement, Jump):
            exits = {
                ast.Return: frame.returns,
                ast.Break: frame.breaks,
                ast.Continue: frame.continues,
            }
            exits[type(statement)].update(states)
        if isinstance(statement, Jump | ast.Raise):
            return set()
        inner = blocks(statement)
        return set().union(*(self._block(b, states, frame) for b in inner)) if inner else states

    def _loop(self, loop: Loop, states: States, frame: _Frame) -> States:
        """We take it that a loop runs at least once, and one over optimizers as a single act."""
        inner = replace(frame, breaks=set(), continues=set())
        seen: States = set()
        finished: States = set()
        while states:
            seen |= states
            entering = {(n, _lasting(facts, loop)) for n, facts in _forget(states, loop)}
            finished |= self._block(loop.body, entering, inner) | inner.continues
            states = set() if self._is_over_optimizers(loop) else finished - seen
        endless = isinstance(loop, ast.While) and constant(loop.test) in (True, 1)
        return self._block(loop.orelse, set() if endless else finished, frame) | inner.breaks

    def _is_over_optimizers(self, loop: Loop) -> bool:
        inside = [
            event for statement in loop.body for event in self._flattened(self._of(statement))
        ]
        return not any(event.act in (Act.BACKWARD, Act.BARE_BACKWARD) for event in inside)

    def _attempt(self, attempt: ast.Try, states: States, frame: _Frame) -> States:
        finished = self._block(attempt.orelse, self._block(attempt.body, states, frame), frame)
        for handler in attempt.handlers:
            if attempt not in self.guards.availability.guards:
                finished |= self._block(handler.body, states, frame)
        return self._block(attempt.finalbody, finished, frame)

    def _assume(self, test: ast.expr, truth: bool, states: States) -> States:
        if self.guards.truth_when_on(test) is (not truth):
            return set()
        terms = [term for term in conjuncts(test, truth) if is_pure(term)]
        claims = {ast.unparse(term) for term in terms}
        denials = [{ast.unparse(part) for part in conjuncts(negation(term))} for term in terms]
        return {(n, facts | claims) for n, facts in states if not any(d <= facts for d in denials)}

    def _expression(self, root: ast.AST, states: States, frame: _Frame) -> States:
        for event in self._of(root):
            if event.act is Act.CALL:
                states = self._follow(event, states, frame)
            else:
                states = self._emit([event], states, frame)
        return states

    def _follow(self, event: Event, states: States, frame: _Frame) -> States:
        assert isinstance(event.node, ast.Call)
        sites = self.events.flow.calls.callees(event.node)
        if not any(self.events.trains(site.callee) for site in sites):
            return self._emit(self._flattened([event]), states, frame)
        if event.node in frame.path or len(frame.path) > _MAX_CALL_DEPTH:
            return states
        result: States = set()
        # An abstract method, which only raises, contributes no path.
        for site in sites:
            assert isinstance(site.callee.node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda)
            given = {p.arg: site.argument(p) for p in parameters(site.callee.node)}
            held = {name: self._slots(e, frame) for name, e in given.items() if e and dotted(e)}
            fixed = {
                name if constant(e) else f"not {name}"
                for name, e in given.items()
                if isinstance(constant(e), bool)
            }
            for facts in {facts for _, facts in states}:
                entering = {(n, _shared(facts) | fixed) for n, known in states if known == facts}
                inner = _Frame((*frame.path, event.node), held)
                local = facts - _shared(facts)
                result |= {
                    (n, _shared(f) | local) for n, f in self._call(site.callee, entering, inner)
                }
        return result

    def _slots(self, expression: ast.expr, frame: _Frame) -> Slots:
        passed = frame.optimizers.get(expression.id) if isinstance(expression, ast.Name) else None
        return passed or self.events.slots(expression)

    def _flattened(self, events: Iterable[Event]) -> Iterator[Event]:
        """A call of a helper counts as the things that the helper does."""
        for event in events:
            if event.act is not Act.CALL or not isinstance(event.node, ast.Call):
                yield event
                continue
            sites = self.events.flow.calls.callees(event.node)
            acts = {act for site in sites for act in self.events.acts_of(site.callee)}
            acts -= {Act.READ, Act.MAYBE_READ} if Act.SYNC in acts else set()
            acts -= {Act.MAYBE_READ} if Act.READ in acts else set()
            order = sorted(acts, key=lambda act: (act in (Act.ZERO, Act.MAYBE_ZERO), act.value))
            yield from (replace(event, act=act) for act in order)

    def _emit(self, events: Iterable[Event], states: States, frame: _Frame) -> States:
        for event in events:
            named = [self._slots(e, frame) for e in self.events.optimizers_in(event)]
            if named and all(named):
                event = replace(event, slots=frozenset().union(*named))
            reached: States = set()
            for previous, facts in sorted(states, key=lambda state: (state[0], sorted(state[1]))):
                number = self._numbers.setdefault(
                    (event, frame.path, facts), len(self.trace.events)
                )
                if number == len(self.trace.events):
                    self.trace.events.append(event)
                self.trace.following[previous].add(number)
                reached.add((number, facts))
            states = reached
        return states

    def _of(self, node: ast.AST) -> list[Event]:
        if node not in self._known:
            starts = self.activity.after.get(scope_of(node), ())
            found = self.events.of(node)
            self._known[node] = [
                e for e in found if self.activity.covers(e.node) or e.node in starts
            ]
        return self._known[node]

    def _scaling(self, block: ast.With) -> list[Event]:
        return [e for item in block.items for e in self._of(item) if e.act is Act.BACKWARD]

    def _matters(self, statement: ast.stmt) -> bool:
        return bool(self._of(statement)) or any(
            isinstance(s, Jump | ast.Raise) for s in find(ast.stmt, statement)
        )


def _forget(states: States, node: ast.AST) -> States:
    """Drop what is known about anything that the node assigns to."""
    if not any(facts for _, facts in states):
        return states
    assigned = set(map(last_name, targets_in(node)))
    return {
        (n, frozenset(f for f in facts if assigned.isdisjoint(re.findall(r"\w+", f))))
        for n, facts in states
    }


def _lasting(facts: Facts, loop: ast.AST | None = None) -> Facts:
    """What still holds on the next round of a loop, or on the next call by a framework."""
    kept = facts if loop else _shared(facts)
    return frozenset(fact for fact in kept if not _CHANGES_BY_ITSELF.search(fact))


def _shared(facts: Facts) -> Facts:
    """Facts about attributes, such as `args.accumulate > 1`, hold in callees too."""
    return frozenset(
        f
        for f in facts
        if not re.search(r"(?<![\w.'])(?!not\b|is\b|in\b|None\b)[a-zA-Z_]\w*\b(?!\.)", f)
    )
