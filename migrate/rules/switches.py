"""What goes into `enabled=` of a region: the scaler, the user's own flag, or a new parameter."""

import ast
import functools
import re
from collections.abc import Iterator

from .. import codes
from ..analysis import values as v
from ..analysis.apex_names import is_apex
from ..analysis.bindings import is_certainly_bound, reaching_at, sole_value
from ..analysis.events import Act
from ..analysis.guards import is_about_precision, not_o0
from ..analysis.initialize import Initialize
from ..analysis.modules import Scope, body_scope, module_of, scope_of
from ..analysis.project import is_set_by_main_block, needs_main_block
from ..analysis.steadiness import is_steady
from ..analysis.syntax import (
    Function,
    branches,
    dotted,
    exclusive,
    find,
    is_docstring,
    is_pure,
    last_name,
    loops_around,
    parent,
    root_name,
    shallow_copy,
    statement_of,
    unparse,
    within,
)
from .context import Context, real_scope
from .homes import Home
from .spelling import fresh_name

_SETTINGS = re.compile(r"arg|opt|cfg|conf|param|^hps?$|flags|setting", re.I)


class Unreachable(Exception):
    """Nothing at this place tells whether mixed precision is on."""


def _sounds_alike(spelled: str, path: ast.expr, values: tuple[v.Value, ...]) -> bool:
    """Values that pass through `**kwargs` or a shared helper get mixed up; names do not."""
    name = spelled.rpartition(".")[2]
    is_object = any(isinstance(x, v.Instance | v.Package | v.External) for x in values)
    both = (name, last_name(path))
    return (
        is_object
        or name.lstrip("_") == both[1].lstrip("_")
        or all(map(_SETTINGS.search, both))
        or all(is_about_precision(ast.Name(n)) for n in both)
    )


