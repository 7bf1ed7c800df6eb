"""Tells an input that asks for its gradient from a weight. Apex left the first kind scaled."""

import ast
import re

from .bindings import assigned_value, fillings, reaching, sole_value, source_of
from .modules import scope_of
from .setups import Setup
from .syntax import ancestors, find, last_name, statement_of, unparse

_MAKES_AN_INPUT = re.compile(
    r"(^|_)(zeros|rand(n|om|int)?|Variable|uniform|requires_grad|clone|detach|empty|ones|tensor)(_|$)"
)
_WEIGHTS = ("weight", "bias", "params")
_MAX_CALLER_DEPTH = 2


def is_input(setup: Setup, tensor: ast.expr, depth: int = 0) -> bool:
    if not isinstance(tensor, ast.Name) or depth > _MAX_CALLER_DEPTH:
        return False
    for binding in reaching(tensor):
        value = assigned_value(binding)
        if value is not None and _is_made_as_input(value):
            return "Parameter" not in unparse(value) and not _is_optimized(setup, tensor)
        if isinstance(binding, ast.arg):
            sites = setup.flow.calls.callers(scope_of(binding))
            given = filter(None, (site.argument(binding) for site in sites))
            if any(is_input(setup, each, depth + 1) for each in given):
                return True
    return _asks_for_its_gradient(tensor)


def _is_made_as_input(value: ast.expr) -> bool:
    words = [last_name(call.func) for call in find(ast.Call, value)]
    words += [keyword.arg or "" for keyword in find(ast.keyword, value)]
    return last_name(value) not in _WEIGHTS and any(map(_MAKES_AN_INPUT.search, words))


def _asks_for_its_gradient(tensor: ast.Name) -> bool:
    loops = (above for above in ancestors(tensor) if isinstance(above, ast.For))
    if any("param" in unparse(loop.iter) for loop in loops) or _is_from_a_module(tensor):
        return False
    scope = scope_of(tensor)
    statements = (statement_of(n) for n in scope.module.names[tensor.id] if scope_of(n) is scope)
    asks = re.compile(
        rf"\b{tensor.id}\.(requires_grad = True|requires_grad_\((True)?\)|retain_grad\()"
    )
    return any(
        not isinstance(statement, ast.For | ast.If | ast.With) and asks.search(unparse(statement))
        for statement in statements
    )


def _is_from_a_module(tensor: ast.Name) -> bool:
    """A weight also gets `requires_grad = True`, when it is unfrozen."""
    sources = (sole_value(source) for source in map(source_of, reaching(tensor)) if source)
    return any(
        last_name(source) in _WEIGHTS
        or any(last_name(call.func).endswith("parameters") for call in find(ast.Call, source))
        for source in sources
    )


def _is_optimized(setup: Setup, tensor: ast.Name) -> bool:
    """Whether an optimizer was given it, perhaps in a list of groups built beforehand."""
    calls = [call for each in setup.own_optimizers for call in setup.optimizers.constructions(each)]
    names = find(ast.Name, *calls)
    for name in names:
        made = [assigned_value(binding) for binding in reaching(name)]
        lists = [x for x in made if isinstance(x, ast.List | ast.Dict | ast.Tuple | ast.BinOp)]
        held = find(ast.Name, *lists, *(fillings(name) if lists else ()))
        names += [other for other in held if other not in names]
    return any(name.id == tensor.id for name in names)
