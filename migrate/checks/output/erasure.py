"""With our insertions erased, the result is the input with Apex erased.

Every statement of the input that is neither Apex's nor dead must be found in the result: in the
same function, in the same order and under the same conditions. It is found if a statement there
has all its words, so whatever we insert, around a statement or into it, needs no listing here.
"""

import ast
import builtins
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...sources.nodes import children, walk
from .apex_words import ApexWords, apex_imports, words_in
from .scopes import Definition, Owner, bound_by, own_nodes, parameters_of, scopes_of

_Words = frozenset[str]
_Retired = tuple[ast.FunctionDef, int, str]
_STRUCTURE = (ast.operator, ast.cmpop, ast.Return, ast.Raise, ast.Assert, ast.Break, ast.Continue)


class _Condition(NamedTuple):
    words: _Words
    truth: bool
    may_go: bool = False
    """With no words it is Apex's, like a loop over `master_params`, and any one may replace it."""


_Conditions = tuple[_Condition, ...]


@dataclass
class _Step:
    """A simple statement, or the header of a compound one."""

    line: int
    words: _Words
    conditions: _Conditions


@dataclass
class _Choice:
    """An `if` about Apex. Its arms may be merged, so each is looked for from the same place."""

    arms: list[list["_Step | _Choice"]]
    has_dead_arm: bool = False
    """It asks whether Apex is there, so either arm may go, but not both."""


def lost_code(
    old: ast.Module, new: ast.Module, apex: ApexWords, gone: Sequence[_Retired]
) -> str | None:
    scopes, old_words, new_words = dict(scopes_of(new)), set(words_in(old)), set(words_in(new))
    replaces_kernels = apex.replaces_kernels and (
        "ampmigrate" in ast.unparse(new) or not apex.uses_apex(old)
    )
    stored_steps, retired = _stored_steps(old), _retired_words(old, gone)
    is_in_use = {"autocast", "ampmigrate"} & new_words
    switches = _always_false(old) & (_around_scalers(old) if is_in_use else old_words)
    for name, owner in () if replaces_kernels else scopes_of(old):
        # A definition that went is missed in the scope around it, unless it was dead.
        twin = scopes.get(name)
        if twin is None or _alike(twin, owner):
            continue
        wanted = _Input(apex, owner, twin, new_words, retired, switches)
        steps = wanted.steps(owner.body, ())
        found = list(_Output(twin, old_words, stored_steps).steps(twin.body, ()))
        missing = _Search(found, wanted.users_conditions).first_missing(steps)
        if missing:
            return f"the result lost or moved the code of line {missing.line}"
    return None


def _always_false(module: ast.Module) -> set[str]:
    """Their branches are dead, and go where mixed precision is removed altogether."""
    nodes = walk(module)
    off = [n for n in nodes if isinstance(n, ast.Assign) and _is_false(n.value)]
    targets = {target for each in off for target in each.targets}
    stores = [n for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)]
    return {n.id for n in stores} - {n.id for n in stores if n not in targets}


def _around_scalers(module: ast.Module) -> set[str]:
    """The words of the tests that choose the project's own `scaler.scale(loss).backward()`."""
    choices = (node for node in walk(module) if isinstance(node, ast.If))
    tests = (each.test for each in choices if {"scale", "backward"} <= set(words_in(*each.body)))
    return set(words_in(*tests))


def _is_false(value: ast.expr) -> bool:
    return isinstance(value, ast.Constant) and value.value is False


def _stored_steps(module: ast.Module) -> set[str]:
    """`update` in `update = optimizer.step`."""
    stores = (node for node in walk(module) if isinstance(node, ast.Assign))
    targets = (s.targets[0] for s in stores if getattr(s.value, "attr", None) == "step")
    return set[str]().union(*map(_words, targets))


def retired_parameters(old: ast.Module, new: ast.Module) -> Iterator[_Retired]:
    scopes = dict(scopes_of(new))
    for name, function in scopes_of(old):
        if isinstance(function, ast.FunctionDef) and name in scopes:
            for index, parameter in enumerate(each.arg for each in function.args.args):
                if parameter not in parameters_of(scopes[name]):
                    yield function, index, parameter


