"""What a project used in place of a class of Apex's, where Apex was missing."""

import ast
import re
from collections.abc import Iterator

from ..apex.availability import Availability
from ..apex.names import only_without_apex, tried_aliases
from ..apex.references import Reference, users_of
from ..python import values as v
from ..python.bindings import assigned_value
from ..python.flow import Flow
from ..python.modules import bound_name, module_of, scope_of
from ..python.syntax import (
    Definition,
    Function,
    argument,
    block_of,
    branches,
    constant,
    default_of,
    find,
    statement_of,
    unique,
    unparse,
    within,
)

_TORCH_NAMES = {"FastLayerNorm": "LayerNorm", "convert_syncbn_model": "convert_sync_batchnorm"}
_APEX_EPS = 1e-5


def unlike_stand_ins(
    availability: Availability, uses: list[Reference]
) -> Iterator[tuple[ast.AST, str]]:
    """Each that is not shown to do the same, with what to check."""
    flow = availability.flow
    # A wrapper computes nothing, so it matters little what stood in for it.
    uses = [use for use in uses if not use.name.endswith("DataParallel")]
    for node in unique(each for use in uses for each in _stand_ins(availability, use)):
        if not _is_the_same(flow, node, uses):
            yield node, _other_eps(flow, node, uses) or "check that it did the same"


def _stand_ins(availability: Availability, use: Reference) -> Iterator[ast.AST]:
    """The other bindings of its name, and what the arm without Apex assigns or returns instead."""
    arms: list[ast.AST] = []
    for guard in availability.guards:
        arms += guard.handlers if any(within(use.node, each) for each in guard.body) else []
        for alias in tried_aliases(guard):
            if users_of(availability.flow.project, alias, [use]):
                bindings = scope_of(alias).bindings.get(bound_name(alias), ())
                yield from (assigned_value(b) or b for b in bindings if only_without_apex(b))
    statement = statement_of(use.node)
    for branch, truth in branches(use.node):
        if availability.simplify(branch.test) is not truth:
            continue
        other = branch.orelse if truth else branch.body
        if isinstance(other, ast.expr):
            yield other
        else:
            arms += other
    if isinstance(statement, ast.Return):
        homes = (each for each in availability.guards if within(statement, each))
        tests = (b for b, truth in branches(statement) if availability.simplify(b.test) is truth)
        for outer in (each for each in (*homes, *tests) if isinstance(each, ast.stmt)):
            arms += block_of(outer)[block_of(outer).index(outer) + 1 :]
        yield from (each.value for each in find(ast.Return, *arms) if each.value)
    elif isinstance(statement, ast.Assign):
        target = unparse(statement.targets[0])
        yield from (a.value for a in find(ast.Assign, *arms) if unparse(a.targets[0]) == target)
        yield from (kind for kind in find(ast.ClassDef, *arms) if kind.name == target)


def _meanings(flow: Flow, node: ast.AST) -> tuple[v.Value, ...]:
    maker = node.func if isinstance(node, ast.Call) else node
    return flow.values(maker) if isinstance(maker, ast.expr) else flow.bound(maker)


def _is_the_same(flow: Flow, node: ast.AST, uses: list[Reference]) -> bool:
    """It is torch's namesake with the same arguments, or a placeholder that never computed."""
    if isinstance(node, Definition):
        return not any(isinstance(each, ast.Return | ast.Assign) for each in ast.walk(node))
    symbol = uses[0].name.rpartition(".")[2]
    wanted = _TORCH_NAMES.get(symbol, symbol.removeprefix("Fused"))
    calls = [use.call for use in uses if use.call]
    # FusedAdam decays as AdamW does, but by 0 unless it is told.
    if wanted == "Adam" and flow.project.search("weight_decay", near=[module_of(node)]):
        is_told = calls and all(argument(call, None, "weight_decay") for call in calls)
        wanted = "AdamW" if is_told else ""
    if isinstance(node, ast.Call):
        wanted = wanted if _options(node) in map(_options, calls) else ""
    names = [getattr(each, "name", "") for each in _meanings(flow, node)]
    is_namesake = (re.fullmatch(rf"torch\..*\.{wanted}|builtins\.object", name) for name in names)
    return constant(node) is None or (bool(names) and all(is_namesake))


def _options(call: ast.Call) -> set[str]:
    return set(map(unparse, [*call.args, *call.keywords]))


def _other_eps(flow: Flow, node: ast.AST, uses: list[Reference]) -> str | None:
    """A norm of the project's own has a default that some call relies on."""
    kinds = (each.node for each in _meanings(flow, node) if isinstance(each, v.Class))
    for start in filter(None, (flow.classes.method(kind, "__init__") for kind in kinds)):
        assert isinstance(start.node, Function)
        eps = [constant(default_of(start.node, p)) for p in start.parameters if "eps" in p.arg]
        relying = [use.call for use in uses if use.call and not argument(use.call, 1, "eps")]
        if relying and eps and isinstance(eps[0], float) and eps[0] != _APEX_EPS:
            where = flow.project.describe(relying[0], node)
            return f"pass `eps={eps[0]}` at {where}, which now gets {_APEX_EPS}"
    return None
