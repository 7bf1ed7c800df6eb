"""Where the scaler lives, and how the code that needs it gets at it.

In order of preference: a local, an attribute of `self`, a new parameter of a function whose callers
are all in sight, and an attribute of the optimizer, which crosses any interface unchanged.
"""

import ast
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...analysis.apex.initialize import Initialize
from ...analysis.gradients.events import Slots
from ...analysis.project.index import is_main_guard, needs_main_block
from ...analysis.python import values as v
from ...analysis.python.modules import Scope, body_scope, scope_of
from ...analysis.python.syntax import (
    Function,
    ancestors,
    call_of,
    find,
    header_expressions,
    last_name,
    loops_around,
    parent,
    statement_of,
    unique,
)
from ..context import Context, real_scope
from ..spelling import fresh_name

NAMES = ("scaler", "grad_scaler", "amp_scaler")
_NAMED_IN_TEXT = r"""getattr\(.*['"]{}['"]|['"][\w.]+[.:]{}['"]"""


@dataclass(frozen=True)
class Need:
    node: ast.AST
    scalers: frozenset[int]
    """More than one where a helper serves several optimizers in turn."""


class Home(ABC):
    def __init__(self, context: Context, scalers: list[Slots], needs: list[Need]) -> None:
        self.context = context
        self.scalers = scalers
        self.needs = needs
        self.initializes = [i for i in context.setup.initializes if i.optimizers]
        self.scopes = unique(i.scope for i in self.initializes)
        self.uses: list[ast.AST] = []
        """Everywhere that the new code reads the scaler's variable."""
        self.asked_for: set[int] = set()
        """The scalers that the new code reads as variables."""
        self.flagged: list[ast.AST] = []
        """The `scale_loss` calls that only have the scaler because of the test around them."""
        self.names = [self._name(number) for number in range(len(scalers))]

    @abstractmethod
    def reaches(self, node: ast.AST) -> bool:
        """Whether `at` can serve this node."""

    @abstractmethod
    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        """The scaler as spelled at a node. Makes the edits that bring it there."""

    def at_hand(self, node: ast.AST) -> bool:
        """Whether the node's function has the scaler anyway."""
        return any(real_scope(need.node) is real_scope(node) for need in self.needs)

    def nearby(self, node: ast.AST) -> str:
        """Any of the setup's scalers: they are all on or all off."""
        needs = [need for need in self.needs if real_scope(need.node) is real_scope(node)]
        return self.at(node, min(needs[0].scalers) if needs else self._nearest(node))

    def _nearest(self, node: ast.AST) -> int:
        return 0

    def variable(self, initialize: Initialize, scaler: int) -> str:
        return self.names[scaler]

    def scalers_of(self, initialize: Initialize) -> list[int]:
        slots = self.context.events.owners.initialized_by(initialize)
        return [number for number, served in enumerate(self.scalers) if served & slots]

    def uses_beside(self, initialize: Initialize) -> list[ast.AST]:
        return [use for use in self.uses if initialize.scope in scope_of(use).chain()]

    def outlives_its_call(self, scope: Scope) -> bool:
        """Whether a later call of the function may skip `initialize`, and still need the scaler."""
        guards, calls = self.context.guards, self.context.flow.calls
        callers = [s for s in self.context.activity.after if s.outer]
        is_repeated = scope.outer is not None and any(
            len(sites) > 1 or any(loops_around(site.call) for site in sites)
            for sites in map(calls.callers, callers)
        )
        return is_repeated and any(
            guards.may_lapse(term, initialize)
            for initialize in self.initializes
            if initialize.scope is scope
            for term in guards.around(initialize.call)
        )

    def has_all_callers_in_sight(self, function: Scope) -> bool:
        """Nobody can install it, and nothing else has its name: no test, string or lost call."""
        project, calls = self.context.project, self.context.flow.calls
        if self.context.program.is_looked_up(function):
            return False
        if project.is_script(function.module) and not function.owner_class:
            return True
        if not any(project.is_script(scope.module) for scope in self.context.activity.after):
            return False  # Somebody else must be starting this code.
        if project.is_offered(function.module.path) or project.search(
            function.name, _NAMED_IN_TEXT
        ):
            return False
        known = {site.call for site in calls.callers(function)}
        others = (call_of(mention) for mention in project.mentions(function.name))
        return not any(
            # Unless it runs another function, as `model.train()` does.
            all(site.callee is function for site in calls.resolved(call))
            and (call.keywords or call.args[1:] or calls.resolved(call))
            for call in others
            if call and call not in known
        )

    def finish(self) -> None:  # noqa: B027
        """Make the edits that wait for all uses to be known."""

    def _is_free(self, name: str) -> bool:
        scopes = [*self.scopes, *(real_scope(need.node) for need in self.needs)]
        return fresh_name([name], scopes) == name

    def _name(self, number: int) -> str:
        suffix = ""
        firsts = [self.context.events.optimizers[min(served)][0] for served in self.scalers]
        rivals = [
            o for o in firsts if o.initialize.scope.module is firsts[number].initialize.scope.module
        ]
        if len(rivals) > 1:
            rests = [
                re.sub(r"_?opt(imi[sz]er|im)?", "", last_name(o.expression), flags=re.I)
                for o in rivals
            ]
            rest = (
                rests[rivals.index(firsts[number])]
                if len(set(rests)) == len(rests)
                else str(number)
            )
            suffix = rest if not rest or rest[0] == "_" or rest[0].isupper() else f"_{rest}"
        candidates = [
            f"{name}{suffix}" for name in (*NAMES, *(f"amp_scaler{n}" for n in range(2, 99)))
        ]
        return next(filter(self._is_free, candidates))


