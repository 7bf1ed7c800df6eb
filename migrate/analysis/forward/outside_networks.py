"""Networks that a pass reaches and that are no part of the model: `model.sample(x, guide)`."""

import ast
from collections.abc import Iterable
from itertools import chain

from ...sources.nodes import walk
from ..dtypes.torch_ops import MODULE_METHODS
from ..python import values as v
from ..python.bindings import reaching, source_of
from ..python.flow import is_self
from ..python.modules import scope_of
from ..python.syntax import arguments, find, last_name, receiver, root_name, unique
from .passes import Kind, Passes, called_object

_REGISTERS = ("add_module", "register_module", "setattr", "ModuleList", "ModuleDict", "Sequential")


def outside_passes(passes: Passes, outer: Iterable[ast.Call]) -> list[ast.Call]:
    """The calls that may run one, among these and all that they lead to."""
    calls, entered = list(outer), set()
    for call in calls:
        for callee in (site.callee for site in passes.flow.calls.callees(call)):
            if callee not in entered and callee.name != "__init__":
                entered.add(callee)
                calls += callee.calls
    return [call for call in unique(calls) if runs_outside_network(passes, call)]


def runs_outside_network(passes: Passes, call: ast.Call) -> bool:
    if last_name(call.func) in MODULE_METHODS - {"forward"} or not arguments(call):
        return False
    if _is_outside(passes, called_object(call), passes.kind(call) is Kind.NETWORK):
        return True
    networks = [owner] if (owner := receiver(call)) else []
    if passes.kind(call) is Kind.MODEL:
        networks += arguments(call)  # it may run whatever it is given
    return any(_is_outside(passes, each, False) for each in networks)


def _is_outside(passes: Passes, network: ast.expr, is_network: bool) -> bool:
    root, values = root_name(network), passes.flow.values(network)
    if root is None or is_self(network) or passes.holds_model(network):
        return False
    is_network = is_network or passes.built_as(values) is Kind.NETWORK
    if _is_attached_later(passes, network) or _is_unregistered(passes, network):
        return is_network
    is_layer = is_self(root) and passes.is_of_a_network(scope_of(network))
    made = [x.site if isinstance(x, v.Instance) else getattr(x, "call", None) for x in values]
    return (
        not is_layer
        and any(
            (scope_of(call) in passes.activity or scope_of(call).outer is None)
            and not passes.is_of_a_network(scope_of(call))
            and (is_network or passes.gives_module(call))
            for call in filter(None, made)
        )
        and not passes.is_part_of_model(network)
    )


def _is_unregistered(passes: Passes, network: ast.expr) -> bool:
    """`self.teachers[0]` of a plain list, tuple or dict, which `model.half()` passes over."""
    flow, kind = passes.flow, scope_of(network).owner_class
    sources = map(source_of, reaching(network)) if isinstance(network, ast.Name) else [network]
    holders = (x for x in find(ast.Attribute, *filter(None, sources)) if is_self(x.value))
    held = [x for each in holders for x in flow.values(each)]
    lists = (x for x in held if isinstance(x, v.Container))
    if not (kind and (items := set(flow.items(lists)).intersection(flow.values(network)))):
        return False
    nodes = list(walk(kind))
    calls = (x for x in nodes if isinstance(x, ast.Call) and last_name(x.func) in _REGISTERS)
    given = [x for call in calls for each in arguments(call) for x in flow.values(each)]
    stores = (x for x in nodes if isinstance(x, ast.Attribute) and isinstance(x.ctx, ast.Store))
    return items.isdisjoint(chain(held, given, flow.items(given), *map(flow.bound, stores)))


def _is_attached_later(passes: Passes, network: ast.expr) -> bool:
    """`model.teacher = teacher`, once `initialize` has cast the model."""
    modules = unique(scope.module for scope in passes.activity.after)
    return isinstance(network, ast.Attribute) and any(
        isinstance(store.ctx, ast.Store)
        and passes.activity.covers(store)
        and passes.is_part_of_model(store.value)
        and not passes.is_of_a_network(scope_of(store))
        for module in modules
        for store in module.attributes.get(network.attr, ())
    )
