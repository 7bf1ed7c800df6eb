"""Where NumPy's float64 may get into torch. Apex cast it down, and autocast does not."""

import ast
import re
from collections.abc import Sequence

from ..apex.program import Program
from ..python.bindings import assigned_value, reaching, sole_value
from ..python.classes import self_stores
from ..python.flow import Flow, is_self
from ..python.modules import Scope, scope_of
from ..python.syntax import (
    argument,
    arguments,
    call_of,
    constant,
    dotted,
    find,
    last_name,
    parent,
    receiver,
    unique,
    unparse,
)
from .callees import dtype_donor
from .torch_ops import KEEPS_THE_TENSOR, SHAPING

_MAKES_FLOAT64 = re.compile(
    r"numpy\.(zeros|ones|empty|eye|linspace|loadtxt|genfromtxt"
    r"|random\.(rand|randn|random|normal|uniform|standard_normal|random_sample|beta))"
)
_CONVERTS = ("from_numpy", "tensor", "as_tensor")
_VIEWS = SHAPING & KEEPS_THE_TENSOR | {"to"}
_INTEGERS = re.compile(r"torch\.(cuda\.)?(u?int\d*|long|short|byte|bool)(Tensor)?", re.I)
_NARROWS = re.compile(r"\.float\(|float32|float16|FloatTensor|torch\.float\b|\.half\(|\.long\(")


def float64_conversions(program: Program) -> list[ast.Call]:
    return [c for c in program.calls_named(*_CONVERTS) if is_float64_tensor(program, c)]


def float64_sources(program: Program) -> list[ast.Call]:
    """The conversions of such arrays, and the arrays that a data set returns, with no cast."""
    flow = program.flow
    conversions = (call for call in float64_conversions(program) if not _is_cast_at_once(call))
    found = [call for call in conversions if not _narrows(scope_of(call), call)]
    for module in program.modules_with("__getitem__", pattern=r"\b(np|numpy)\."):
        for function in (s for s in module.scopes if s.name == "__getitem__"):
            items = (i for r in function.results for i in getattr(r, "elts", [r]))
            arrays = (array for item in items if (array := _float64_array(flow, item)))
            found += [array for array in arrays if not _narrows(function, array)]
    return found


def may_have_float64_weights(program: Program) -> bool:
    """Any float64 of torch's may be given to a network, but for `count.double()` as an operand."""
    chosen = program.modules_with("float64", "double", "DoubleTensor", pattern=r"torch\.{}\b")
    casts = program.calls_named("double")
    return bool(chosen) or not all(isinstance(parent(call), ast.BinOp) for call in casts)


def is_float64_tensor(program: Program, value: ast.expr) -> bool:
    """Whether all that it may be is made from such an array, and never cast."""
    flow, converted = program.flow, False
    pending: list[ast.AST | None] = [value]
    for each in pending:
        if isinstance(each, ast.Call) and _is_torchs(flow, each, *_CONVERTS):
            given = arguments(each)
            is_typed = any(getattr(parent(x), "arg", None) != "device" for x in given[1:])
            if is_typed or _NARROWS.search(unparse(each)):
                return False
            if not (given and _float64_array(flow, given[0])):
                return False
            converted = True
        elif each and (earlier := _same_dtype_as(program, each)):
            pending += unique(x for x in earlier if x is None or x not in pending)
        else:
            return False
    return converted


def _is_torchs(flow: Flow, call: ast.Call, *names: str) -> bool:
    return last_name(call.func) in names and any(
        name.startswith("torch.") for name in flow.externals(call.func)
    )


def _same_dtype_as(program: Program, node: ast.AST) -> Sequence[ast.AST | None]:
    """One step back. Nothing, or a None, stands for what cannot be followed."""
    flow = program.flow
    if isinstance(getattr(node, "ctx", None), ast.Store):
        return [assigned_value(node)]
    if isinstance(node, ast.Name):
        return reaching(node)
    if isinstance(node, ast.arg) and not program.has_unseen_callers(scope_of(node)):
        return [site.argument(node) for site in flow.calls.callers(scope_of(node))]
    if isinstance(node, ast.Attribute) and is_self(node.value):
        owner = scope_of(node).owner_class
        family = flow.classes.family(owner) if owner else []
        buffers = program.calls_named("register_buffer")
        named = (c for c in buffers if constant(argument(c, 0, "name")) == node.attr)
        given = [argument(c, 1, "tensor") for c in named if scope_of(c).owner_class in family]
        return [*given, *(store for kind in family for store in self_stores(kind, node.attr))]
    if isinstance(node, ast.Call) and _is_torchs(flow, node, "Parameter", "Variable"):
        return node.args[:1]
    if isinstance(node, ast.Call) and (sites := flow.calls.resolved(node)):
        results = [site.callee.results for site in sites]
        return [each for found in results for each in found] if all(results) else []
    return [viewed(node)]


def viewed(node: ast.AST) -> ast.expr | None:
    """`x` in `x[0]`, `x.T`, `x.view(-1)` and `x.to(device)`."""
    if isinstance(node, ast.Call):
        is_cast = dtype_donor(node) or any(_NARROWS.search(unparse(x)) for x in arguments(node))
        tensor = None if is_cast else receiver(node, *_VIEWS)
        return None if tensor is None or dotted(tensor) == "torch" else tensor
    if isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr == "T"):
        return node.value
    return None


def _float64_array(flow: Flow, value: ast.expr) -> ast.Call | None:
    value = sole_value(value)
    if isinstance(value, ast.BinOp):
        return _float64_array(flow, value.left) or _float64_array(flow, value.right)
    if isinstance(value, ast.Subscript):
        return _float64_array(flow, value.value)
    if not isinstance(value, ast.Call) or any(k.arg == "dtype" for k in value.keywords):
        return None
    is_typed = last_name(value.func) in ("zeros", "ones", "empty") and len(value.args) > 1
    is_typed = is_typed and constant(value.args[1]) is not None
    makes = any(map(_MAKES_FLOAT64.fullmatch, flow.externals(value.func)))
    return value if makes and not is_typed else None


def _is_cast_at_once(tensor: ast.Call) -> bool:
    """As in `torch.tensor(mask).to(device).type(torch.uint8)`."""
    method = parent(tensor)
    if not isinstance(method, ast.Attribute) or (call := call_of(method)) is None:
        return False
    dtypes = (
        map(dotted, arguments(call)) if method.attr in ("to", "type") else [f"torch.{method.attr}"]
    )
    is_cast = any(_INTEGERS.fullmatch(dtype or "") for dtype in dtypes)
    return is_cast or (viewed(call) is tensor and _is_cast_at_once(call))


def _narrows(function: Scope, source: ast.Call) -> bool:
    """Whether a later statement of the function casts anything, which may well be this."""
    later = (s for s in find(ast.stmt, *function.body) if s.lineno >= source.lineno)
    return any(_NARROWS.search(unparse(statement)) for statement in later)
