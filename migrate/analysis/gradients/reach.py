"""Whether an expression leads to what is trained, through whatever object or closure holds it."""

import ast
import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property

from ..apex.names import INITIALIZE, MASTER_PARAMS, SCALE_LOSS
from ..forward.passes import Passes
from ..forward.slices import slice_of
from ..python import values as v
from ..python.bindings import as_read, source_of
from ..python.modules import Scope, body_scope, scope_of
from ..python.syntax import (
    Function,
    argument,
    arguments,
    call_of,
    find,
    last_name,
    parent,
    receiver,
    statement_of,
    targets_in,
    unique,
)
from . import libraries
from .grad_uses import is_gradient
from .origins import UNSEEN, is_built_in_sight, is_defined, makers_of, open_values, outside_names


class Held(enum.IntEnum):
    NOTHING = 0
    WEIGHTS = 1
    """A model, parameters or gradients: enough to read them."""
    OPTIMIZER = 2
    """Enough to step as well."""


@dataclass(frozen=True, eq=False)
class _Inside(v.Interned):
    """Some part of an object, unlike the attributes that are assigned to it by name."""

    value: v.Value


@dataclass(frozen=True, eq=False)
class _Perhaps(v.Interned):
    """Only for want of knowing better: `model.config` is taken to hold what `model` does."""

    place: "_Place"


_Place = ast.AST | v.Value | _Inside | _Perhaps | str | Held
"""A string is an outside package, which may keep whatever it was once given."""
_PERHAPS_WEIGHTS = _Perhaps(Held.WEIGHTS)


