"""The conditions under which a setup has mixed precision switched on."""

import ast
import re

from . import values as v
from .apex_names import SCALE_LOSS
from .availability import Availability
from .bindings import reaching, sole_value
from .initialize import Initialize
from .modules import scope_of
from .setups import Setup
from .steadiness import is_steady
from .syntax import (
    NOT_CONSTANT,
    branches,
    constant,
    dotted,
    early_exits,
    find,
    last_name,
    local_ancestors,
    loops_around,
    parent,
    receiver,
    same,
    start,
    unparse,
    within,
)

_MAX_CALLER_DEPTH = 3
_ABOUT_PRECISION = re.compile(
    r"fp_?16|(?<![a-z])amp|apex|half|mixed|precision|opt_level|float16|O0", re.I
)


_COUNTER = re.compile(r"(\w*_)?(step|epoch|iter|iteration|it|idx|i|count)")
_HAS_A_GPU = re.compile(
    r"[\w.]*cuda\.is_available\(\)"
    r"|([\w.]+\.)?_?((use|has|is|on|with)_)?(cuda|gpu)s?(_available)?"
    r"|not [\w.]*((no|disable)_(cuda|gpu)|cpu)"
    r"|.*(device|gpu)\S* (== .*'cuda.*|!= .*'cpu'\)?|is not None|>= 0|> -1|!= -1)"
    r"|.*(gpus?|gpu_ids\)|device_count\(\))\)? (> 0|>= 1|!= 0)"
    r"|'cuda' in .*|.*\.startswith\('cuda'\)",
    re.I,
)


def is_about_precision(test: ast.expr) -> bool:
    """`step == args.fp16_start` is about time: it stops holding while Apex stays on."""
    sides = [test.left, *test.comparators] if isinstance(test, ast.Compare) else []
    counts = any(_COUNTER.fullmatch(last_name(side)) for side in sides)
    return bool(_ABOUT_PRECISION.search(unparse(test))) and not counts


def asks_for_a_gpu(test: ast.expr) -> bool:
    """Whether it only tells a GPU from the CPU, unlike `args.n_gpu > 1` or `args.gpu_fp16`."""
    return bool(_HAS_A_GPU.fullmatch(unparse(test))) and not is_about_precision(test)


def is_used_up(guard: ast.expr, call: ast.AST) -> bool:
    """`not self.ready`, in a function that sets `self.ready = True` whenever it makes the call."""
    for statement in find(ast.Assign, *scope_of(call).body):
        is_handler = any(isinstance(a, ast.ExceptHandler) for a in local_ancestors(statement))
        if is_handler or not set(branches(statement)) <= set(branches(call)):
            continue
        value = constant(statement.value)
        for name in map(unparse, statement.targets):
            falsified = {True: f"not {name}", False: name, None: f"{name} is not None"}
            spent = falsified[value] if isinstance(value, bool | None) else f"{name} is None"
            if unparse(guard) == spent and _is_tested_before(name, statement, call):
                return True
    return False


