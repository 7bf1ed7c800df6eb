"""The scaler as an attribute of the optimizer, which crosses any interface unchanged."""

import ast
from functools import cached_property

from ... import codes
from ...analysis.apex.initialize import Initialize
from ...analysis.apex.optimizers import is_list, may_be_list
from ...analysis.apex.setups import scaled_optimizers
from ...analysis.gradients.events import Slots
from ...analysis.gradients.libraries import STATE_METHODS
from ...analysis.python import values as v
from ...analysis.python.bindings import is_certainly_bound, reaching_at, read_at
from ...analysis.python.classes import self_stores
from ...analysis.python.modules import Scope, body_scope, scope_of, text_of
from ...analysis.python.syntax import (
    Function,
    branches,
    common_run,
    constant,
    dominates,
    dotted,
    early_exits,
    enclosing_statements,
    end,
    last_name,
    loops_around,
    may_follow,
    parameters,
    parent,
    root_name,
    start,
    unique,
)
from ..context import Context, real_scope
from ..plan import Obstacle
from .construction import disabled_scaler
from .from_the_start import has_scaler, switches_of
from .storage import NAMES, Home, Need, SelfHome


class OptimizerHome(Home):
    def __init__(self, context: Context, scalers: list[Slots], needs: list[Need]) -> None:
        super().__init__(context, scalers, needs)
        optimizer_classes = [
            site.callee.module
            for optimizer in context.setup.own_optimizers
            for call in context.setup.optimizers.constructions(optimizer)
            for site in context.flow.calls.resolved(call)
            if site.callee.name == "__init__"
        ]
        taken = {s for s in NAMES if any(s in m.attributes for m in optimizer_classes)}
        for module in context.program.own_modules:
            members = (each for s in NAMES for each in module.attributes.get(s, ()))
            taken |= {each.attr for each in members if context.events.slots(each.value)}
        self.attribute = next(s for s in NAMES if s == NAMES[-1] or s not in taken)
        self._fetched: dict[tuple[Scope, str], tuple[str, list[ast.AST]]] = {}
        self._handed_down: set[Scope] = set()
        self.made_above: dict[Initialize, ast.If] = {}
        """Filled once new code counts on scalers that are made above the user's switch."""

    def at_hand(self, node: ast.AST) -> bool:
        """A function may have its optimizers only further down, as the variable of a loop."""
        scope = real_scope(node)
        is_local = scope in self.scopes and not self.outlives_its_call(scope)
        return Home.at_hand(self, node) and (
            is_local or self.reaches(node) or self._can_hand_down(scope)
        )

    def reaches(self, node: ast.AST) -> bool:
        return any(self.optimizer_at(node, served) for served in self.scalers)

    def _nearest(self, node: ast.AST) -> int:
        return next((n for n, each in enumerate(self.scalers) if self.optimizer_at(node, each)), 0)

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        scope = real_scope(node)
        if self._creates(scope, scaler) and not self.outlives_its_call(scope):
            own = self.optimizer_at(node, self.scalers[scaler])
            if own and self._has_it_from_the_start(node, text := dotted(own) or ""):
                return f"{text}.{self.attribute}"
            self.uses.append(node)
            return self.names[scaler]
        if optimizer is not None and self._is_behind_flag(node, optimizer):
            self.flagged.append(node)
            return f"{text_of(optimizer)}.{self.attribute}"
        shared = len(self.scalers) == 1
        holder = self.optimizer_at(node, self.scalers[scaler]) if shared or not optimizer else None
        holder = holder or optimizer
        if holder is None:
            return self._hand_down(node, scaler)
        spelled = dotted(holder) or text_of(holder)
        if isinstance(holder, ast.Name) and optimizer is None:
            self._note_optional(holder, node)
        if not self._is_steady(holder, node):
            return self._lookup(node, spelled)
        if (scope, spelled) not in self._fetched:
            generic = any(len(n.scalers) > 1 for n in self.needs if real_scope(n.node) is scope)
            name = self.context.new_local(
                node, *(NAMES if generic else (self.names[scaler], *NAMES[1:]))
            )
            self._fetched[scope, spelled] = name, []
        self._fetched[scope, spelled][1].append(node)
        return self._fetched[scope, spelled][0]

    def _is_behind_flag(self, node: ast.AST, optimizer: ast.expr) -> bool:
        """The only need of a helper whose callers all tell it truly whether to scale."""
        context, scope = self.context, real_scope(node)
        tests = [(dotted(branch.test), truth) for branch, truth in branches(node)]
        flags = [p for p in scope.parameters if tests == [(p.arg, True)]]
        given = [site.argument(p) for p in flags for site in context.activity.callers(scope)]
        return (
            bool(given)
            and all(each and context.guards.truth_when_on(each) for each in given)
            and node in context.events.scale_losses
            and all(need.node is node for need in self.needs if real_scope(need.node) is scope)
            and not any(map(context.passes.is_pass, scope.calls))
            and not may_be_list(context.flow, optimizer)
        )

    def finish(self) -> None:
        for (_, optimizer), (name, uses) in self._fetched.items():
            first = common_run(uses)[0]
            loops = [s for s in enclosing_statements(first) if s in loops_around(first)]
            statement = loops[-1] if loops else first
            while isinstance(above := parent(statement), ast.With):
                statement = above  # Its header may get the autocast.
            line = f"{name} = {self._lookup(statement, optimizer)}"
            self.context.edits.before(statement, line, above_comments=True)

    def _note_optional(self, holder: ast.Name, node: ast.AST) -> None:
        for parameter in (b for b in reaching_at(holder.id, node) if isinstance(b, ast.arg)):
            sites = self.context.activity.callers(scope_of(parameter))
            for site in [
                s
                for s in sites
                if s.direct
                and constant(s.argument(parameter) or ast.Constant(None)) is None
                and not s.spread_keywords()
            ]:
                message = (
                    f"this call of `{site.callee.name}` now runs in fp32: it passes no optimizer,"
                    " and only the optimizer tells whether mixed precision is on"
                )
                self.context.plan.note(codes.PASS_STAYS_FP32, site.call, message)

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
        early = all(
            isinstance(event, ast.arg) or end(event) < start(top) or not may_follow(node, event)
            for event in events
        )
        return early and not any(
            isinstance(s.ctx, ast.Store) and scope_of(s) is scope for s in stores
        )

    def _lookup(self, node: ast.AST, optimizer: str) -> str:
        scale_losses = self.context.events.scale_losses
        # An unconditional `scale_loss` could only ever run after `initialize`.
        certain = any(real_scope(call) is real_scope(node) for call in scale_losses) and not any(
            any(branch.orelse for branch, _ in branches(call)[:1]) for call in scale_losses
        )
        if (certain or self._follows_creation(node)) and not self.context.can_train_without_apex:
            return f"{optimizer}.{self.attribute}"
        if self._has_it_from_the_start(node, optimizer):
            return f"{optimizer}.{self.attribute}"
        quoted, (owner, _, name) = self.context.spell.quoted, optimizer.rpartition(".")
        if _may_be_unset(self.context, node, optimizer):
            optimizer = quoted(node, f'getattr({owner}, "{name}", None)')
        key = quoted(node, f'"{self.attribute}"')
        return f"getattr({optimizer}, {key}, {disabled_scaler(self.context, node)})"

    def _has_it_from_the_start(self, node: ast.AST, optimizer: str) -> bool:
        own = (branch for i, branch in self._switches.items() if i.scope is real_scope(node))
        if not (self._switches and optimizer.isidentifier()):
            return False
        found = all(dominates(b, node) for b in own) and has_scaler(self, read_at(optimizer, node))
        self.made_above |= self._switches if found else {}
        return found

    @cached_property
    def _switches(self) -> dict[Initialize, ast.If]:
        return {} if isinstance(self, SelfHome) else switches_of(self)

    def _follows_creation(self, node: ast.AST) -> bool:
        """An inner function that is defined below the only `initialize`."""
        first, *others = self.initializes
        return not others and dominates(first.statement, node)

    def _can_hand_down(self, scope: Scope) -> bool:
        calls = self.context.flow.calls
        sites = self.context.activity.callers(scope) if isinstance(scope.node, Function) else []
        is_known = all(s.direct and len(calls.callees(s.call)) == 1 for s in sites)
        return bool(sites) and is_known and not self._is_saved_outside(scope)

    def _is_saved_outside(self, method: Scope) -> bool:
        """A library that is given the object calls its `state_dict` without our argument."""
        flow = self.context.flow
        handovers = self.context.events.reach.handovers if method.name in STATE_METHODS else []
        return any(
            isinstance(value, v.Instance) and method.owner_class in flow.classes.lineage(value.node)
            for function, given in handovers
            if any(not name.startswith("builtins.") for name in flow.externals(function))
            for each in given
            for value in (flow.values(each) if isinstance(each, ast.AST) else ())
        )

    def _hand_down(self, node: ast.AST, scaler: int) -> str:
        """To a function that has no optimizer, such as one that saves a checkpoint."""
        scope, calls = real_scope(node), self.context.flow.calls
        if not self._can_hand_down(scope):
            message = (
                f"`{scope.name}` needs the GradScaler, which is kept on the optimizer, and we found"
                " no way to bring it there; give the function the optimizer as an argument"
            )
            raise Obstacle(codes.SCALER_OUT_OF_REACH, node, message)
        name = self.names[scaler]
        if scope not in self._handed_down and isinstance(scope.node, Function):
            self._handed_down.add(scope)
            sites = self.context.activity.callers(scope)
            may_be_left_out = self.context.events.trains(scope) or sites != calls.callers(scope)
            default = disabled_scaler(self.context, node) if may_be_left_out else "None"
            self.context.edits.add_parameter(scope.node, f"{name}={default}")
            for site in sites:
                self.context.edits.add_argument(site.call, f"{name}={self.at(site.call, scaler)}")
        return name


