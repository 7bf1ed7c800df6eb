"""One loss for several optimizers may leave one of them without any gradient."""

import ast
from collections.abc import Iterator

from ..apex.optimizers import Optimizer
from ..forward.slices import slice_of
from ..forward.weight_cache import runs_without_gradients
from ..gradients.events import Event, Events
from ..python import values as v
from ..python.bindings import assigned_value, reads_of_result
from ..python.flow import is_self
from ..python.modules import Scope, module_of
from ..python.syntax import (
    argument,
    branches,
    call_of,
    constant,
    early_exits,
    find,
    parent,
    receiver,
    unique,
)


def may_be_idle(events: Events, step: Event, backwards: list[Event]) -> bool:
    trains = events.setup.optimizers.trains
    for backward in (e for e in backwards if step.slots <= e.slots and len(e.slots) > 1):
        assert isinstance(backward.node, ast.Call)
        calls = slice_of(events.passes, argument(backward.node, 0, "loss") or backward.node).calls
        always = [call for call in calls if set(branches(call)) <= set(branches(backward.node))]
        owned = [(s, o) for s in backward.slots for o in events.optimizers[s]]
        for surely in (False, True):
            fed = {s for s, o in owned if any(trains(o, call.func, surely) for call in always)}
            if fed and not step.slots <= fed:
                return True
        forwards = unique(s.callee for call in always for s in events.flow.calls.resolved(call))
        for optimizer in (o for slot, o in owned if slot in step.slots):
            uses = [x for f in forwards for x in _uses(events, optimizer, f, [f])]
            if (uses and not any(uses)) or _may_be_frozen(events, optimizer):
                return True
    return False


def _uses(
    events: Events, optimizer: Optimizer, method: Scope, open_: list[Scope]
) -> Iterator[bool]:
    """For each use of the optimizer's layers in a network, whether it always gives gradients."""
    for member in (x for x in find(ast.Attribute, *method.body) if is_self(x.value)):
        call = call_of(member)
        results = reads_of_result(call) if call else []
        is_sure = not (
            branches(member)
            or any(find(ast.Return, *branch.body) for branch in early_exits(member))
            or (call and runs_without_gradients(call, method.node))
            or any(getattr(parent(each), "attr", None) in ("detach", "data") for each in results)
        )
        if events.setup.optimizers.trains(optimizer, member):
            yield is_sure
        elif call:
            for inner in (s.callee for s in events.flow.calls.resolved(call)):
                found = () if inner in open_ else _uses(events, optimizer, inner, [*open_, inner])
                yield from (is_sure and each for each in found)


def _may_be_frozen(events: Events, optimizer: Optimizer) -> bool:
    """Its network is, or what a condition picks from a whole model."""
    near = [module_of(optimizer.expression)]
    for word in ("requires_grad", "requires_grad_"):
        modules = events.flow.project.search(word, r"\.{}\s*(\(|=(?!=))", near=near)
        for flag in (each for module in modules for each in module.attributes.get(word, ())):
            call = call_of(flag)
            value = argument(call, 0, "requires_grad") if call else assigned_value(flag)
            if value is None or constant(value) is True:
                continue
            is_picked = bool(branches(flag)) or constant(value) is not False
            origins = map(v.origin, events.flow.values(flag.value))
            listings = (x.call for x in origins if isinstance(x, v.Returned))
            owners = (receiver(each, "parameters", "named_parameters") for each in listings)
            for network in filter(None, (flag.value, *owners)):
                is_whole = is_picked and events.passes.is_model(network)
                if is_whole or events.setup.optimizers.trains(optimizer, network):
                    return True
    return False
