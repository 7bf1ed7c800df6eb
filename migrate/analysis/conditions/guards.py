"""The conditions under which a setup has mixed precision switched on."""

import ast
import re
from functools import cached_property

from ..apex.availability import Availability, does_work
from ..apex.initialize import Initialize
from ..apex.names import SCALE_LOSS
from ..apex.program import Program
from ..python import values as v
from ..python.bindings import sole_value
from ..python.memo import memoized
from ..python.modules import Scope, module_of, scope_of
from ..python.syntax import (
    NOT_CONSTANT,
    blocks,
    branches,
    constant,
    dotted,
    early_exits,
    find,
    last_name,
    local_ancestors,
    parent,
    receiver,
    same,
    targets_in,
    unparse,
    within,
)
from .invariance import is_changed_around, is_steady, is_used_up, varies_by_call
from .settings import Settings

_HAS_A_GPU = re.compile(
    r"[\w.]*cuda\.is_available\(\)|[\w.]*cuda\.device_count\(\)( > 0| >= 1| != 0)?"
    r"|.* == (torch\.device\()?'cuda[:\d]*'\)?|.* != (torch\.device\()?'cpu'\)?"
    r"|'cuda' in .*|.*\.startswith\('cuda'\)|.*\.is_cuda"
)


def asks_for_a_gpu(test: ast.expr) -> bool:
    """Whether it only tells a GPU from the CPU, by torch's own words for them."""
    return bool(_HAS_A_GPU.fullmatch(unparse(sole_value(test) if parent(test) else test)))


