"""Whether it matters that Apex's `convert_syncbn_model` made new layers, and torch's does not.

Apex's layers had new parameters, which required gradients, and were in training mode. So whatever
was done to the old ones before the call was lost. torch's keep the parameters and the mode.
"""

import ast
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from ..gradients.indirect import applied_by
from ..gradients.libraries import WELL_KNOWN
from ..python import values as v
from ..python.bindings import assigned_value, reaching
from ..python.flow import Flow
from ..python.modules import Scope, module_of, scope_of
from ..python.syntax import (
    Function,
    argument,
    arguments,
    constant,
    find,
    last_name,
    local_ancestors,
    loops_around,
    may_follow,
    receiver,
    root_name,
    start,
    targets_in,
    unique,
    unparse,
    within,
)

_LEAVE_LAYERS_ALONE = ("torch.", "numpy.", "builtins.", *(f"{n}." for n in sys.stdlib_module_names))
_IMPORT_BY_NAME = ("importlib", "__import__", "imp", "pkgutil", "exec", "hydra", "pydoc", "mmcv")
_FREEZES = re.compile(r"mm(det|seg|cls)\.|detectron2\.|torchvision\.models\.detection")
"""These freeze a part of a backbone as they build it, by default or by a configuration."""
_LISTINGS = ("parameters", "named_parameters")
_HARMLESS_METHODS = frozenset(
    {"__init__", "to", "cuda", "float", "half", "load_state_dict", "state_dict", "add_module"}
    | {"register_buffer", "parameters", "modules", "children"}
    | {"append", "extend", "format", "items", "get"}
)


def lost_by_conversion(flow: Flow, conversion: ast.Call) -> ast.AST | None:
    """Earlier code that may freeze the layers or collect their parameters.

    The conversion itself if a part of the model's past is unknown, and None if there is none.
    """
    given = argument(conversion, 0, "module")
    model = {x for x in flow.values(given) if v.has_identity(x)} if given else set()
    makers = [x.call for x in model if isinstance(x, v.Returned) and x.call is not conversion]
    earlier = code_beside(flow, conversion, made_by=makers)
    touching = [node for statement in earlier for node in _touching_layers(statement)]
    if touching:
        return touching[0]
    if not makers or not all(_is_traced(flow, x) for x in model):
        return conversion
    handed = [c for c in find(ast.Call, *earlier) if _takes(flow, c, model) and c not in makers]
    if not all(_is_known(flow, c) for c in find(ast.Call, *_with_callees(flow, [*handed]))):
        return conversion
    building = find(ast.Call, *_with_callees(flow, [*makers]))
    unknown = [call for call in building if not _is_known(flow, call)]
    if any(_may_bring_a_past(flow, call) for call in unknown):
        return conversion
    # What is left builds layers, by a class that is chosen at run time: any in the project.
    return _first_freeze(flow, conversion, earlier) if unknown else None


def _takes(flow: Flow, call: ast.Call, model: set[v.Value]) -> bool:
    operands = [*arguments(call), *filter(None, [receiver(call)])]
    return any(x in model for operand in operands for x in flow.values(operand))


def _may_bring_a_past(flow: Flow, call: ast.Call) -> bool:
    """It loads or switches layers, or is code of a library that we do not know."""
    names = (x.name for x in map(v.origin, flow.values(call.func)) if isinstance(x, v.External))
    root = root_name(call.func)
    return (
        last_name(call.func) in ("load", "eval", "train", "from_pretrained")
        or bool(root and not reaching(root) and not flow.values(root))
        or any(name.partition(".")[0] not in WELL_KNOWN or _FREEZES.match(name) for name in names)
    )


def _first_freeze(flow: Flow, conversion: ast.Call, earlier: list[ast.AST]) -> ast.AST | None:
    """In a constructor, or in other code of the program that is not seen to run afterwards."""
    patterns = {"requires_grad": "", "requires_grad_": "", "eval": r"self\b[\w.]*\.{}\("}
    searches = (flow.project.search(*each, [module_of(conversion)]) for each in patterns.items())
    modules = unique(module for found in searches for module in found)
    loaded = _loaded_with(flow, [conversion, *earlier])
    scopes = [s for module in modules if not loaded or module.path in loaded for s in module.scopes]
    starts = _with_callees(
        flow, [s for each in scopes if each.name == "__init__" for s in each.body]
    )
    later = {scope_of(each) for each in code_beside(flow, conversion, after=True)}
    others = [s for scope in scopes if scope not in later for s in scope.body]
    found = [n for root in starts for n in _touching_layers(root) if not receiver(n, *_LISTINGS)]
    found += [n for root in others for n in _touching_layers(root) if "requires_grad" in unparse(n)]
    return next(iter(found), None)