class SelfAndOptimizerHome(OptimizerHome, SelfHome):
    """`self.scaler` in the class that calls `initialize`, and on the optimizer for other code."""

    def is_beside_self(self, node: ast.AST) -> bool:
        return self._own_self(node) is not None

    def at_hand(self, node: ast.AST) -> bool:
        return self.is_beside_self(node) or super().at_hand(node)

    def reaches(self, node: ast.AST) -> bool:
        return self.is_beside_self(node) or super().reaches(node)

    def at(self, node: ast.AST, scaler: int, optimizer: ast.expr | None = None) -> str:
        if self.is_beside_self(node):
            return SelfHome.at(self, node, scaler)
        return super().at(node, scaler, optimizer)


def _may_be_unset(context: Context, node: ast.AST, optimizer: str) -> bool:
    """An object that is only built to evaluate may have no `self.optimizer`."""
    owner, _, name = optimizer.rpartition(".")
    if not all(map(str.isidentifier, owner.split("."))) or context.events.trains(real_scope(node)):
        return False

    def sets_it(kind: ast.ClassDef) -> bool:
        stores = (s for s in self_stores(kind, name) if not branches(s) and not early_exits(s))
        is_declared = name in body_scope(kind).bindings
        return is_declared or any(scope_of(store).name == "__init__" for store in stores)

    objects = (x for x in context.flow.values(read_at(owner, node)) if isinstance(x, v.Instance))
    return not all(any(map(sets_it, context.flow.classes.lineage(x.node))) for x in objects)