class Reach:
    def __init__(self, passes: Passes) -> None:
        self.passes = passes
        self.setup = passes.setup
        self.flow = passes.flow
        self.modules = passes.modules
        self._edges: dict[_Place, list[_Place]] = {}
        self._held: dict[bool, dict[_Place, Held]] = {False: {}, True: {}}

    def held_by(self, *places: _Place, plainly: bool = False) -> Held:
        """`plainly` counts only what the code is seen to put there."""
        known = self._held[plainly]
        holders: dict[_Place, list[_Place]] = {place: [] for place in places}
        pending, found = list(holders), list[tuple[_Place, Held]]()
        for place in pending:
            held = place if isinstance(place, Held) else known.get(place)
            if held is Held.OPTIMIZER:
                known.update(dict.fromkeys(_with_holders([place], holders), held))
                return held
            if held is not None:
                found.append((place, held))
            elif not (plainly and isinstance(place, _Perhaps)):
                if place not in self._edges:
                    self._edges[place] = unique(self._leads_to(place))
                for other in self._edges[place]:
                    pending += [] if other in holders else [other]
                    holders.setdefault(other, []).append(place)
        # The search was complete, so it has the answer for every place that it met.
        with_weights = _with_holders([place for place, held in found if held], holders)
        known.update({p: Held.WEIGHTS if p in with_weights else Held.NOTHING for p in holders})
        return Held.WEIGHTS if with_weights else Held.NOTHING

    def was_handed_to_module_of(self, name: str) -> bool:
        """Something trained: to that module of a library, or to one above or below it."""
        package, own = libraries.package_of(name), name.split(".")[:-1]
        assigned = [*self._stored.get(package, ()), *self._filed.get(package, ())]
        return bool(self.held_by(*assigned)) or any(
            all(map(str.__eq__, own, maker.split(".")[:-1])) and self.held_by(*given)
            for function, given in self.handovers
            for value in open_values(self.flow, function)
            for maker in makers_of(self.flow, value)
            if libraries.package_of(maker) == package
        )

    def _leads_to(self, place: _Place) -> Iterable[_Place]:
        if isinstance(place, ast.AST):
            return self._of_expression(place)
        if isinstance(place, str):
            return [
                *self._handed.get(place, ()),
                *self._stored.get(place, ()),
                *self._filed.get(place, ()),
            ]
        if isinstance(place, _Perhaps):
            return [place.place]
        if isinstance(place, _Inside):
            return self._inside(place.value)
        assert not isinstance(place, Held)
        if place in self._optimizers:
            return [Held.OPTIMIZER]
        return [_Inside(place), *self._stored.get(place, ())]

    def _of_expression(self, node: ast.AST) -> Iterator[_Place]:
        if not isinstance(node, ast.expr) or isinstance(node, ast.Constant | ast.JoinedStr):
            return
        is_lost = v.ANYTHING in self.flow.values(node)
        if self.setup.matching(node):
            yield Held.OPTIMIZER
        elif self.passes.is_model(node) or is_gradient(node) or self._is_trained_tensor(node):
            yield _PERHAPS_WEIGHTS if is_lost else Held.WEIGHTS
        else:
            yield from map(_Perhaps, self.flow.values(node)) if is_lost else self.flow.values(node)
            if isinstance(node, ast.Attribute):
                # `Flow` does not follow what is assigned to a class or a module from outside.
                owners = (
                    x for x in self.flow.values(node.value) if isinstance(x, v.Class | v.Package)
                )
                stored = (each for owner in owners for each in self._stored.get(owner, ()))
                yield from (each for each in stored if _is_stored_as(each, node.attr))

    def _inside(self, value: v.Value) -> Iterator[_Place]:
        yield from self._handed.get(value, ())
        if isinstance(value, v.Returned):
            yield from self._of_result(value.call)
        elif isinstance(value, v.Member):
            yield from self._of_member(value)
        elif isinstance(value, v.Instance):
            yield from self._of_instance(value)
        elif isinstance(value, v.Container | v.Row):
            items = getattr(value.node, "elts", None) if isinstance(value, v.Container) else None
            # A long table of names would overflow `Flow`'s answer, and so seem to hold anything.
            if not items or not all(isinstance(item, ast.Constant) for item in items):
                yield from self.flow.items([value])
            yield from _written_items(value.call if isinstance(value, v.Row) else value.node)
        elif isinstance(value, v.Callable):
            yield from filter(self._is_let_out, _captured(body_scope(value.node)))
        elif isinstance(value, v.Partial):
            yield from arguments(value.call)
        elif isinstance(value, v.Unknown):
            yield from self._of_unknown(value.node)
        elif isinstance(value, v.Initialized):
            yield Held.WEIGHTS if value.role == "model" else Held.OPTIMIZER
        elif isinstance(value, v.Untraced) and value.part_of:
            yield _Perhaps(_Inside(value.part_of))
        if isinstance(value, v.Returned | v.Unknown | v.Member | v.Instance):
            yield from self._identity(value)

    def _is_let_out(self, captured: _Place) -> bool:
        """A closure that only runs the model gives nobody its gradients."""
        if not isinstance(captured, ast.Name) or not self.passes.is_model(captured):
            return True
        above = parent(captured)
        is_mode = isinstance(above, ast.Attribute) and above.attr in ("train", "eval")
        return not (is_mode or call_of(captured))

    def _identity(self, value: v.Value) -> Iterator[Held]:
        if value in self._weights or value in self._optimizers:
            yield Held.WEIGHTS

    def _of_result(self, call: ast.Call) -> Iterator[_Place]:
        name, names = last_name(call.func), outside_names(self.flow, call.func)
        if sites := self.flow.calls.callees(call):
            functions = [site.callee for site in sites if not site.callee.is_forward_method]
            yield from (pause.value for f in functions for pause in f.yields if pause.value)
            if not self.flow.calls.resolved(call):  # `Flow` has the results of the others.
                yield from (result for function in functions for result in function.results)
            if not names:
                return
        if names:
            is_data = all(map(_gives_plain_data, names))
        else:
            feeds_loss = isinstance(call.func, ast.Name) and call in self.feeding_losses
            is_data = feeds_loss or self.is_forward_pass(call) or self._is_maths(call, name)
        if MASTER_PARAMS in names:
            yield Held.WEIGHTS
        elif not is_data and INITIALIZE not in names:
            owner = receiver(call, "parameters", "named_parameters", "modules", "children")
            if owner and self.passes.is_part_of_model(owner):
                yield Held.WEIGHTS
            given = filter(None, (owner, call.func, *arguments(call)))
            is_computed = names and all(map(libraries.only_handles_data, names))
            yield from map(_Perhaps, given) if is_computed else given

    def _is_maths(self, call: ast.Call, name: str) -> bool:
        is_listed = name in libraries.TENSOR_MATHS or name in dir(str)
        is_copy = name in _SNAPSHOTS and argument(call, None, "keep_vars") is None
        return receiver(call) is not None and (is_listed or is_copy)

    def is_forward_pass(self, call: ast.Call) -> bool:
        """The call of a network or a loss module, as its value shows."""
        callee = receiver(call, "forward", "__call__") or call.func
        if self.passes.is_model(callee):
            return True
        values = open_values(self.flow, callee)
        return all(self._is_module(x) for x in values if not isinstance(x, v.Constant))

    def _is_module(self, value: v.Value) -> bool:
        if isinstance(value, v.Member) and (value.key == v.ANY or isinstance(value.key, int)):
            return self._is_module(value.base)  # a layer of a `ModuleList`
        if isinstance(value, v.Instance):
            return self.passes.is_module_class(value.node)
        names = outside_names(self.flow, value.call.func) if isinstance(value, v.Returned) else []
        if isinstance(value, v.Returned) and receiver(value.call, "train", "eval") is not None:
            return True
        return bool(names) and all(n.startswith(("torch.nn.", "torchvision.")) for n in names)

    def _of_member(self, member: v.Member) -> Iterator[_Place]:
        base, key = member.base, member.key
        if key in libraries.PLAIN_ATTRIBUTES:
            return
        if isinstance(base, v.Instance) and isinstance(key, str) and key != v.ANY:
            if is_defined(self.flow, base, key):
                return
            if self.flow.classes.may_share_instance(base, self._weights):
                yield _PERHAPS_WEIGHTS
            # Set in a way that we cannot follow, so from what the object was built with.
            yield from map(_Perhaps, self._constructor_arguments(base.node))
        elif isinstance(base, v.Initialized):
            yield _PERHAPS_WEIGHTS
        elif isinstance(base, v.Unknown) and _is_kwargs(base.node) and key != v.ANY:
            sites = self.flow.calls.callers(scope_of(base.node))
            yield from (k.value for site in sites for k in site.keywords if k.arg in (key, None))
        elif not isinstance(base, v.Container) and not is_built_in_sight(self.flow, base):
            is_item = key == v.ANY or isinstance(key, int)
            yield _Inside(base) if is_item or key in _LEAD_TO_WEIGHTS else _Perhaps(_Inside(base))
            if key == v.ANY:
                yield from self._stored.get(base, ())
        if isinstance(base, v.Instance | v.Returned):
            yield from self._filed.get(base, ())

    def _constructor_arguments(self, kind: ast.ClassDef) -> Iterator[ast.expr]:
        kinds = (kind, *self.flow.classes.descendants(kind))
        mentions = (m for each in kinds for m in self.flow.project.mentions(each.name))
        for call in filter(None, map(call_of, mentions)):
            yield from arguments(call)

    def _of_instance(self, instance: v.Instance) -> Iterator[_Place]:
        yield from arguments(instance.site) if instance.site else ()
        yield from self._filed.get(instance, ())
        for kind in self.flow.classes.lineage(instance.node):
            for method in body_scope(kind).inner:
                for node in find(ast.Attribute, *method.body):
                    if is_gradient(node):
                        yield Held.WEIGHTS
                    elif isinstance(node.ctx, ast.Store) and (value := source_of(node)):
                        yield value

    def _of_unknown(self, node: ast.AST) -> Iterator[_Place]:
        if isinstance(node, ast.arg):
            scope = scope_of(node)
            traced = set(self.flow.calls.sites(scope))
            for site in self.flow.calls.callers(scope):
                given = arguments(site.call)
                if (own := site.argument(node)) is not None:
                    # `Flow` has the arguments of the calls that it resolved.
                    yield from () if site in traced else [own]
                elif node not in scope.parameters:  # `*args` or `**kwargs`
                    yield from given
                else:
                    yield from (each for each in given if isinstance(each, ast.Starred))
                    spread = site.spread_keywords()  # `Flow` has the one item that is meant.
                    yield from map(_Perhaps, spread) if site in traced else spread
        elif isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.BitOr):
            yield from (node.left, node.right)
        elif isinstance(above := parent(node), ast.AugAssign) and isinstance(above.op, ast.Add):
            yield above.value
            yield from [as_read(node)] if isinstance(node, ast.Name) else ()

    def _is_trained_tensor(self, node: ast.expr) -> bool:
        return not self._weights.isdisjoint(self.flow.values(node))

    @cached_property
    def _optimizers(self) -> set[v.Value]:
        return {value for optimizer in self.setup.own_optimizers for value in optimizer.identity}

    @cached_property
    def _weights(self) -> set[v.Value]:
        """The models, and whatever else the optimizers were given to train."""
        optimizers = self.setup.optimizers
        calls = [c for o in self.setup.own_optimizers for c in optimizers.constructions(o)]
        calls += [c for c in self._calls if receiver(c, "add_param_group") is not None]
        built = (c for c in calls if not optimizers.is_factory(c))
        pending: list[ast.AST] = [given for call in built for given in arguments(call)[:1]]
        pending += [model for initialize in self.setup.initializes for model in initialize.models]
        found: set[v.Value] = set()
        for node in pending:
            values = list(self.flow.values(node))
            for value in values:
                if v.has_identity(value) and value not in found:
                    found.add(value)
                    pending += _gathered_by(value)
                    if isinstance(value, v.Container):
                        values += self.flow.items([value], "params" if _is_group(value) else v.ANY)
        return found

    @cached_property
    def feeding_losses(self) -> set[ast.Call]:
        """The calls from whose results a scaled loss is computed."""
        losses = (argument(call, 0, "loss") for call in self.setup.calls(SCALE_LOSS))
        return {call for loss in losses if loss for call in slice_of(self.passes, loss).calls}

    @cached_property
    def _calls(self) -> list[ast.Call]:
        return [call for module in self.modules for scope in module.scopes for call in scope.calls]

    @cached_property
    def _handed(self) -> dict[v.Value | str, list[_Place]]:
        """What outside objects and packages were given, in calls and as decorators."""
        found: dict[v.Value | str, list[_Place]] = defaultdict(list)
        for function, given in self.handovers:
            owner = function.value if isinstance(function, ast.Attribute) else None
            name = last_name(function)
            is_filling = name in libraries.CONTAINER_METHODS
            if (owner is not None and name in libraries.HARMLESS_METHODS and not is_filling) or (
                not {v.Callable, v.Class}.isdisjoint(map(type, self.flow.values(function)))
            ):
                continue
            for value in open_values(self.flow, owner or function):
                makers = makers_of(self.flow, value)
                strangers = [m for m in makers if m != UNSEEN and not libraries.keeps_nothing(m)]
                for package in map(libraries.package_of, strangers):
                    found[package] += given
                is_bystander = makers and all(map(libraries.makes_bystander, makers))
                if v.has_identity(value) and value not in self._weights and not is_bystander:
                    found[value] += given
        return found

    @cached_property
    def handovers(self) -> list[tuple[ast.expr, list[ast.expr | v.Value]]]:
        """Each function that is called or used as a decorator, with what it gets."""
        found: list[tuple[ast.expr, list[ast.expr | v.Value]]] = []
        for call in self._calls:
            if given := [a for a in arguments(call) if not isinstance(a, ast.Constant)]:
                found.append((call.func, [*given]))
        for scope in (scope for module in self.modules for scope in module.scopes):
            if isinstance(scope.node, Function):
                for each in scope.node.decorator_list:
                    function = each.func if isinstance(each, ast.Call) else each
                    found.append((function, [v.Callable(scope.node)]))
        return found

    @cached_property
    def _stored(self) -> dict[v.Value | str, list[_Place]]:
        """What is assigned to the attributes of each object."""
        found: dict[v.Value | str, list[_Place]] = defaultdict(list)
        attributes = (a for m in self.modules for nodes in m.attributes.values() for a in nodes)
        for target in attributes:
            if isinstance(target.ctx, ast.Store) and (value := source_of(target)):
                for owner in self._keepers(target.value):
                    found[owner].append(value)
        return found

    @cached_property
    def _filed(self) -> dict[v.Value | str, list[_Place]]:
        """What is put into each object under a key, which any of its attributes may be."""
        found: dict[v.Value | str, list[_Place]] = defaultdict(list)
        pairs = [(c.args[0], c.args[2]) for c in self._calls if _is_setattr(c)]
        for scope in (scope for module in self.modules for scope in module.scopes):
            items = (s for s in find(ast.Subscript, *scope.body) if isinstance(s.ctx, ast.Store))
            pairs += [(item.value, value) for item in items if (value := source_of(item))]
        for container, value in pairs:
            for owner in self._keepers(container):
                found[owner].append(value)
                if isinstance(owner, v.Instance):
                    found[v.Instance(owner.node)].append(value)
        return found

    def _keepers(self, owner: ast.expr) -> Iterator[v.Value | str]:
        for value in self.flow.values(owner):
            if isinstance(value, v.External):
                yield libraries.package_of(value.name)
            elif not isinstance(value, v.Constant):
                yield value