def _loaded_with(flow: Flow, code: list[ast.AST]) -> set[Path]:
    """The files that it imports, with their packages. None are known if one imports by name."""
    project, homes = flow.project, unique(map(module_of, code))
    found = project.import_closure(homes)
    packages = {folder / "__init__.py" for path in found for folder in path.parents}
    found |= project.import_closure(filter(None, map(project.module, sorted(packages))))
    is_open = any(not found.isdisjoint(project.files_with(word)) for word in _IMPORT_BY_NAME)
    return found if not is_open and any(map(project.is_script, homes)) else set()


def may_train(flow: Flow, code: list[ast.AST], wrapping: ast.Call) -> bool:
    """It runs a backward pass, or hands the wrapped model to code that we cannot see."""
    handed = [s for c in find(ast.Call, *code) for each in applied_by(flow, c) for s in each.body]
    model = set(filter(v.has_identity, flow.values(wrapping)))
    return any(
        last_name(call.func) in ("backward", "grad")
        or (
            any(x in model for given in arguments(call) for x in flow.values(given))
            and not _is_known(flow, call)
        )
        for call in find(ast.Call, *code, *_with_callees(flow, [*handed]))
    )


def code_beside(
    flow: Flow, node: ast.AST, after: bool = False, made_by: Sequence[ast.AST] = (), up: bool = True
) -> list[ast.AST]:
    """What may run before or after it: in its function, in its callers, and in what they call."""
    found: list[ast.AST] = []
    pending = [node]
    for later in pending:
        scope = scope_of(later)
        parts = [*scope.calls, *(t for s in scope.body for t in targets_in(s))]
        parts = [part for part in parts if not within(later, part)]
        loops = loops_around(later)
        own = [maker for maker in made_by if scope_of(maker) is scope]
        if own and loops and all(within(maker, loops[0]) for maker in own):
            # Each round has a new model, which the last round's code never saw.
            parts = [p for p in parts if not (within(p, loops[0]) and start(p) > start(later))]
        if after:
            found += [part for part in parts if may_follow(part, later)]
        else:
            found += [part for part in parts if may_follow(later, part) or within(part, later)]
        if up and isinstance(scope.node, Function):
            pending += [s.call for s in flow.calls.callers(scope) if s.call not in pending]
    return _with_callees(flow, found)


def _with_callees(flow: Flow, nodes: list[ast.AST]) -> list[ast.AST]:
    found, seen = list(nodes), set[Scope]()
    for node in found:
        for site in (s for call in find(ast.Call, node) for s in flow.calls.callees(call)):
            if site.callee not in seen:
                seen.add(site.callee)
                found += site.callee.body
    return found


def _touching_layers(root: ast.AST) -> list[ast.AST]:
    found: list[ast.AST] = [
        t
        for t in targets_in(root)
        if last_name(t) == "requires_grad" and constant(assigned_value(t)) is not True
    ]
    for call in find(ast.Call, root):
        around = (last_name(a.func) for a in local_ancestors(call) if isinstance(a, ast.Call))
        flag = argument(call, 0, "requires_grad") if receiver(call, "requires_grad_") else None
        freezes = flag and constant(flag) is not True
        if (
            freezes
            or receiver(call, "eval")
            or (receiver(call, *_LISTINGS) and {"sum", "next"}.isdisjoint(around))
        ):
            found.append(call)
    return found


def _is_traced(flow: Flow, value: v.Value) -> bool:
    if isinstance(value, v.Unknown):
        return isinstance(value.node, ast.arg) and bool(flow.calls.callers(scope_of(value.node)))
    return isinstance(value, v.Returned | v.Initialized) or bool(getattr(value, "site", None))


def _is_known(flow: Flow, call: ast.Call) -> bool:
    names, name = flow.externals(call.func), last_name(call.func)
    if name in ("setattr", "load", "eval") or (name == "train" and arguments(call)):
        return False
    if names:
        return all(each.startswith(_LEAVE_LAYERS_ALONE) for each in names)
    is_method = bool(receiver(call)) and (name in _HARMLESS_METHODS or name.endswith("_"))
    return is_method or bool(flow.calls.resolved(call))