def _is_tested_before(name: str, assignment: ast.Assign, call: ast.AST) -> bool:
    around = [*(branch for branch, _ in branches(call)), *early_exits(call)]
    return any(name in unparse(b.test) and start(b.test) < start(assignment) for b in around)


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
    def __init__(self, setup: Setup, availability: Availability) -> None:
        self.setup = setup
        self.availability = availability
        training = [i for i in setup.initializes if i.optimizers]
        self._given = [
            [term for term in self.around(i.call) if not is_used_up(term, i.call)]
            + self.own_terms(i)
            for i in training
        ]
        self._assumed = [term for call in setup.calls(SCALE_LOSS) for term in self._exclusive(call)]

    def around(self, node: ast.AST, outside: ast.AST | None = None) -> list[ast.expr]:
        """The conditions on the way to a node, leaving out those that also lead to `outside`."""
        shared = branches(outside) if outside else []
        found: list[ast.expr] = []
        for branch, truth in reversed(branches(node)):
            test = self.availability.simplify(branch.test)
            if (branch, truth) not in shared and not isinstance(test, bool):
                found += conjuncts(test, truth)
        for branch in self._exits(node, outside):
            test = self.availability.simplify(branch.test)
            if not isinstance(test, bool) and is_about_precision(test):
                found += conjuncts(test, False)
        return found

    def has_other_conditions(self, node: ast.AST, outside: ast.AST | None) -> bool:
        """Whether something that `around` does not list may keep the node from running."""
        exits = self._exits(node, outside)
        return any(not is_about_precision(branch.test) for branch in exits) or any(
            isinstance(above, ast.Match | ast.BoolOp) and not (outside and within(outside, above))
            for above in local_ancestors(node)
        )

    def _exits(self, node: ast.AST, outside: ast.AST | None) -> list[ast.If]:
        shared = early_exits(outside) if outside else []
        return [branch for branch in early_exits(node) if branch not in shared]

    def excludes(self, node: ast.AST) -> bool:
        """Whether it lies in a branch that is never taken while the scaler is enabled."""
        return any(self.truth_when_on(term) is False for term in self.around(node))

    def may_lapse(self, guard: ast.expr, initialize: Initialize) -> bool:
        """Whether it may fail later, when Apex is on all the same, as `epoch == 0` does."""
        if is_used_up(guard, initialize.call):
            return True
        if is_about_precision(guard) or asks_for_a_gpu(guard):
            return False
        if not is_steady(guard, self.setup.activities[initialize]):
            return True
        names = [name for name in find(ast.Name, guard) if parent(name) is not None]
        return any(self._varies_by_call(binding) for name in names for binding in reaching(name))

    def _varies_by_call(self, binding: ast.AST, depth: int = 0) -> bool:
        """A parameter that gets a loop's variable, or other values from other callers."""
        if not isinstance(binding, ast.arg) or depth > _MAX_CALLER_DEPTH:
            return False
        sites = self.setup.flow.calls.callers(scope_of(binding))
        given = [site.argument(binding) for site in sites]
        if len({unparse(each) if each else "" for each in given}) > 1:
            return True
        return any(
            self._varies_by_call(source, depth + 1)
            or any(within(source, loop) for loop in loops_around(name))
            for name in find(ast.Name, *filter(None, given))
            for source in reaching(name)
        )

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
        if "O0" in initialize.levels:
            found += not_o0(initialize.options["opt_level"])
        return found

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
            if decisive in truths:
                return decisive
            return None if None in truths else not decisive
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
        if same(first, second):
            return is_about_precision(first) or self._same_value(first, second)
        if isinstance(first, ast.Compare) and isinstance(second, ast.Compare):
            alike = type(first.ops[0]) is type(second.ops[0]) and same(
                first.comparators[0], second.comparators[0]
            )
            return alike and self._same_value(first.left, second.left)
        return self._same_value(first, second)

    def _same_value(self, first: ast.expr, second: ast.expr) -> bool:
        if not all(dotted(node) and parent(node) for node in (first, second)):
            return False
        flow = self.setup.flow
        ours = {value for value in flow.values(first) if v.has_identity(value)}
        return is_about_precision(first) and not ours.isdisjoint(flow.values(second))


def not_o0(level: ast.expr) -> list[ast.expr]:
    if isinstance(level, ast.IfExp):
        body, orelse = constant(level.body), constant(level.orelse)
        if NOT_CONSTANT not in (body, orelse):
            return conjuncts(level.test, orelse == "O0")
        if "O0" in (body, orelse):
            chosen = level.body if orelse == "O0" else level.orelse
            return conjuncts(level.test, orelse == "O0") + not_o0(chosen)
    return [ast.Compare(level, [ast.NotEq()], [ast.Constant("O0")])]


def scales_by_itself(call: ast.Call) -> bool:
    """`scaler.scale(loss).backward()`, or an engine's `model.backward(loss)`."""
    owner = receiver(call, "backward")
    if owner is None:
        return False
    scaled = receiver(sole_value(owner), "scale") is not None
    return scaled or (
        bool(call.args)
        and "loss" not in last_name(owner).lower()
        and "loss" in unparse(call.args[0])
    )
