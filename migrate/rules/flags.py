"""The user's own condition for mixed precision, such as `args.fp16`, at a given place."""

import ast
import enum
from dataclasses import dataclass, field

from ..analysis.guards import asks_for_a_gpu, is_about_precision, is_used_up, not_o0
from ..analysis.initialize import Initialize
from ..analysis.modules import Scope, scope_of
from ..analysis.steadiness import is_steady
from ..analysis.syntax import exclusive, unparse
from .context import Context
from .respelling import Respeller


class NoFlag(enum.Enum):
    ALWAYS_ON = enum.auto()
    OUT_OF_REACH = enum.auto()


@dataclass
class _Condition:
    """For one `initialize` to have run, as spelled at some place."""

    terms: list[tuple[ast.expr, bool]] = field(default_factory=list)
    """Each with whether it is a real bool."""
    is_whole: bool = True

    @property
    def spelled(self) -> set[str]:
        return {unparse(term) for term, _ in self.terms}


class Flags:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.setup = context.setup
        self._found: dict[ast.AST, str | NoFlag] = {}

    def at(self, node: ast.AST) -> str | NoFlag:
        if node not in self._found:
            self._found[node] = self._find(node)
        return self._found[node]

    def _find(self, node: ast.AST) -> str | NoFlag:
        if not self.context.activity.owns(scope_of(node)):
            return NoFlag.OUT_OF_REACH
        earlier = [i for i in self.setup.initializes if self.setup.activities[i].covers(node)]
        choices = [self._condition(each, node) for each in earlier or self.setup.initializes]
        whole = [choice for choice in choices if choice.is_whole]
        # `a or a and b` is just `a`, so there `b` need not be in reach.
        if not all(any(w.spelled <= choice.spelled for w in whole) for choice in choices):
            return NoFlag.OUT_OF_REACH
        return self.context.spell.either(node, [w.terms for w in whole]) or NoFlag.ALWAYS_ON

    def _condition(self, initialize: Initialize, node: ast.AST) -> _Condition:
        found = _Condition()
        for term in self._terms(initialize, node):
            moved = Respeller(self.context.flow, node).respell(term)
            if moved is None and asks_for_a_gpu(term):
                continue  # autocast does nothing to tensors on another device anyway
            if moved is None or self.context.guards.may_lapse(term, initialize):
                found.is_whole = False
            elif isinstance(moved, ast.Compare) and isinstance(moved.left, ast.IfExp):
                found.terms += [(t, isinstance(t, ast.Compare)) for t in not_o0(moved.left)]
            else:
                found.terms.append((moved, self.context.settings.is_bool(term)))
        return found

    def _terms(self, initialize: Initialize, node: ast.AST) -> list[ast.expr]:
        """The conditions for `initialize` to have run, and with casts on."""
        terms: list[ast.expr] = []
        of_callers: list[ast.expr] = []  # last, so that they are only read under mixed precision
        for scope, starts in reversed(self.setup.activities[initialize].after.items()):
            if len(starts) > 1:
                starts = [start for start in starts if start is initialize.call]
            for start in starts:
                sure, likely = self._guards_of(start, initialize, node)
                terms += sure
                (terms if scope is initialize.scope else of_callers).extend(likely)
        return terms + self.context.guards.own_terms(initialize) + of_callers

    def _guards_of(
        self, start: ast.AST, initialize: Initialize, node: ast.AST
    ) -> tuple[list[ast.expr], list[ast.expr]]:
        """Of `initialize` or a call that leads to it: those that decide, and those that tell."""
        scope = scope_of(start)
        later = self._call_towards(node, scope)
        around = self.context.guards.around(start, later)
        guards = [g for g in around if "__name__" not in unparse(g) and not is_used_up(g, start)]
        rivals = (i.call for i in self.setup.initializes if i is not initialize)
        is_own = scope is initialize.scope
        is_alone = is_own and not any(scope_of(r) is scope and exclusive(r, start) for r in rivals)
        if is_alone and (later or not any(map(is_about_precision, around))):
            return guards, []
        if not (is_alone or (later and self._is_only_route(initialize, scope))):
            return list(filter(is_about_precision, guards)), []

        def still_tells(guard: ast.expr) -> bool:
            """`args.do_train` shows later whether `initialize` ran; `self.net is None` does not."""
            return is_steady(guard, self.setup.activities[initialize]) and (
                is_own or Respeller(self.context.flow, node).respell(guard) is not None
            )

        kept = [g for g in guards if is_about_precision(g) or still_tells(g)]
        if is_own:
            return kept, []
        return list(filter(is_about_precision, kept)), [
            g for g in kept if not is_about_precision(g)
        ]

    def _is_only_route(self, initialize: Initialize, caller: Scope) -> bool:
        """One chain of calls leads to it, and the caller starts Apex in no other way."""
        activities, callers = self.setup.activities, self.context.flow.calls.callers
        if any(len(callers(scope)) > 1 for scope in activities[initialize].after if scope.outer):
            return False
        return not any(caller in activities[i].after for i in activities if i is not initialize)

    def _call_towards(self, node: ast.AST, scope: Scope) -> ast.AST | None:
        """The node if it is in the scope, or else the least guarded call there that leads to it."""
        found = [node]
        for current in found:
            function = scope_of(current)
            if function is not scope and function.outer:
                sites = self.context.activity.callers(function)
                found += [site.call for site in sites if site.call not in found]
        calls = (call for call in found if scope_of(call) is scope)
        return min(calls, key=lambda call: len(self.context.guards.around(call)), default=None)