def conjuncts(test: ast.expr, truth: bool = True) -> list[ast.expr]:
    """Tests that all hold exactly when this one has the given truth."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return conjuncts(test.operand, not truth)
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) == truth:
        return [part for operand in test.values for part in conjuncts(operand, truth)]
    return [test if truth else negation(test)]


_OPPOSITES: dict[type[ast.cmpop], type[ast.cmpop]] = {
    ast.Eq: ast.NotEq,
    ast.Is: ast.IsNot,
    ast.In: ast.NotIn,
}
_OPPOSITES |= {second: first for first, second in _OPPOSITES.items()}


def negation(test: ast.expr) -> ast.expr:
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _OPPOSITES:
        return ast.Compare(test.left, [_OPPOSITES[type(test.ops[0])]()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


class Guards:
    def __init__(self, program: Program, availability: Availability) -> None:
        self.setup = setup = program.setup
        self.availability = availability
        training = [i for i in setup.initializes if i.optimizers]
        self._given = [
            self._lasting(i.call) + self._around_helper(i.scope, program) + self.own_terms(i)
            for i in training
        ]
        self._assumed = [term for call in setup.calls(SCALE_LOSS) for term in self._exclusive(call)]

    def _lasting(self, call: ast.Call) -> list[ast.expr]:
        return [term for term in self.around(call) if not is_used_up(term, call)]

    def _around_helper(self, helper: Scope, program: Program) -> list[ast.expr]:
        """The conditions of its only call, if it does no training and leaves them as they are."""
        calls = self.setup.flow.calls
        is_helper = helper.outer and not any(receiver(call, "backward") for call in helper.calls)
        sites = calls.callers(helper) if is_helper and not calls.escapes(helper) else []
        terms = self._lasting(sites[0].call) if len(sites) == 1 else []
        if not terms or program.is_looked_up(helper):
            return []
        return [t for t in terms if not is_changed_around(t, sites[0].call, self.setup.flow)]

    def around(self, node: ast.AST, outside: ast.AST | None = None) -> list[ast.expr]:
        """The conditions on the way to a node, leaving out those that also lead to `outside`."""
        return list(self._around(node, outside))

    @memoized
    def _around(self, node: ast.AST, outside: ast.AST | None) -> list[ast.expr]:
        shared = branches(outside) if outside else []
        found: list[ast.expr] = []
        for branch, truth in reversed(branches(node)):
            test = self.availability.simplify(branch.test)
            if (branch, truth) not in shared and not isinstance(test, bool):
                found += conjuncts(test, truth)
        for branch in self._exits(node, outside):
            test = self.availability.simplify(branch.test)
            if not isinstance(test, bool) and self._is_listed(branch):
                found += conjuncts(test, False)
        return found

    def are_exclusive(self, first: ast.AST, second: ast.AST) -> bool:
        """Whether a setting lets only one of two places in a function run."""
        opposites = {unparse(negation(t)) for t in self.around(first) if self.is_setting(t)}
        return not opposites.isdisjoint(map(unparse, self.around(second)))

    def has_other_conditions(self, node: ast.AST, outside: ast.AST | None) -> bool:
        """Whether something that `around` does not list may keep the node from running."""
        exits = self._exits(node, outside)
        return not all(map(self._is_listed, exits)) or any(
            isinstance(above, ast.Match | ast.BoolOp) and not (outside and within(outside, above))
            for above in local_ancestors(node)
        )

    def _is_listed(self, exit: ast.If) -> bool:
        """Passing this `if ...: return` says something that stays true."""
        test = self.availability.simplify(exit.test)
        return isinstance(test, bool) or self.is_setting(exit.test)

    @memoized
    def is_setting(self, test: ast.expr) -> bool:
        """Whether it gives one answer from `initialize` on, unlike `epoch == 0`."""
        simple, activity = self.availability.simplify(test), self.setup.activity
        return isinstance(simple, bool) or (
            is_steady(simple, activity) and not varies_by_call(simple, activity)
        )

    @memoized
    def chooses_scaling(self, test: ast.expr) -> bool:
        """Whether the program itself asks it again, to learn whether to call `scale_loss`."""
        return any(self._says_the_same(test, term) for term in self._scaling_terms)

    @cached_property
    def _scaling_terms(self) -> list[ast.expr]:
        """Of each `if` that has `scale_loss` on one side and a plain backward pass on the other."""
        found = []
        for call in self.setup.calls(SCALE_LOSS):
            for branch, truth in branches(call):
                other = branch.orelse if truth else branch.body
                calls = find(ast.Call, *other) if isinstance(other, list) else []
                test = self.availability.simplify(branch.test)
                if any(receiver(c, "backward") for c in calls) and not isinstance(test, bool):
                    found += conjuncts(test, truth)
                    break
        return found

    @memoized
    def is_only_for_apex(self, guard: ast.expr, start: ast.AST) -> bool:
        """Whether its branch does nothing but start Apex, so that the program goes on without."""
        for branch, truth in branches(start):
            test = self.availability.simplify(branch.test)
            if isinstance(test, bool) or not any(same(guard, t) for t in conjuncts(test, truth)):
                continue
            arm = branch.body if truth else branch.orelse
            statements = find(ast.stmt, *arm) if isinstance(arm, list) else []
            work = [s for s in statements if not blocks(s) and does_work(s)]
            return all(within(start, statement) for statement in work)
        return False

    def _exits(self, node: ast.AST, outside: ast.AST | None) -> list[ast.If]:
        shared = early_exits(outside) if outside else []
        return [branch for branch in early_exits(node) if branch not in shared]

    def excludes(self, node: ast.AST) -> bool:
        """Whether it lies in a branch that is never taken while the scaler is enabled."""
        return any(self.truth_when_on(term) is False for term in self.around(node))

    @memoized
    def may_lapse(self, guard: ast.expr, initialize: Initialize) -> bool:
        """Whether it may fail later, when Apex is on all the same, as `epoch == 0` does."""
        if is_used_up(guard, initialize.call):
            return True
        if asks_for_a_gpu(guard) or self.chooses_scaling(guard):
            return False
        if not is_steady(guard, self.setup.activities[initialize]):
            return True
        is_new_each_time = bool(initialize.models) and all(
            isinstance(made := sole_value(model), ast.Call) and scope_of(made) is initialize.scope
            for model in initialize.models
        )
        return not is_new_each_time and varies_by_call(guard, self.setup.activity)

    @memoized
    def own_terms(self, initialize: Initialize) -> list[ast.expr]:
        """What the arguments of `initialize` add: `enabled`, and a level that is not O0."""
        if initialize.never_casts:
            return [ast.Constant(False)]
        found: list[ast.expr] = []
        if (
            "enabled" in initialize.options
            and constant(initialize.options["enabled"]) is NOT_CONSTANT
        ):
            enabled = self.availability.simplify(initialize.options["enabled"])
            found += [] if enabled is True else conjuncts(enabled or ast.Constant(False))
        if "O0" in initialize.levels and not self._rules_out_o0(initialize):
            level = initialize.options["opt_level"]
            number = Settings(self.setup.flow).number_in(level)
            off = ast.Constant(0 if number else "O0")
            found += folded(ast.Compare(number or level, [ast.NotEq()], [off]))
        return found

    def _rules_out_o0(self, initialize: Initialize) -> bool:
        """`f"O{n}"` under `if n > 0`."""
        number = re.fullmatch(r"f'O\{([\w.]+)\}'", unparse(initialize.options["opt_level"]))
        name, call = number[1] if number else "", initialize.call
        tests = [t for t in self.around(call) if unparse(t) in (f"{name} > 0", f"{name} >= 1")]
        stores = (t for branch, _ in branches(call) for t in targets_in(branch))
        return bool(tests) and name not in map(unparse, stores)

    @memoized
    def truth_when_on(self, test: ast.expr) -> bool | None:
        """What a test gives whenever the setup's scaler is enabled."""
        simple = self.availability.simplify(test)
        if isinstance(simple, bool):
            return simple
        if isinstance(simple, ast.UnaryOp) and isinstance(simple.op, ast.Not):
            inner = self.truth_when_on(simple.operand)
            return None if inner is None else not inner
        if isinstance(simple, ast.BoolOp):
            decisive = isinstance(simple.op, ast.Or)
            truths = [self.truth_when_on(operand) for operand in simple.values]
            if decisive in truths or None not in truths:
                return decisive if decisive in truths else not decisive
        for truth, claim in ((True, simple), (False, negation(simple))):
            if any(self._equivalent(claim, term) for term in self._assumed):
                return truth
            if self._given and all(
                any(self._equivalent(claim, t) for t in ts) for ts in self._given
            ):
                return truth
        return None

    def _exclusive(self, call: ast.Call) -> list[ast.expr]:
        """A branch that scales by other means cannot be taken while Apex is in use."""
        found: list[ast.expr] = []
        for branch, truth in branches(call):
            other = branch.orelse if truth else branch.body
            if isinstance(other, list) and any(map(scales_by_itself, find(ast.Call, *other))):
                found += conjuncts(branch.test, truth)
        return found

    def _equivalent(self, first: ast.expr, second: ast.expr) -> bool:
        """`second` held when Apex started, and `first` asks no more of the same things."""
        return (self._says_the_same(first, second) or self._is_below_bound(first, second)) and (
            self.is_setting(second) or self.chooses_scaling(second)
        )

    def _is_below_bound(self, claim: ast.expr, bound: ast.expr) -> bool:
        """`level != -1` follows from `level >= 0`."""
        if not (isinstance(claim, ast.Compare) and isinstance(bound, ast.Compare)):
            return False
        least = re.fullmatch(r"[\w.]+ >(=?) (-?\d+)", unparse(bound))
        unequal = least and re.fullmatch(r"[\w.]+ != (-?\d+)", unparse(claim))
        is_below = unequal and least and int(unequal[1]) + bool(least[1]) <= int(least[2])
        return bool(is_below) and self._says_the_same(claim.left, bound.left)

    def _says_the_same(self, first: ast.AST, second: ast.AST) -> bool:
        if dotted(first) and dotted(second):
            return self._same_value(first, second)
        if type(first) is not type(second):
            return False
        ours, theirs = list(ast.iter_child_nodes(first)), list(ast.iter_child_nodes(second))
        is_alike = (constant(first), len(ours)) == (constant(second), len(theirs))
        return is_alike and all(map(self._says_the_same, ours, theirs))

    def _same_value(self, first: ast.AST, second: ast.AST) -> bool:
        """Options travel in ways that we cannot follow, so one spelling is one option."""
        if parent(first) is None or parent(second) is None:
            return same(first, second)
        ours, theirs = self.setup.flow.values(first), self.setup.flow.values(second)
        if any(v.has_identity(value) and value in theirs for value in ours):
            return True
        if isinstance(first, ast.Name) and isinstance(second, ast.Name):
            return same(first, second) and (set(ours) == set(theirs) or not (ours and theirs))
        return same(first, second)