_LEAD_TO_WEIGHTS = ("param_groups", "params", "weight", "bias")


def _with_holders(places: list[_Place], holders: dict[_Place, list[_Place]]) -> set[_Place]:
    found = set(places)
    while places:
        fresh = set(holders[places.pop()]) - found
        found |= fresh
        places += fresh
    return found


_SNAPSHOTS = ("state_dict", "get_lr", "get_last_lr", "no_sync")
_COMPUTES = ("torch.nn.functional.", "torch.nn.utils.clip_grad", "torch.nn.utils.get_total_norm")
_KEEPS_ITS_ARGUMENTS = ("torch.nn.", "torch.optim.", "torch.compile", "torch.jit.", "torch.func.")


def _gives_plain_data(name: str) -> bool:
    package, _, rest = name.partition(".")
    if package == "builtins":
        return rest in libraries.PLAIN_FUNCTIONS
    if package == "torch":
        return name.startswith(_COMPUTES) or not name.startswith(_KEEPS_ITS_ARGUMENTS)
    return package in ("numpy", "math", "time", "os", "json") or name == "copy.deepcopy"


def _written_items(node: ast.expr) -> Iterator[ast.expr]:
    """Keys, and the sources of `zip` and the like, which `Flow.items` leaves out."""
    if isinstance(node, ast.Call):
        yield from filter(None, [receiver(node), *arguments(node)])
    elif isinstance(node, ast.Dict):
        yield from filter(None, node.keys)
        yield from node.values