class LocalHome(Home):
    def at_hand(self, node: ast.AST) -> bool:
        return self._sees(real_scope(node)) or super().at_hand(node)

    def reaches(self, node: ast.AST) -> bool:
        return self._sees(real_scope(node))

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        self.uses.append(node)
        self.asked_for.add(scaler)
        return self.names[scaler]

    def _sees(self, scope: Scope) -> bool:
        if any(map(self.outlives_its_call, self.scopes)):
            return False
        visible = any(outer in self.scopes for outer in scope.chain())
        in_main_block = any(is_main_guard(a) for i in self.initializes for a in ancestors(i.call))
        is_global = visible and scope not in self.scopes and scope.module.scope in self.scopes
        if is_global and in_main_block and not needs_main_block(scope):
            return False  # whoever imports the function would not have the global
        return visible and self.context.activity.owns(scope)


class ParameterHome(LocalHome):
    def __init__(self, context: Context, scalers: list[Slots], needs: list[Need]) -> None:
        super().__init__(context, scalers, needs)
        self.threaded: set[tuple[Scope, int]] = set()

    def reaches(self, node: ast.AST, seen: frozenset[Scope] = frozenset()) -> bool:
        scope, calls = real_scope(node), self.context.flow.calls
        if self._sees(scope) or scope in seen:
            return True
        if scope in self.scopes and self.outlives_its_call(scope):
            return False
        if (
            not isinstance(scope.node, Function)
            or scope.node.decorator_list
            or self._is_shared(scope)
        ):
            return False
        sites = calls.callers(scope)
        return (
            bool(sites)
            and self.has_all_callers_in_sight(scope)
            and not calls.escapes(scope)
            and fresh_name(self.names[:1], [scope]) == self.names[0]
            and all(
                site.direct
                and calls.resolved(site.call)
                and self.context.activity.covers(site.call)
                and len(calls.callees(site.call)) == 1
                and not any(isinstance(given, ast.Starred) for given in site.call.args)
                and self.reaches(site.call, seen | {scope})
                for site in sites
            )
        )

    def _is_shared(self, method: Scope) -> bool:
        """Whether Python, a framework or another class of its family fixes the signature."""
        kind, classes = method.owner_class, self.context.flow.classes
        return kind is not None and (
            method.name.startswith("__")
            or any(base != "builtins.object" for base in classes.outside_bases(kind))
            or sum(method.name in body_scope(k).bindings for k in classes.family(kind)) > 1
        )

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        scope, name = real_scope(node), self.names[scaler]
        threaded = self.threaded
        if (
            not self._sees(scope)
            and (scope, scaler) not in threaded
            and isinstance(scope.node, Function)
        ):
            threaded.add((scope, scaler))
            spec = scope.node.args
            is_positional = not (spec.defaults or spec.vararg or spec.kwonlyargs)
            if spec.defaults and not (spec.vararg or spec.kwonlyargs):
                self.context.edits.add_parameter(scope.node, "*")
            self.context.edits.add_parameter(scope.node, name)
            for site in self.context.flow.calls.callers(scope):
                self.at(site.call, scaler)
                is_last = is_positional and not site.call.keywords
                self.context.edits.add_argument(site.call, name if is_last else f"{name}={name}")
        return super().at(node, scaler)


