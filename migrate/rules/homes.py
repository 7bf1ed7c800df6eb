"""Where the scaler lives, and how the code that needs it gets at it.

In order of preference: a local, an attribute of `self`, a new parameter of a script's function,
and an attribute of the optimizer, which crosses any interface unchanged.
"""

import ast
import re
from abc import ABC, abstractmethod
from dataclasses import dataclass

from .. import codes
from ..analysis.bindings import reaching_at
from ..analysis.events import Slots
from ..analysis.initialize import Initialize
from ..analysis.modules import Scope, body_scope, scope_of, text_of
from ..analysis.project import is_main_guard, needs_main_block
from ..analysis.setups import scaled_optimizers
from ..analysis.syntax import (
    Function,
    ancestors,
    branches,
    common_run,
    dotted,
    enclosing_statements,
    end,
    is_docstring,
    last_name,
    loops_around,
    parameters,
    parent,
    root_name,
    start,
    unique,
    within,
)
from .context import Context, real_scope
from .plan import Obstacle
from .spelling import fresh_name

_NAMES = ("scaler", "grad_scaler", "amp_scaler")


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
        return self.at(node, min(needs[0].scalers) if needs else 0)

    def variable(self, initialize: Initialize, scaler: int) -> str:
        return self.names[scaler]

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
            f"{name}{suffix}" for name in (*_NAMES, *(f"amp_scaler{n}" for n in range(2, 99)))
        ]
        return next(filter(self._is_free, candidates))


class LocalHome(Home):
    def at_hand(self, node: ast.AST) -> bool:
        return self._sees(real_scope(node)) or super().at_hand(node)

    def reaches(self, node: ast.AST) -> bool:
        return self._sees(real_scope(node))

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        self.uses.append(node)
        return self.names[scaler]

    def _sees(self, scope: Scope) -> bool:
        visible = any(outer in self.scopes for outer in scope.chain())
        in_main_block = any(is_main_guard(a) for i in self.initializes for a in ancestors(i.call))
        is_global = visible and scope not in self.scopes and scope.module.scope in self.scopes
        if is_global and in_main_block and not needs_main_block(scope):
            return False  # whoever imports the function would not have the global
        return visible and self.context.activity.owns(scope)


class ParameterHome(LocalHome):
    def reaches(self, node: ast.AST, seen: frozenset[Scope] = frozenset()) -> bool:
        scope, calls = real_scope(node), self.context.flow.calls
        if self._sees(scope) or scope in seen:
            return True
        if not isinstance(scope.node, Function) or scope.owner_class or scope.node.decorator_list:
            return False
        sites = calls.callers(scope)
        return (
            bool(sites)
            and self.context.project.is_script(scope.module)
            and not calls.escapes(scope)
            and fresh_name(self.names[:1], [scope]) == self.names[0]
            and all(
                site.direct
                and self.context.activity.covers(site.call)
                and len(calls.callees(site.call)) == 1
                and not any(isinstance(given, ast.Starred) for given in site.call.args)
                and self.reaches(site.call, seen | {scope})
                for site in sites
            )
        )

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        scope, name = real_scope(node), self.names[scaler]
        threaded = self.__dict__.setdefault("threaded", set())
        if (
            not self._sees(scope)
            and (scope, scaler) not in threaded
            and isinstance(scope.node, Function)
        ):
            threaded.add((scope, scaler))
            position = self._position(scope.node, scaler)
            self.context.edits.add_parameter(scope.node, name, position)
            for site in self.context.flow.calls.callers(scope):
                self.at(site.call, scaler)
                if len(site.call.args) >= position:
                    self.context.edits.add_argument(site.call, name, position)
                else:
                    self.context.edits.add_argument(site.call, f"{name}={name}")
        return super().at(node, scaler)

    def _position(self, function: Function, scaler: int) -> int:
        """After the optimizer, if that is among the required parameters."""
        positional = [*function.args.posonlyargs, *function.args.args]
        required = positional[: len(positional) - len(function.args.defaults)]
        names = body_scope(function).module.names
        for position, parameter in enumerate(required):
            uses = [name for name in names.get(parameter.arg, ()) if within(name, function)]
            if uses and self.context.events.slots(uses[0]) & self.scalers[scaler]:
                return (
                    position
                    + 1
                    + bool(function.args.posonlyargs and position >= len(function.args.posonlyargs))
                )
        return len(required)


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