def optimizer_at(context: Context, node: ast.AST, slots: Slots) -> ast.expr | None:
    """An expression that is one of these optimizers at this very place."""
    events = context.events
    usable = []
    for spelling in _spellings(context, real_scope(node)):
        root = spelling.partition(".")[0]
        looped = any(
            isinstance(parent(b), ast.For | ast.comprehension) for b in reaching_at(root, node)
        )
        if looped or not is_certainly_bound(root, node):
            continue
        candidate = read_at(spelling, node)
        found = events.slots(candidate)
        if (
            found
            and found <= slots
            and not events.owners.may_be_wrapper(candidate)
            and not may_be_list(context.flow, candidate)
        ):
            usable.append(candidate)
    # The optimizer that is initialized first is the least likely to be left out.
    return min(usable, key=lambda candidate: min(events.slots(candidate)), default=None)


def _spellings(context: Context, scope: Scope) -> list[str]:
    """How the project writes its optimizers, the function's own ways first."""
    named = [e for call in context.events.scale_losses for e in scaled_optimizers(call)]
    named += [mention.value for mention in context.setup.step_mentions]
    named += [e for i in context.setup.initializes for e in i.optimizers]
    words = sorted({last_name(expression) for expression in named} - {""})
    mentions = [*named, *(mention for word in words for mention in scope.module.mentions(word))]
    own = [dotted(mention) for mention in mentions if real_scope(mention) is scope]
    given = [p.arg for p in parameters(scope.node)] if isinstance(scope.node, Function) else []
    paths = [path.split(".") for path in filter(None, map(dotted, named))]
    tails = unique(".".join(path[cut:]) for path in paths for cut in range(1, len(path)))
    holders = [*given, *filter(None, own)]
    nested = [f"{holder}.{tail}" for holder in holders for tail in tails]
    return unique([*filter(None, own), *given, *nested])


def each_optimizer(context: Context, at: ast.AST, given: ast.expr, spelled: str) -> tuple[str, str]:
    """The variable and the header of a loop over what may be a list of optimizers."""
    each = context.new_local(at, "opt", "each_optimizer")
    either = f"{spelled} if isinstance({spelled}, (list, tuple)) else [{spelled}]"
    return each, f"for {each} in {spelled.lstrip('*') if is_list(given) else either}:"