def folded(test: ast.expr) -> list[ast.expr]:
    """Tests that hold exactly when this one does: `c` for `("a" if c else "b") != "b"`."""
    if not (isinstance(test, ast.Compare) and isinstance(choice := test.left, ast.IfExp)):
        return [test]
    other = constant(test.comparators[0])
    if (
        len(test.ops) > 1
        or not isinstance(test.ops[0], ast.Eq | ast.NotEq)
        or other is NOT_CONSTANT
    ):
        return [test]

    def truth(arm: ast.expr) -> bool | None:
        is_equal = constant(arm) == other
        return (
            is_equal == isinstance(test.ops[0], ast.Eq) if isinstance(arm, ast.Constant) else None
        )

    for failing, chosen in ((choice.orelse, choice.body), (choice.body, choice.orelse)):
        if truth(failing) is False and truth(chosen) is not False:
            rest = [] if truth(chosen) else folded(ast.Compare(chosen, test.ops, test.comparators))
            return conjuncts(choice.test, chosen is choice.body) + rest
    return [] if truth(choice.body) and truth(choice.orelse) else [test]


def scales_by_itself(call: ast.Call) -> bool:
    """`scaler.scale(loss).backward()`, or an engine's `model.backward(loss)`."""
    owner = receiver(call, "backward")
    if owner is None:
        return False
    if receiver(sole_value(owner), "scale") is not None:
        return True
    if not call.args:
        return False
    # A tensor has no `step`, and its `backward` takes a gradient, not a loss.
    methods = (module_of(call).attributes.get(name, ()) for name in ("step", "zero_grad", "train"))
    return any(same(method.value, owner) for each in methods for method in each) or any(
        other is not call and same(loss, call.args[0])
        for other in scope_of(call).calls
        for loss in _backpropagated(other)
    )


def _backpropagated(call: ast.Call) -> list[ast.expr]:
    if last_name(call.func) in ("scale_loss", "scale"):
        return call.args[:1]
    return list(filter(None, [receiver(call, "backward")]))
