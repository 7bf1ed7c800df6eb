"""Checkpoints that were written while an object was of Apex's class."""

import ast
import sys

from ..apex.references import Reference
from ..python import values as v
from ..python.flow import Flow
from ..python.modules import module_of, scope_of
from ..python.syntax import argument, call_of, last_name, parent

_KEEP_NO_STATE = ("torch.optim.", "torch.amp.", "torch.save", "apex.", "builtins.")
_LOADERS = ("load_state_dict", "Checkpointer", "DetectionCheckpointer")
_PICKLERS = {"save": ("torch", r"(torch|th)\.{}\("), "dump": ("pickle", r"pickle\.{}\(")}


def may_be_resumed(flow: Flow, optimizer: ast.Call) -> bool:
    """By code out of sight, or by a `load_state_dict` of what is not surely another object."""
    for method in flow.project.mentions("load_state_dict", [module_of(optimizer)]):
        if (call := call_of(method)) and argument(call, None, "strict"):
            continue  # only a module takes that
        values = flow.values(method.value) if isinstance(method, ast.Attribute) else ()
        is_known = any(isinstance(x, v.Instance | v.Returned | v.Super) for x in values)
        if not is_known or v.Returned(optimizer) in values:
            return True
    places, names = list[ast.expr]([optimizer]), set[str]()
    for place in places:
        if _is_handed_out(flow, place):
            return True
        for name in sorted(set(flow.calls.carriers(place)) - names):
            names.add(name)
            reads = (call_of(m) or m for m in flow.project.mentions(name, [module_of(optimizer)]))
            places += [read for read in reads if v.Returned(optimizer) in flow.values(read)]
    return False


def _is_handed_out(flow: Flow, optimizer: ast.expr) -> bool:
    """To a library, into a container, or to an unseen caller in a project that loads state."""
    above = parent(optimizer)
    if isinstance(above, ast.Return | ast.Lambda):
        is_lost = isinstance(above, ast.Lambda) or not flow.calls.callers(scope_of(above))
        return is_lost and any(map(flow.project.files_with, _LOADERS))
    if isinstance(above, ast.Tuple) and isinstance(parent(above), ast.Return):
        return any(_is_handed_out(flow, s.call) for s in flow.calls.callers(scope_of(above)))
    call = parent(above) if isinstance(above, ast.keyword) else above
    if isinstance(above, ast.Dict | ast.List | ast.Tuple):
        return not isinstance(parent(above), ast.Call) or _is_handed_out(flow, above)
    if not isinstance(call, ast.Call):
        return False
    names, kind = flow.externals(call.func), scope_of(call).owner_class
    if kind and last_name(call.func) == "__init__" and not flow.calls.resolved(call):
        names = list(flow.classes.outside_bases(kind))  # as of a scheduler of the project's
    if names:
        return not all(name.startswith(_KEEP_NO_STATE) for name in names)
    is_container = isinstance(optimizer, ast.Dict | ast.List | ast.Tuple)
    return is_container or not flow.calls.carriers(optimizer)


def pickled_by(flow: Flow, uses: list[Reference], is_layer: bool) -> ast.Call | None:
    """A call that saves such an object whole, or a network that may have such a layer."""
    made = {v.Returned(use.call) for use in uses if use.call}
    homes = {module_of(use.node).path: module_of(use.node) for use in uses}

    def holds_one(value: v.Value) -> bool:
        if is_layer and isinstance(value, v.Instance) and _may_be_a_network(flow, value.node):
            return not flow.project.import_closure([module_of(value.node)]).isdisjoint(homes)
        return value in made

    for word, (library, pattern) in _PICKLERS.items():
        for module in flow.project.search(word, pattern, near=homes.values()):
            for call in filter(None, map(call_of, module.mentions(word))):
                saved = argument(call, 0, "obj")
                is_pickler = saved and f"{library}.{word}" in flow.externals(call.func)
                if saved and is_pickler and any(map(holds_one, _contents(flow, saved))):
                    return call
    return None


def _may_be_a_network(flow: Flow, kind: ast.ClassDef) -> bool:
    packages = {base.partition(".")[0] for base in flow.classes.outside_bases(kind)}
    return not packages <= sys.stdlib_module_names


def _contents(flow: Flow, expression: ast.expr) -> list[v.Value]:
    found = list(flow.values(expression))
    for value in found:
        if isinstance(value, v.Container):
            found += [item for item in flow.items([value]) if item not in found]
    return found