class SelfHome(Home):
    @property
    def owner(self) -> ast.ClassDef | None:
        owners = unique(scope.owner_class for scope in self.scopes)
        has_self = all(s.self_parameter and s.self_parameter.arg != "cls" for s in self.scopes)
        lineage = self.context.flow.classes.lineage
        # Where overrides call `initialize` too, the attribute belongs to their common base.
        bases = (base for base in owners if base and all(o and base in lineage(o) for o in owners))
        return next(bases, None) if has_self else None

    def at_hand(self, node: ast.AST) -> bool:
        return self._self(node) is not None

    def reaches(self, node: ast.AST) -> bool:
        return self._self(node) is not None

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        self.uses.append(node)
        return f"{self._self(node)}.{self.names[scaler]}"

    def variable(self, initialize: Initialize, scaler: int) -> str:
        return f"{self._self(initialize.call)}.{self.names[scaler]}"

    def _self(self, node: ast.AST) -> str | None:
        return self._own_self(node) or self._instance_in(statement_of(node))

    def _instance_in(self, statement: ast.stmt) -> str | None:
        """`trainer` in `trainer.forward(x)`, in code outside the class."""
        flow = self.context.flow
        for name in find(ast.Name, *header_expressions(statement)):
            # Not if it may have been wrapped since, as by DataParallel.
            sites = [
                v.Returned(x.site)
                for x in flow.values(name)
                if isinstance(x, v.Instance) and x.site
            ]
            values = [x for x in flow.values(name) if x not in sites]
            is_ours = all(
                isinstance(x, v.Instance) and x.site and self.owner in flow.classes.lineage(x.node)
                for x in values
            )
            if values and is_ours and isinstance(parent(name), ast.Attribute):
                return name.id
        return None

    def _own_self(self, node: ast.AST) -> str | None:
        method = next((s for s in scope_of(node).chain() if s.self_parameter), None)
        if not (self.owner and method and method.owner_class and method.self_parameter):
            return None
        classes = self.context.flow.classes
        mixed_in = method.owner_class in classes.family(self.owner) and method.name != "__init__"
        inherits = self.owner in classes.lineage(method.owner_class)
        # A base class also serves subclasses that never set the attribute.
        only_ours = (
            mixed_in
            and all(
                self.owner in classes.lineage(kind) or kind in classes.lineage(self.owner)
                for kind in classes.descendants(method.owner_class)
            )
            and not self.context.flow.calls.callers(
                classes.method(method.owner_class, "__init__") or method
            )
        )
        usable = method.self_parameter.arg != "cls" and (inherits or only_ours)
        return method.self_parameter.arg if usable else None

    def _is_free(self, name: str) -> bool:
        family = self.context.flow.classes.family(self.owner) if self.owner else []
        return not any(
            name in body_scope(kind).bindings or name in body_scope(kind).module.attributes
            for kind in family
        )
