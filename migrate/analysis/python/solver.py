"""Answers questions that depend on each other, by iterating to a fixed point on demand."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

_Item = TypeVar("_Item")

# Past this depth questions queue up instead of nesting, which spares Python's stack.
_MAX_NESTING = 25
# A helper that is called with everything would otherwise make every answer huge.
MAX_ITEMS = 400


class Answers(dict[Hashable, tuple[_Item, ...]]):
    """What one rule says of each subject. It holds the final answers, and works out the others."""

    def __init__(
        self, solver: Solver, rule: Callable[..., Iterable[_Item]], when_cut: tuple[_Item, ...]
    ) -> None:
        self.solver, self.rule, self.when_cut = solver, rule, when_cut
        self.open: dict[Hashable, _Question] = {}

    def __missing__(self, about: Hashable) -> tuple[_Item, ...]:
        solver = self.solver
        stack = solver.stack
        question = self.open.get(about)
        if question is None:
            question = self.open[about] = _Question(self, about)
            if len(stack) >= _MAX_NESTING:
                solver.stale[question] = None
            else:
                solver.evaluate(question)
                if not (question.is_provisional or solver.may_forget):
                    del self.open[about]
                    answer = self[about] = question.answer
                    return answer
        if stack:
            asker = stack[-1]
            question.askers[asker] = None
            asker.is_provisional = True
        else:
            solver.settle()
        return question.answer


class _Question:
    """One whose answer may still grow."""

    __slots__ = ("about", "answer", "answers", "askers", "is_provisional")

    def __init__(self, answers: Answers[Any], about: Hashable) -> None:
        self.answers, self.about = answers, about
        self.answer: tuple[Any, ...] = ()
        self.askers: dict[_Question, None] = {}
        self.is_provisional = False
        """Whether it was made from an answer that was not final."""


class Solver:
    """Answers only ever grow, so cycles (recursion, loops) settle."""

    def __init__(self, may_forget: bool = False) -> None:
        self.may_forget = may_forget
        self._rules: dict[Callable[..., Any], Answers[Any]] = {}
        self.stale: dict[_Question, None] = {}
        self.stack: list[_Question] = []

    def answers(self, rule: Callable[..., Iterable[_Item]], *when_cut: _Item) -> Answers[_Item]:
        """Index it with the rule's arguments. `when_cut` ends an answer that was cut short."""
        if rule not in self._rules:
            self._rules[rule] = Answers(self, rule, when_cut)
        return self._rules[rule]

    def ask(self, rule: Callable[..., Iterable[_Item]], *about: Hashable) -> tuple[_Item, ...]:
        answers = self._rules.get(rule)
        return (self.answers(rule) if answers is None else answers)[about]

    @property
    def is_settled(self) -> bool:
        """Whether the answers given now are final."""
        return not self.stack

    def forget(self, rule: Callable[..., Iterable[Any]], *about: Hashable) -> None:
        """Drops an answer that no longer holds, and all that were made from it."""
        assert self.may_forget
        pending: list[tuple[Answers[Any], Hashable]] = [(self.answers(rule), about)]
        for answers, subject in pending:
            if question := answers.open.pop(subject, None):
                pending += [(asker.answers, asker.about) for asker in question.askers]

    def settle(self) -> None:
        while self.stale:
            question = next(iter(self.stale))
            del self.stale[question]
            is_wanted = question.answers.open.get(question.about) is question
            if is_wanted and len(question.answer) < MAX_ITEMS:
                self.evaluate(question)
        for answers in () if self.may_forget else self._rules.values():
            for about, each in answers.open.items():
                answers[about] = each.answer
            answers.open.clear()

    def evaluate(self, question: _Question) -> None:
        answers, about = question.answers, question.about
        self.stack.append(question)
        try:
            items = answers.rule(*about) if type(about) is tuple else answers.rule(about)
            found = (*question.answer, *items)
        except BaseException:
            for each in self._rules.values():  # Half an answer must not pass for a whole one.
                each.open.clear()
            raise
        finally:
            self.stack.pop()
        if len(found) > 1:
            found = tuple(dict.fromkeys(found))
        if len(found) > len(question.answer):
            is_cut = len(found) >= MAX_ITEMS
            question.answer = found[:MAX_ITEMS] + answers.when_cut if is_cut else found
            self.stale |= question.askers
