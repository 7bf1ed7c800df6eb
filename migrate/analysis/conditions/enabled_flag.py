"""The user's own condition for mixed precision, such as `args.fp16`, at a given place."""

import ast
import enum
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import permutations

from ..apex.initialize import Initialize
from ..facts import Facts
from ..guesses import may_be_the_switch
from ..python.memo import Worklist, memoized
from ..python.modules import Scope, scope_of
from ..python.syntax import branches, exclusive, last_name, same, unparse
from .guards import asks_for_a_gpu, conjuncts, folded, negation
from .invariance import is_steady, is_used_up
from .respelling import Respeller


class NoFlag(enum.Enum):
    ALWAYS_ON = enum.auto()
    OUT_OF_REACH = enum.auto()


Terms = list[tuple[ast.expr, bool]]
"""Tests that must all hold, each with whether it is a real bool."""


@dataclass
class _Condition:
    """For one `initialize` to have run, as spelled at some place."""

    terms: Terms = field(default_factory=list)
    is_whole: bool = True

    @property
    def spelled(self) -> set[str]:
        return {unparse(term) for term, _ in self.terms}


class Flags:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self.setup = facts.setup

    def is_ruled_out(self, node: ast.AST) -> bool:
        """Whether the way to the node contradicts each of the conditions."""
        guards = self.facts.guards
        around = list(filter(guards.is_setting, guards.around(node)))
        flag = self.at(node) if around and self.facts.passes.effects(node) else None
        return isinstance(flag, list) and all(
            any(_contradicts(g, t) for g in around for t, _ in terms) for terms in flag
        )

    def in_own_function(self, node: ast.AST) -> list[Terms]:
        """For an `initialize` above it to have run. One elsewhere may have run too."""
        own = (i for i in self.setup.initializes if i.scope is scope_of(node))
        found = (self._condition(i, node) for i in own if self.setup.activities[i].covers(node))
        return simplified([each.terms for each in found if each.is_whole and each.terms])

    @memoized
    def at(self, node: ast.AST) -> list[Terms] | NoFlag:
        """Mixed precision is on at a node if any one of these conditions holds."""
        if not self.facts.activity.owns(scope_of(node)):
            return NoFlag.OUT_OF_REACH
        earlier = [i for i in self.setup.initializes if self.setup.activities[i].covers(node)]
        choices = [self._condition(each, node) for each in earlier or self.setup.initializes]
        whole = [choice for choice in choices if choice.is_whole]
        # `a or a and b` is just `a`, so there `b` need not be in reach.
        if not all(any(w.spelled <= choice.spelled for w in whole) for choice in choices):
            return NoFlag.OUT_OF_REACH
        either = simplified([each.terms for each in whole])
        return either if all(either) else NoFlag.ALWAYS_ON

    def _condition(self, initialize: Initialize, node: ast.AST) -> _Condition:
        found = _Condition(is_whole=not self._may_be_skipped_unseen(initialize, node))
        for term in self._terms(initialize, node):
            moved = Respeller(self.facts.flow, node).respell(term)
            if moved is None and asks_for_a_gpu(term):
                continue  # autocast does nothing to tensors on another device anyway
            if moved is None or self.facts.guards.may_lapse(term, initialize):
                found.is_whole = False
            elif isinstance(moved, ast.Compare) and isinstance(moved.left, ast.IfExp):
                found.terms += [(t, self.facts.settings.is_bool(t)) for t in folded(moved)]
            else:
                found.terms.append((moved, self.facts.settings.is_bool(term)))
        others = [term for term, _ in found.terms]
        found.terms = [
            t for t in found.terms if not any(_differ(o, negation(t[0])) for o in others)
        ]
        return found

    def _may_be_skipped_unseen(self, initialize: Initialize, node: ast.AST) -> bool:
        """Whether the node can run without it, for a reason that is not among the terms."""
        if not self.facts.can_train_without_apex:
            return False
        guards = self.facts.guards
        terms = self._terms(initialize, node)
        if self._also_guard_the_scaling(terms):
            return False
        listed = set(map(unparse, terms))
        for start in self._starts_before(node, initialize):
            later = self._call_towards(node, scope_of(start))
            if len(self._callees(start)) > 1 or guards.has_other_conditions(start, later):
                return True
            around = set(map(unparse, self._choices(start, later)))
            if around - listed - _required(start) and not self._has_rival(start, initialize):
                return True
        return False

    def _also_guard_the_scaling(self, terms: list[ast.expr]) -> bool:
        """If `args.fp16` alone leads to `scale_loss`, then it shows that `initialize` ran."""
        names = {last_name(term).lower() for term in terms} - {""}
        guards = self.facts.guards
        around = map(guards.around, self.facts.events.scale_losses)
        flags = (
            {last_name(g).lower() for g in each if guards.chooses_scaling(g)} for each in around
        )
        return any(own and own <= names for own in flags)

    def _starts_before(self, node: ast.AST, initialize: Initialize) -> list[ast.AST]:
        """`initialize`, and the calls that lead to it from the functions that go on to the node."""
        after = self.setup.activities[initialize].after
        found = [start for s in after if self._call_towards(node, s) for start in after[s]]
        for start in found:
            below = (each for callee in self._callees(start) for each in after.get(callee, ()))
            found += [each for each in below if each not in found]
        return found or [initialize.call]

    def _callees(self, start: ast.AST) -> set[Scope]:
        sites = self.facts.flow.calls.callees(start) if isinstance(start, ast.Call) else []
        return {site.callee for site in sites}

    def _has_rival(self, start: ast.AST, initialize: Initialize) -> bool:
        """Whether the other branch of an `if` around it starts Apex too."""
        scope = scope_of(start)
        others = (i for i in self.setup.initializes if i is not initialize)
        rivals = [s for i in others for s in self.setup.activities[i].after.get(scope, ())]
        rivals += self.setup.activities[initialize].after[scope]
        return any(exclusive(rival, start) for rival in rivals)

    @memoized
    def _terms(self, initialize: Initialize, node: ast.AST) -> list[ast.expr]:
        """The conditions for `initialize` to have run, and with casts on."""
        terms: list[ast.expr] = []
        of_callers: list[ast.expr] = []  # last, so that they are only read under mixed precision
        for starts in reversed(self.setup.activities[initialize].after.values()):
            if initialize.call in starts:
                starts = [initialize.call]
            starts = self._lasting(initialize, *starts)
            sure, likely = zip(*(self._guards_of(s, initialize, node) for s in starts), strict=True)
            terms += _common(sure)
            of_callers += _common(likely)
        return terms + self.facts.guards.own_terms(initialize) + of_callers

    @memoized
    def _lasting(self, initialize: Initialize, *starts: ast.AST) -> list[ast.AST]:
        return list(filter(self.setup.activities[initialize].lasts, starts)) or [*starts]

    def _guards_of(
        self, start: ast.AST, initialize: Initialize, node: ast.AST
    ) -> tuple[list[ast.expr], list[ast.expr]]:
        """Of `initialize` or a call that leads to it: those that decide, and those that tell."""
        scope = scope_of(start)
        later = self._call_towards(node, scope)
        guards = self._choices(start, later)
        if scope is initialize.scope:
            return [guard for guard in guards if not self._is_either_way(guard, initialize)], []

        def decides(guard: ast.expr) -> bool:
            is_a_step = isinstance(start, ast.Call) and all(
                callee.name != "__init__" and not self._call_towards(node, callee)
                for callee in self._callees(start)
            )
            return (
                may_be_the_switch(guard)
                or self.facts.guards.chooses_scaling(guard)
                or (
                    is_a_step
                    and self.facts.guards.is_only_for_apex(guard, start)
                    and not self._has_rival(start, initialize)
                )
            )

        def still_tells(guard: ast.expr) -> bool:
            """`args.do_train` shows later whether `initialize` ran; `self.net is None` does not."""
            return (
                is_steady(guard, self.setup.activities[initialize])
                and Respeller(self.facts.flow, node).respell(guard) is not None
            )

        deciding = list(filter(decides, guards))
        if not (later and self._is_only_route(initialize, scope)):
            return deciding, []
        return deciding, [g for g in guards if g not in deciding and still_tells(g)]

    @memoized
    def _choices(self, start: ast.AST, later: ast.AST | None) -> list[ast.expr]:
        around = self.facts.guards.around(start, later)
        return [g for g in around if "__name__" not in unparse(g) and not is_used_up(g, start)]

    @memoized
    def _is_either_way(self, guard: ast.expr, initialize: Initialize) -> bool:
        """`if training: initialize(net, opt) else: initialize(net)` casts alike on both sides."""
        guards = self.facts.guards
        terms = list(map(unparse, guards.own_terms(initialize)))
        alike = [
            i for i in self.setup.initializes if list(map(unparse, guards.own_terms(i))) == terms
        ]

        def always_starts(statement: ast.AST) -> bool:
            if isinstance(statement, ast.If):
                return all(any(map(always_starts, a)) for a in (statement.body, statement.orelse))
            return any(each.statement is statement for each in alike)

        return any(
            always_starts(branch)
            and any(same(guard, term) for term in conjuncts(branch.test, truth))
            for branch, truth in branches(initialize.call)
        )

    def _is_only_route(self, initialize: Initialize, caller: Scope) -> bool:
        """One chain of functions leads to it, and the caller starts Apex in no other way."""
        activities, callers = self.setup.activities, self.facts.flow.calls.callers
        functions = (scope for scope in activities[initialize].after if scope.outer)
        if any(len({scope_of(site.call) for site in callers(f)}) > 1 for f in functions):
            return False
        return not any(caller in activities[i].after for i in activities if i is not initialize)

    def _call_towards(self, node: ast.AST, scope: Scope) -> ast.AST | None:
        """The node if it is in the scope, or else the least guarded call there that leads to it."""
        return node if scope_of(node) is scope else self._call_of(scope_of(node), scope)

    @memoized
    def _call_of(self, function: Scope, scope: Scope) -> ast.Call | None:
        functions, calls = Worklist([function]), list[ast.Call]()
        for each in functions:
            sites = self.facts.activity.callers(each) if each is not scope and each.outer else []
            functions.add(scope_of(site.call) for site in sites)
            calls += [site.call for site in sites if scope_of(site.call) is scope]
        return min(calls, key=lambda call: len(self.facts.guards.around(call)), default=None)