class OptimizerHome(Home):
    def __init__(self, context: Context, scalers: list[Slots], needs: list[Need]) -> None:
        super().__init__(context, scalers, needs)
        spellings = ("scaler", "grad_scaler", "amp_scaler")
        optimizer_classes = [
            site.callee.module
            for optimizer in context.setup.own_optimizers
            for call in context.setup.optimizers.constructions(optimizer)
            for site in context.flow.calls.resolved(call)
            if site.callee.name == "__init__"
        ]
        self.attribute = next(
            s
            for s in spellings
            if s == spellings[-1] or all(s not in m.attributes for m in optimizer_classes)
        )
        self._fetched: dict[tuple[Scope, str], tuple[str, list[ast.AST]]] = {}
        self._handed_down: set[Scope] = set()

    def reaches(self, node: ast.AST) -> bool:
        return any(self.optimizer_at(node, served) for served in self.scalers)

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        scope = real_scope(node)
        if scope in self.scopes and self._creates(scope, scaler):
            self.uses.append(node)
            return self.names[scaler]
        shared = len(self.scalers) == 1
        holder = self.optimizer_at(node, self.scalers[scaler]) if shared or not optimizer else None
        holder = holder or optimizer
        if holder is None:
            return self._hand_down(node, scaler)
        spelled = text_of(holder)
        if not self._is_steady(holder, node):
            return self._lookup(node, spelled)
        if (scope, spelled) not in self._fetched:
            generic = any(len(n.scalers) > 1 for n in self.needs if real_scope(n.node) is scope)
            name = self.context.new_local(
                node, *(_NAMES if generic else (self.names[scaler], *_NAMES[1:]))
            )
            self._fetched[scope, spelled] = name, []
        self._fetched[scope, spelled][1].append(node)
        return self._fetched[scope, spelled][0]

    def finish(self) -> None:
        for (_, optimizer), (name, uses) in self._fetched.items():
            first = common_run(uses)[0]
            loops = [s for s in enclosing_statements(first) if s in loops_around(first)]
            statement = loops[-1] if loops else first
            line = f"{name} = {self._lookup(statement, optimizer)}"
            self.context.edits.before(statement, line, above_comments=True)

    def optimizer_at(self, node: ast.AST, slots: Slots) -> ast.expr | None:
        return optimizer_at(self.context, node, slots)

    def _creates(self, scope: Scope, scaler: int) -> bool:
        groups = (self.context.events.optimizers[slot] for slot in self.scalers[scaler])
        return any(optimizer.initialize.scope is scope for group in groups for optimizer in group)

    def _is_steady(self, holder: ast.expr, node: ast.AST) -> bool:
        """Whether the expression means the same from the start of its function to the end."""
        scope, root = real_scope(node), root_name(holder)
        if root is None or not dotted(holder):
            return False
        stores = scope.module.attributes.get(last_name(holder), []) if root is not holder else []
        bindings = scope.bindings.get(root.id, [])
        top = enclosing_statements(node)[-1]
        events = [*bindings, *self.context.activity.after.get(scope, ())]
        early = all(isinstance(event, ast.arg) or end(event) < start(top) for event in events)
        return early and not any(
            isinstance(s.ctx, ast.Store) and scope_of(s) is scope for s in stores
        )

    def _lookup(self, node: ast.AST, optimizer: str) -> str:
        scale_losses = self.context.events.scale_losses
        # An unconditional `scale_loss` could only ever run after `initialize`.
        certain = any(real_scope(call) is real_scope(node) for call in scale_losses) and not any(
            any(branch.orelse for branch, _ in branches(call)[:1]) for call in scale_losses
        )
        if certain:
            return f"{optimizer}.{self.attribute}"
        key = self.context.spell.quoted(node, f'"{self.attribute}"')
        return f"getattr({optimizer}, {key}, {self.context.spell.scaler(node, 'False')})"

    def _hand_down(self, node: ast.AST, scaler: int) -> str:
        """To a function that has no optimizer, such as one that saves a checkpoint."""
        scope, calls = real_scope(node), self.context.flow.calls
        sites = self.context.activity.callers(scope) if isinstance(scope.node, Function) else []
        if not sites or not all(
            site.direct and len(calls.callees(site.call)) == 1 for site in sites
        ):
            message = (
                f"`{scope.name}` needs the scaler, but has no optimizer and no caller to pass it"
            )
            raise Obstacle(codes.SCALER_OUT_OF_REACH, node, message)
        name = self.names[scaler]
        if scope not in self._handed_down and isinstance(scope.node, Function):
            self._handed_down.add(scope)
            self.context.edits.add_parameter(scope.node, f"{name}=None")
            if self.context.events.trains(scope) or len(sites) < len(calls.callers(scope)):
                first = next((s for s in scope.body if not is_docstring(s)), scope.body[-1])
                fallback = f"{name} = {name} or {self.context.spell.scaler(first, 'False')}"
                self.context.edits.before(first, fallback, above_comments=True)
            for site in sites:
                self.context.edits.add_argument(site.call, f"{name}={self.at(site.call, scaler)}")
        return name