def _retired_words(old: ast.Module, parameters: Sequence[_Retired]) -> dict[ast.AST, set[str]]:
    """Those that a call gave to a parameter that has gone, and the docstring that described it."""
    found: dict[ast.AST, set[str]] = {}
    for function, index, parameter in parameters:
        if parameter in (ast.get_docstring(function) or ""):
            found[function.body[0]] = _words(function.body[0])
        for call in (node for node in walk(old) if isinstance(node, ast.Call)):
            if function.name in (getattr(call.func, "id", ""), getattr(call.func, "attr", "")):
                given = [each.value for each in call.keywords if each.arg == parameter]
                found.setdefault(call, set()).update(*map(_words, given or call.args[index:][:1]))
    return found


def _alike(first: object, second: object) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(_alike, first, second))
    if isinstance(first, ast.AST):
        return all(_alike(getattr(first, f, None), getattr(second, f, None)) for f in first._fields)
    return first == second


def _words(node: ast.AST) -> set[str]:
    """Names, literals and operators."""
    found = set()
    if isinstance(node, ast.Name):
        found.add(node.id)
    elif isinstance(node, ast.Attribute):
        found.add(node.attr)
    elif isinstance(node, ast.Constant):
        found.update([] if _is_prose_about_apex(node.value) else [repr(node.value)])
    elif isinstance(node, ast.alias):
        found.add(node.name)
    elif isinstance(node, Definition):
        return {f"def {node.name}"}
    elif isinstance(node, _STRUCTURE):
        found.add(f"<{type(node).__name__}>")
    return found.union(*(map(_words, children(node))))


def _is_prose_about_apex(value: object) -> bool:
    return isinstance(value, str) and " " in value and "apex" in value.lower()


def _parts(statement: ast.stmt) -> Iterator[tuple[Sequence[ast.AST], bool | None, list[ast.stmt]]]:
    """Each block, with what decides whether it runs, and how that has to come out."""
    if isinstance(statement, ast.If | ast.While):
        test, truth = statement.test, True
        while isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test, truth = test.operand, not truth
        yield from (([test], truth, statement.body), ([test], not truth, statement.orelse))
    elif isinstance(statement, ast.For | ast.AsyncFor):
        head: list[ast.AST] = [statement.target, statement.iter]
        yield from ((head, True, statement.body), (head, False, statement.orelse))
    elif isinstance(statement, ast.With | ast.AsyncWith):
        yield [*statement.items], None, statement.body
    elif isinstance(statement, ast.Match):
        yield from (
            ([statement.subject, case.pattern], True, case.body) for case in statement.cases
        )
    elif hasattr(statement, "handlers"):
        body, handlers, orelse, final = (getattr(statement, name) for name in statement._fields)
        yield [], None, body
        yield from (([ast.Name("<except>")], True, handler.body) for handler in handlers)
        yield [], None, orelse + final


class _Output:
    def __init__(self, owner: Owner, old_words: set[str], stored_steps: set[str]) -> None:
        self._temporaries: dict[str, set[str]] = {"step": {*stored_steps}}
        """A new variable stands for what it is computed from, and `step` for its other names."""
        for node in own_nodes(*owner.body):
            if isinstance(node, ast.Assign):
                for name in bound_by(*node.targets) - old_words:
                    self._temporaries.setdefault(name, set()).update(self._words([node.value]))

    def _words(self, nodes: Sequence[ast.AST]) -> _Words:
        words = set[str]().union(*map(_words, nodes))
        return frozenset(words.union(*(self._temporaries.get(word, ()) for word in words)))

    def steps(self, block: list[ast.stmt], conditions: _Conditions) -> Iterator[_Step]:
        for statement in block:
            parts = list(_parts(statement))
            heads = [node for head, _, _ in parts for node in head] if parts else [statement]
            yield _Step(statement.lineno, self._words(heads), conditions)
            for head, truth, inner in parts:
                own = () if truth is None else (_Condition(self._words(head), truth),)
                yield from self.steps(inner, conditions + own)