def simplified(either: list[Terms]) -> list[Terms]:
    """`a and b or not a and b` is `b`, and `a or a and b` is `a`."""
    spelled = [{unparse(term): (term, is_bool) for term, is_bool in terms} for terms in either]
    for first, second in permutations(spelled, 2):
        ours, theirs = first.keys() - second.keys(), second.keys() - first.keys()
        is_negated = len(ours) == 1 and theirs == {
            unparse(each) for text in ours for each in conjuncts(first[text][0], False)
        }
        if not ours or (is_negated and len(theirs) == 1):
            common = [first[text] for text in first if text in second]
            others = (each for each in spelled if each is not first and each is not second)
            return simplified([common, *(list(each.values()) for each in others)])
    return [list(each.values()) for each in spelled]


def _contradicts(first: ast.expr, second: ast.expr) -> bool:
    return same(negation(first), second) or _differ(first, second)


def _differ(first: ast.expr, second: ast.expr) -> bool:
    """`x == "a"` and `x == "b"`."""
    ours, theirs = (re.fullmatch(r"([\w.]+) == ('[^']*')", unparse(e)) for e in (first, second))
    return bool(ours and theirs and ours[1] == theirs[1] and ours[2] != theirs[2])


def _common(guards: Sequence[list[ast.expr]]) -> list[ast.expr]:
    return [g for g in guards[0] if all(any(same(g, h) for h in other) for other in guards)]


def _required(start: ast.AST) -> set[str]:
    """The conditions without which the program ends: `else: sys.exit()`."""
    found = set()
    for branch, truth in branches(start):
        other = branch.orelse if truth else branch.body
        last = other[-1] if isinstance(other, list) and other else None
        if last and (isinstance(last, ast.Raise) or re.match(r"(\w+\.)?exit\(", unparse(last))):
            found |= set(map(unparse, conjuncts(branch.test, truth)))
    return found
