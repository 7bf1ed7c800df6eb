"""Where a function changes, in place, an object that its caller gave it."""

import ast
from collections.abc import Iterator

from ..dtypes.half_uses import FILLERS, updates_of
from ..dtypes.tensors import Tensors, is_in_place
from ..dtypes.torch_ops import VIEWS
from ..python import values as v
from ..python.bindings import sole_value, uses_of
from ..python.syntax import argument, call_of, constant, find, last_name, parent

_MUTATORS = (FILLERS - {"add"}) | {"pop", "popitem", "clear", "remove", "reverse"}


def first_write(tensors: Tensors, parameter: ast.arg) -> ast.AST | None:
    """Into it, a view of it or an item of it, here or in a function that is given those."""
    aliases: list[ast.AST] = [parameter]
    for alias in aliases:
        if isinstance(alias, ast.arg) and _is_not_floating(tensors, alias):
            continue
        if _is_written(tensors, alias):
            return alias
        aliases += [each for each in _aliases(tensors, alias) if each not in aliases]
    return None


def _is_not_floating(tensors: Tensors, parameter: ast.arg) -> bool:
    literals = (x.node.value for x in tensors.flow.bound(parameter) if isinstance(x, v.Constant))
    return any(each is not None for each in literals) or tensors.holds_indices(parameter)


def _is_written(tensors: Tensors, alias: ast.AST) -> bool:
    above = parent(alias)
    if isinstance(above, ast.AugAssign):
        return above.value is not alias
    if isinstance(above, ast.Subscript):
        return above.value is alias and not isinstance(above.ctx, ast.Load)
    if isinstance(above, ast.Attribute):
        return bool(call_of(above)) and (is_in_place(above.attr) or above.attr in _MUTATORS)
    if isinstance(above, ast.Call) and above.args[:1] == [alias]:
        options = (above, *tensors.passes.callees.layers_at(above, 0))
        is_torchs = bool(tensors.flow.externals(above.func)) and is_in_place(last_name(above.func))
        return is_torchs or any(constant(argument(c, None, "inplace")) is True for c in options)
    return isinstance(above, ast.keyword) and above.arg == "out"


def _aliases(tensors: Tensors, node: ast.AST) -> Iterator[ast.AST]:
    above = parent(node)
    is_stored = isinstance(getattr(node, "ctx", None), ast.Store)
    if isinstance(node, ast.arg) or (is_stored and isinstance(node, ast.Name)):
        yield from (*uses_of(node), *updates_of(node))
    elif is_stored:
        yield from getattr(node, "elts", ())
    elif isinstance(above, ast.Assign):
        yield from above.targets
    elif isinstance(above, ast.For):
        yield above.target
    elif isinstance(above, ast.Subscript) and above.value is node:
        is_copy = find(ast.Compare, sole_value(above.slice)) or tensors.is_tensor(above.slice)
        yield from () if is_copy else [above]
    elif isinstance(above, ast.Attribute) and above.attr in VIEWS:
        yield call_of(above) or above
    elif isinstance(call := parent(above) if isinstance(above, ast.keyword) else above, ast.Call):
        for site in tensors.flow.calls.resolved(call):
            yield from (each for each in site.callee.parameters if site.argument(each) is node)