class _Input:
    def __init__(
        self,
        apex: ApexWords,
        owner: Owner,
        twin: Owner,
        new_words: set[str],
        retired: dict[ast.AST, set[str]],
        switches: set[str],
    ) -> None:
        self.apex = apex
        self._switches = switches
        self._retired = retired
        self.users_conditions: set[_Words] = set()
        self._new_words = new_words
        self._no_longer_read = {n.id for n in walk(owner) if isinstance(n, ast.Name)} - new_words
        self._still_bound = bound_by(*twin.body)
        items = (node for node in own_nodes(*owner.body) if isinstance(node, ast.withitem))
        self._scaled = bound_by(*(item for item in items if apex.uses_apex(item.context_expr)))
        setters = (node for node in own_nodes(*owner.body) if isinstance(node, ast.Assign))
        results = bound_by(*(each for each in setters if apex.uses_apex(each.value)))
        self._results_gone = results - {n.id for n in ast.walk(twin) if isinstance(n, ast.Name)}

    def steps(self, block: list[ast.stmt], conditions: _Conditions) -> list[_Step | _Choice]:
        return [step for statement in block for step in self._statement(statement, conditions)]

    def _statement(self, statement: ast.stmt, conditions: _Conditions) -> list[_Step | _Choice]:
        apex = self.apex
        if isinstance(statement, ast.If):
            asks = apex.asks(statement.test) or bool(self._switches & _words(statement.test))
            if asks or self._may_be_merged(statement):
                arms = [
                    self.steps(
                        arm,
                        (*conditions, _Condition(frozenset(_words(head[0])), bool(truth), True)),
                    )
                    for head, truth, arm in _parts(statement)
                ]
                return [_Choice(arms, has_dead_arm=asks)]
        if isinstance(statement, ast.Try) and any(apex_imports(statement)):
            return self.steps(statement.body + statement.orelse + statement.finalbody, conditions)
        parts = list(_parts(statement))
        if not parts:
            words = self._needed([statement])
            if isinstance(statement, ast.Import | ast.ImportFrom):
                words -= {a.name for a in statement.names if bound_by(a) <= self._no_longer_read}
            is_wanted = words and not self._only_serves_apex(statement)
            return [_Step(statement.lineno, words, conditions)] if is_wanted else []
        steps: list[_Step | _Choice] = []
        for head, truth, inner in parts:
            words = self._needed(head)
            if truth is None and words:
                steps.append(_Step(statement.lineno, words, conditions))
            elif words:
                self.users_conditions.add(words)
            own = () if truth is None else (_Condition(words, truth, may_go=not words),)
            steps += self.steps(inner, conditions + own)
        return steps

    def _may_be_merged(self, branch: ast.If) -> bool:
        """Its arms differ in Apex's calls, so they may come out the same."""
        return bool(branch.orelse) and self.apex.uses_apex(*branch.body, *branch.orelse)

    def _needed(self, nodes: Sequence[ast.AST]) -> _Words:
        """Of code that uses Apex, only the calls around that use."""
        if not (self.apex.uses_apex(*nodes) or any(map(self.apex.asks, _tests_in(nodes)))):
            retired = (self._retired.get(node, ()) for node in own_nodes(*nodes))
            return frozenset().union(*map(_words, nodes)).difference(self._scaled, *retired)
        return frozenset(name for node in nodes for name in self._calls_around_apex(node))

    def _calls_around_apex(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, ast.IfExp | ast.Assert | ast.Compare | ast.BoolOp | Definition):
            return
        if isinstance(node, ast.Call):
            if self.apex.is_apex(node.func) or self.apex.asks(node.func):
                return
            name = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
            yield from [name] if name and "apex" not in words_in(*node.args) else []
        for child in children(node):
            yield from self._calls_around_apex(child)

    def _only_serves_apex(self, statement: ast.stmt) -> bool:
        """An import or a plain assignment of names that the result no longer mentions."""
        if isinstance(statement, ast.Import | ast.ImportFrom):
            return self.apex.asks(statement)
        if isinstance(statement, ast.FunctionDef):
            return statement.name in self.apex.questions and statement.name not in self._new_words
        if _prints_about_apex(statement) or self._only_unpacks_a_result(statement):
            return True
        if not isinstance(statement, ast.Assign):
            return False
        targets = set(words_in(*statement.targets))
        if isinstance(statement.value, ast.Constant) and targets <= self.apex.questions:
            return True
        flag = getattr(statement.targets[0], "attr", "")
        if "apex" in flag.lower() and flag not in self._new_words and len(statement.targets) == 1:
            return set(words_in(*_callees(statement.value))) <= {"bool"}
        is_plain = all(isinstance(target, ast.Name) for target in statement.targets)
        if is_plain and targets <= self._results_gone and "optim" in words_in(statement.value):
            return True  # An optimizer that was only ever given to Apex.
        return (
            is_plain
            and targets.isdisjoint(self._still_bound)
            and not any(
                word not in self._new_words
                for word in words_in(*_callees(statement.value))
                if word not in dir(builtins)
            )
        )

    def _only_unpacks_a_result(self, statement: ast.stmt) -> bool:
        """`a, b = models` or an `assert`, where Apex returned `models` and the name has gone."""
        read = statement.test if isinstance(statement, ast.Assert) else None
        read = statement.value if isinstance(statement, ast.Assign) else read
        names = {n.id for n in ast.walk(read) if isinstance(n, ast.Name)} if read else set()
        return bool(names - {"len"}) and names - {"len"} <= self._results_gone