class Switches:
    def __init__(self, context: Context, home: Home | None, training: set[ast.stmt]) -> None:
        """`training` are the statements from which a loss is computed."""
        self.training = training
        self.context = context
        self.home = home
        self._parameters: dict[Scope, str] = {}
        self._flag = functools.cache(self._find_flag)

    def at(self, node: ast.AST) -> str | None:
        """None where mixed precision is always on."""
        flag = self._flag(node)
        # Code with a branch for running without Apex can be called that way from outside.
        optional = any(
            b.orelse
            for call in self.context.events.scale_losses
            for b, _ in branches(call)[:1]
            if not isinstance(self.context.availability.simplify(b.test), bool)
        )
        if flag is None and not (optional and self._has_scaler(node)):
            return None
        if self._has_scaler(node):
            assert self.home
            return f"{self.home.nearby(node)}.is_enabled()"
        if flag is not ...:
            return str(flag)
        trains = self.home and self.computes_loss(node) and self.home.reaches(node)
        if not trains and self._can_receive(real_scope(node), frozenset()):
            return self._receive(real_scope(node))
        if self.home and self.home.reaches(node) and self._may_use_scaler(node):
            return f"{self.home.nearby(node)}.is_enabled()"
        raise Unreachable

    def is_at_hand(self, node: ast.AST) -> bool:
        """Whether `at` can answer without a new parameter."""
        return self._flag(node) is not ... or self._has_scaler(node)

    def is_reachable(self, node: ast.AST) -> bool:
        has_optimizer = self.home and self.home.reaches(node) and self._may_use_scaler(node)
        return (
            self.is_at_hand(node)
            or self._can_receive(real_scope(node), frozenset())
            or bool(has_optimizer)
        )

    def _may_use_scaler(self, node: ast.AST) -> bool:
        """As a last resort also in code that inference shares, if it computes the loss."""
        return not self._inference_only(node) or self.computes_loss(node)

    def computes_loss(self, node: ast.AST) -> bool:
        return not self.training.isdisjoint(find(ast.stmt, statement_of(node)))

    def _has_scaler(self, node: ast.AST) -> bool:
        return bool(self.home and self.home.at_hand(node) and not self._inference_only(node))

    def _inference_only(self, node: ast.AST) -> bool:
        """Whether an `initialize` that makes no scaler can be the one in force here."""
        setup = self.context.setup
        trains = self.computes_loss(node) or any(
            within(node, loop)
            for call in self.context.events.scale_losses
            for loop in loops_around(call) or [real_scope(call).node]
        )
        return not trains and any(
            not i.optimizers
            and setup.activities[i].covers(node)
            and not any(
                other.optimizers and self._accompanies(other, i) for other in setup.initializes
            )
            for i in setup.initializes
        )

    def _accompanies(self, first: Initialize, second: Initialize) -> bool:
        return first.scope is second.scope and not exclusive(first.call, second.call)

    def _find_flag(self, node: ast.AST) -> object:
        """The user's own condition as spelled here; None for always; Ellipsis if out of reach."""
        setup = self.context.setup
        if not self.context.activity.owns(scope_of(node)):
            return ...
        reaching = [i for i in setup.initializes if setup.activities[i].covers(node)]
        choices = []
        for initialize in reaching or setup.initializes:
            terms = []
            for term in self._terms(initialize, node):
                moved = self._translate(term, initialize.scope, node)
                if moved is None and re.search("cuda|gpu|device", unparse(term), re.I):
                    continue  # autocast does nothing to tensors on another device anyway
                if moved is None:
                    return ...
                if isinstance(moved, ast.Compare) and isinstance(moved.left, ast.IfExp):
                    terms += [(t, isinstance(t, ast.Compare)) for t in not_o0(moved.left)]
                else:
                    terms.append((moved, self.context.settings.is_bool(term)))
            choices.append(terms)
        return self.context.spell.either(node, choices)

    def _terms(self, initialize: Initialize, node: ast.AST) -> list[ast.expr]:
        """The conditions for `initialize` to have run, and with casts on."""
        guards, activity = self.context.guards, self.context.setup.activities[initialize]
        others = [i.call for i in self.context.setup.initializes if i is not initialize]
        terms: list[ast.expr] = []
        of_callers: list[ast.expr] = []  # last, so that they are only read under mixed precision
        for scope, starts in reversed(activity.after.items()):
            own = scope is initialize.scope
            for start in (
                starts if len(starts) == 1 else [s for s in starts if s is initialize.call]
            ):
                later = [node] if scope_of(node) is scope else self._calls_towards(node, scope)
                found = guards.around(start, later[0] if later else None)
                either_way = any(
                    scope_of(other) is scope and exclusive(other, start) for other in others
                )
                alone = own and not either_way
                decisive = alone and (bool(later) or not any(map(is_about_precision, found)))
                is_only_way = alone or (bool(later) and self._is_only_route(initialize, scope))
                for term in (t for t in found if "__name__" not in unparse(t)):
                    if decisive or is_about_precision(term):
                        terms.append(term)
                    elif is_only_way and self._still_tells(term, initialize, own, node):
                        (terms if own else of_callers).append(term)
        return terms + guards.own_terms(initialize) + of_callers

    def _is_only_route(self, initialize: Initialize, caller: Scope) -> bool:
        """One chain of calls leads to it, and the caller starts Apex in no other way."""
        activities, callers = self.context.setup.activities, self.context.flow.calls.callers
        return all(
            len(callers(s)) < 2 for s in activities[initialize].after if s.outer
        ) and not any(
            caller in activity.after for i, activity in activities.items() if i is not initialize
        )

    def _still_tells(
        self, guard: ast.expr, initialize: Initialize, is_own: bool, node: ast.AST
    ) -> bool:
        """`args.do_train` shows later whether `initialize` ran; `self.net is None` does not."""
        return is_steady(guard, self.context.setup.activities[initialize]) and (
            is_own or self._translate(guard, initialize.scope, node) is not None
        )

    def _calls_towards(self, node: ast.AST, scope: Scope) -> list[ast.AST]:
        found = [node]
        for current in found:
            function = scope_of(current)
            if function is not scope and function.outer:
                sites = self.context.activity.callers(function)
                found += [site.call for site in sites if site.call not in found]
        calls = [call for call in found if scope_of(call) is scope]
        shallowest = min(
            calls, key=lambda call: len(self.context.guards.around(call)), default=None
        )
        return [shallowest] if shallowest else []

    def _translate(self, term: ast.AST, origin: Scope, node: ast.AST) -> ast.expr | None:
        """The same expression in the names that are visible at the node."""
        if isinstance(term, ast.expr) and dotted(term) and parent(term):
            return self._path(term, node)
        if isinstance(term, ast.Call) and not is_pure(term) and not self._is_getter(term):
            return None
        moved = shallow_copy(term)
        for name, value in ast.iter_fields(term):
            children = value if isinstance(value, list) else [value]
            if any(isinstance(child, ast.expr | ast.keyword) for child in children):
                results = [self._translate(child, origin, node) for child in children]
                if None in results:
                    return None
                setattr(moved, name, results if isinstance(value, list) else results[0])
        return moved  # type: ignore[return-value]

    def _is_getter(self, call: ast.Call) -> bool:
        sites = self.context.flow.calls.resolved(call) if parent(call) and not call.args else ()
        bodies = [[s for s in site.callee.body if not is_docstring(s)] for site in sites]
        return bool(bodies) and all(
            len(b) == 1 and isinstance(b[0], ast.Return) and is_pure(b[0]) for b in bodies
        )

    def _path(self, path: ast.expr, node: ast.AST) -> ast.expr | None:
        root = root_name(path)
        assert root is not None
        home = scope_of(root).lookup(root.id)
        if home is scope_of(node).lookup(root.id) and (
            home is None or self._is_defined(root.id, node)
        ):
            imported_here = home is not None or module_of(root) is module_of(node)
            if imported_here or root.id in ("bool", "int", "str", "hasattr", "getattr", "len"):
                return path
        values = self.context.flow.values(path)
        wanted = {x for x in values if v.has_identity(x) or isinstance(x, v.Package)}
        wanted |= {x for x in values if isinstance(x, v.External) and not is_apex(x.name)}
        if isinstance(path, ast.Attribute) and (owner := self._path(path.value, node)):
            return ast.Attribute(owner, path.attr, ast.Load())
        candidates = sorted(self._visible(node), key=lambda pair: pair[0] != dotted(path))
        for spelled, held in candidates:
            is_it = wanted.intersection(held) or any(
                self.context.flow.classes.may_share_instance(x, held) for x in wanted
            )
            if (
                is_it
                and _sounds_alike(spelled, path, values)
                and self._holds_nothing_else(held, values)
            ):
                return ast.parse(spelled, mode="eval").body
        its_module = v.Package(module_of(root).path.with_suffix(""))
        for spelled, held in candidates if home is module_of(root).scope and path is root else ():
            if its_module in held and not is_set_by_main_block(module_of(root), root.id):
                return ast.Attribute(ast.Name(spelled), root.id, ast.Load())
        value = sole_value(path)
        if any(isinstance(x, v.External) and is_apex(x.name) for x in values):
            return None
        return (
            self._translate(value, scope_of(value), node)
            if value is not path and is_pure(value) and not isinstance(value, ast.Constant)
            else None
        )

    def _is_defined(self, name: str, node: ast.AST) -> bool:
        """A global that the main block sets is missing for those who import the function."""
        scope = scope_of(node)
        is_global = scope.outer is not None and scope.lookup(name) is scope.module.scope
        fragile = (
            is_global and is_set_by_main_block(scope.module, name) and not needs_main_block(scope)
        )
        return is_certainly_bound(name, node) and not fragile

    def _holds_nothing_else(self, held: tuple[v.Value, ...], values: tuple[v.Value, ...]) -> bool:
        """`args=None` that some caller leaves out must not be read."""
        return not any(
            isinstance(x, v.Constant) and x.node.value is None and x not in values for x in held
        )

    def _visible(self, node: ast.AST) -> Iterator[tuple[str, tuple[v.Value, ...]]]:
        flow = self.context.flow
        for scope in scope_of(node).chain():
            for name in scope.bindings:
                bindings = reaching_at(name, node) if scope_of(node).lookup(name) is scope else []
                bindings = bindings if bindings and self._is_defined(name, node) else []
                if (len(bindings) == 1 or (bindings and scope.outer)) and not isinstance(
                    bindings[0], Function | ast.ClassDef
                ):
                    yield name, tuple(x for binding in bindings for x in flow.bound(binding))
            if scope.self_parameter and scope.owner_class:
                for kind in flow.classes.lineage(scope.owner_class):
                    constructor = flow.classes.method(kind, "__init__")
                    for name, targets in body_scope(kind).module.attributes.items():
                        for target in targets if constructor else ():
                            if (
                                isinstance(target.ctx, ast.Store)
                                and constructor
                                and within(target, constructor.node)
                                and dotted(target.value) == "self"
                            ):
                                yield f"{scope.self_parameter.arg}.{name}", flow.bound(target)

    def _can_receive(self, function: Scope, seen: frozenset[Scope]) -> bool:
        if function in seen or function in self._parameters:
            return True
        if not isinstance(function.node, Function) or function.name.startswith("__"):
            return False
        if function in self.context.activity.after:
            return False  # its first call comes before the switch is known
        if Act.BACKWARD in self.context.events.acts_of(
            function
        ) and not self.context.project.is_script(function.module):
            return False  # a caller out of sight would leave it off, and train in fp32 unawares
        sites = self.context.activity.callers(function)
        return bool(sites) and all(
            site.direct
            and all(
                self._is_extensible(other.callee)
                for other in self.context.flow.calls.callees(site.call)
            )
            and self.context.flow.calls.resolved(site.call)
            and (
                self._flag(site.call) is not ...
                or self._has_scaler(site.call)
                or bool(
                    self.home and self.home.reaches(site.call) and self._may_use_scaler(site.call)
                )
                or self._can_receive(real_scope(site.call), seen | {function})
            )
            for site in sites
        )

    def _is_extensible(self, function: Scope) -> bool:
        return (
            isinstance(function.node, Function)
            and function.name != "forward"
            and not function.name.startswith("__")
        )

    def _receive(self, function: Scope) -> str:
        if function not in self._parameters:
            calls = self.context.flow.calls
            family = [function]
            for member in family:  # overrides must all take what any caller passes
                for site in self.context.activity.callers(member):
                    family += [s.callee for s in calls.callees(site.call) if s.callee not in family]
            name = fresh_name(["use_amp", "use_autocast"], family)
            self._parameters.update(dict.fromkeys(family, name))
            for member in family:
                assert isinstance(member.node, Function)
                self.context.edits.add_parameter(member.node, f"{name}=False")
                if calls.escapes(member):
                    message = (
                        f"where `{member.name}` is a callback it now runs in fp32; pass `{name}`"
                        " there too"
                    )
                    self.context.plan.note(codes.PASS_STAYS_FP32, member.node, message)
            for call in {
                site.call: None for m in family for site in self.context.activity.callers(m)
            }:
                if self.context.activity.casts_at(call):
                    self.context.edits.add_argument(call, f"{name}={self.at(call) or True}")
        return self._parameters[function]