def optimizer_at(context: Context, node: ast.AST, slots: Slots) -> ast.expr | None:
    """An expression of the node's function that is one of these optimizers, and is valid there."""
    scope, events = real_scope(node), context.events
    named = [e for call in events.scale_losses for e in scaled_optimizers(call)]
    named += [mention.value for mention in context.setup.step_mentions]
    named += [e for i in context.setup.initializes for e in i.optimizers if dotted(e)]
    words = {last_name(expression) for expression in named}
    if isinstance(scope.node, Function):
        words |= {parameter.arg for parameter in parameters(scope.node) if "opt" in parameter.arg}
    mentions = [mention for word in sorted(words) for mention in scope.module.mentions(word)]
    usable = []
    for candidate in unique([*named, *mentions]):
        home, root = real_scope(candidate), root_name(candidate)
        related = home is scope or (home.owner_class is scope.owner_class and scope.self_parameter)
        if not (related and root and dotted(candidate)):
            continue
        if home is not scope and not (scope.self_parameter and root.id == scope.self_parameter.arg):
            continue
        found = events.slots(candidate)
        bindings = reaching_at(root.id, node)
        looped = any(
            isinstance(parent(binding), ast.For | ast.comprehension) for binding in bindings
        )
        if (
            found
            and found <= slots
            and bindings
            and not looped
            and not _is_list(context, candidate)
        ):
            usable.append(candidate)
    # The optimizer that is initialized first is the least likely to be left out.
    return min(
        usable, key=lambda e: (min(events.slots(e)), real_scope(e) is not scope), default=None
    )


def _is_list(context: Context, expression: ast.expr) -> bool:
    matches = context.setup.matching(expression)
    several = len({o.index for o in matches}) > 1 and last_name(expression).endswith("s")
    return several or any(
        optimizer.is_list and last_name(expression).endswith("s") for optimizer in matches
    )


def choose_home(context: Context, scalers: list[Slots], needs: list[Need]) -> Home:
    if all(len(need.scalers) == 1 for need in needs):
        for kind in (LocalHome, SelfHome, ParameterHome):
            home = kind(context, scalers, needs)
            one_place = len(home.scopes) == 1 or len(scalers) == 1
            if one_place and all(home.reaches(need.node) for need in needs):
                return home
    return OptimizerHome(context, scalers, needs)