def _prints_about_apex(statement: ast.stmt) -> bool:
    call = statement.value if isinstance(statement, ast.Expr) else None
    if not (isinstance(call, ast.Call) and call.args and isinstance(call.args[0], ast.Constant)):
        return False
    is_shown = not _words(call.func).isdisjoint({"print", "debug", "info", "warn", "warning"})
    return is_shown and "apex" in str(call.args[0].value).lower()


def _callees(value: ast.expr) -> list[ast.expr]:
    return [node.func for node in walk(value) if isinstance(node, ast.Call)]


def _tests_in(nodes: Sequence[ast.AST]) -> Iterator[ast.expr]:
    for node in (inner for root in nodes for inner in own_nodes(root)):
        if isinstance(node, ast.IfExp | ast.Assert):
            yield node.test
        elif isinstance(node, ast.BoolOp | ast.Compare | ast.UnaryOp):
            yield node


class _Search:
    def __init__(self, found: list[_Step], users_conditions: set[_Words]) -> None:
        self._found = found
        self._users_conditions = users_conditions
        self._next = 0

    def first_missing(self, wanted: list[_Step | _Choice]) -> _Step | None:
        for step in wanted:
            missing = self._choice(step) if isinstance(step, _Choice) else self._step(step)
            if missing:
                return missing
        return None

    def _choice(self, choice: _Choice) -> _Step | None:
        start, ends, missing = self._next, [], []
        for arm in choice.arms:
            self._next = start
            if step := self.first_missing(arm):
                missing.append(step)
            else:
                ends.append(self._next)
        # A dead arm may be found by chance, further down.
        self._next = min(ends, default=start) if choice.has_dead_arm else max(ends, default=start)
        return missing[0] if len(missing) > choice.has_dead_arm else None

    def _step(self, wanted: _Step) -> _Step | None:
        for index in range(self._next, len(self._found)):
            step = self._found[index]
            if wanted.words <= step.words and self._runs_alike(wanted, step):
                self._next = index + 1
                return None
        return wanted

    def _runs_alike(self, old: _Step, new: _Step) -> bool:
        """Each old condition holds, and no other condition of the user's came to govern it."""
        kept = all(
            was.may_go
            or any(was.words <= now.words and was.truth == now.truth for now in new.conditions)
            for was in old.conditions
        )
        added = sum(
            now.words in self._users_conditions
            and not any(now.words <= was.words for was in old.conditions)
            for now in new.conditions
        )
        return kept and added <= sum(not was.words for was in old.conditions)