def _captured(function: Scope) -> Iterator[_Place]:
    for node in find(ast.expr, *(function.body or function.results)):
        if is_gradient(node):
            yield Held.WEIGHTS
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
            is_self = function.self_parameter and function.self_parameter.arg == node.id
            if is_self or function.lookup(node.id) is not function:
                yield node
    if isinstance(function.node, Function | ast.Lambda):
        yield from function.node.args.defaults


def _is_stored_as(value: _Place, name: str) -> bool:
    targets = targets_in(statement_of(value)) if isinstance(value, ast.AST) else []
    return name in map(last_name, targets)


def _is_kwargs(node: ast.AST) -> bool:
    return getattr(parent(node), "kwarg", None) is node


def _is_setattr(call: ast.Call) -> bool:
    return last_name(call.func) == "setattr" and len(call.args) == 3


def _is_group(value: v.Container) -> bool:
    return isinstance(value.node, ast.Dict) or (
        isinstance(value.node, ast.Call) and last_name(value.node.func) == "dict"
    )


def _gathered_by(value: v.Value) -> list[ast.expr]:
    """The parts of a list of parameters: `a` and `b` in `chain(a.parameters(), [b])`."""
    node = getattr(v.origin(value), "call", None) or getattr(value, "node", None)
    if isinstance(node, ast.BinOp):
        return [node.left, node.right]
    if isinstance(node, ast.Name) and isinstance(above := parent(node), ast.AugAssign):
        return [above.value, as_read(node)]
    if not isinstance(node, ast.Call):
        return []
    if (owner := receiver(node, "parameters", "named_parameters")) is not None:
        return [owner]
    gathers = last_name(node.func) in ("chain", "from_iterable", "filter", "ParameterList")
    return arguments(node) if gathers else []
