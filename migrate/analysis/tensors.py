"""Whether an expression is a floating tensor, which is all that `.float()` is safe on."""

import ast
import functools
import re

from .apex_names import INITIALIZE
from .bindings import assigned_value, reaching, sole_value, source_of, uses_of
from .passes import Kind, Passes
from .syntax import (
    Comprehension,
    arguments,
    call_of,
    constant,
    exclusive,
    last_name,
    parent,
    receiver,
    start,
    statement_of,
    targets_in,
)
from .torch_ops import FLOATING, LOSSES, LOWERED, NOT_HALF, RANKING, RETURNS_TUPLE, SHAPING

_INTEGER_NAME = re.compile(
    r"(^|_)(ids?|idxs?|inds?|ind(ex|ices)|lens?|lengths?|sizes?|labels?|tokens?|tags?|counts?"
    r"|correct|classes|targets?|gts?|n|num|hyps?)($|_)",
    re.I,
)
_DECODES = re.compile(r"^generate$|(beam|greedy)_?(search|decode)|viterbi|^argmax$")
_CONTAINER_METHODS = frozenset({"values", "items", "get", "pop", "split", "chunk", "unbind"})
_MAX_DEPTH = 12
_MAX_USE_DEPTH = 10
_MAX_CALL_DEPTH = 3


def has_integer_name(node: ast.AST) -> bool:
    name = last_name(node)
    return bool(_INTEGER_NAME.search(name)) and not re.search(
        r"logit|score|prob|emb|feat|soft", name
    )


class Tensors:
    def __init__(self, passes: Passes, minds_none: bool = True) -> None:
        self.passes = passes
        self.minds_none = minds_none
        self.flow = passes.flow
        # Without these, functions that dispatch to one another take exponential time.
        self.is_floating = functools.cache(self._is_floating)
        self.is_used_as_floating = functools.cache(self._is_used_as_floating)

    @functools.cached_property
    def unless_none(self) -> "Tensors":
        """For a value whose use shows that it is not None."""
        return Tensors(self.passes, minds_none=False)

    def _is_floating(self, node: ast.expr, index: int | None = None, depth: int = 0) -> bool | None:
        """Judged by how it was made; None if that does not show. `index` picks from a tuple."""
        if depth > _MAX_DEPTH or (constant(node) is None and not self.minds_none):
            return None
        if isinstance(node, ast.Tuple | ast.List) and index is not None:
            return (
                self.is_floating(node.elts[index], None, depth + 1)
                if index < len(node.elts)
                else None
            )
        if isinstance(
            node, ast.Tuple | ast.List | ast.Dict | ast.Compare | ast.Constant | Comprehension
        ):
            return False if index is None else None
        if isinstance(node, ast.Name):
            return _agreed([self._bound(binding, index, depth + 1) for binding in reaching(node)])
        if isinstance(node, ast.BinOp) and index is None:
            sides = [self.is_floating(side, None, depth + 1) for side in (node.left, node.right)]
            return True if True in sides else None
        if isinstance(node, ast.Subscript) and index is None:
            key = constant(node.slice)
            if self.is_floating(node.value, None, depth + 1):
                return True
            return self.is_floating(node.value, key, depth + 1) if isinstance(key, int) else None
        return self._called(node, index, depth + 1) if isinstance(node, ast.Call) else None

    def may_generate(self, call: ast.Call, depth: int = 0) -> bool:
        """Whether it is a decoding method such as `generate`, or may return what one returned."""
        sites = self.flow.calls.resolved(call)
        if not sites:
            return bool(_DECODES.search(last_name(call.func)))
        results = (sole_value(result) for site in sites for result in site.callee.results)
        return depth < _MAX_CALL_DEPTH and any(
            isinstance(made, ast.Call) and self.may_generate(made, depth + 1) for made in results
        )

    def _bound(self, binding: ast.AST, index: int | None, depth: int) -> bool | None:
        if (value := assigned_value(binding)) is not None:
            return self.is_floating(value, index, depth)
        above = parent(binding)
        if isinstance(above, ast.Tuple) and isinstance(parent(above), ast.Assign) and index is None:
            source = source_of(above)
            position = next(i for i, target in enumerate(above.elts) if target is binding)
            return self.is_floating(source, position, depth) if source else None
        return False if isinstance(binding, ast.arg) and _INTEGER_NAME.search(binding.arg) else None

    def _called(self, call: ast.Call, index: int | None, depth: int) -> bool | None:
        name = last_name(call.func)
        if sites := self.flow.calls.resolved(call):
            results = [result for site in sites for result in site.callee.results]
            return _agreed([self.is_floating(result, index, depth) for result in results])
        if name in RANKING and index is not None:
            return False if index == 1 else None
        if index is not None:
            return self.passes.is_backward(call) or None
        makers = [m for m in self.flow.makers(self.flow.values(call.func)) if m != INITIALIZE]
        if makers and all(_returns_one_tensor(maker) for maker in makers):
            return True
        if not self.passes.is_torch_op(call):
            return None
        if name in FLOATING or name == "float":
            return True
        if name in NOT_HALF:
            return False
        operand = operand_of(self.passes, call)
        if name in SHAPING - _CONTAINER_METHODS and operand is not None:
            first = (
                operand.elts[0]
                if isinstance(operand, ast.List | ast.Tuple) and operand.elts
                else operand
            )
            return self.is_floating(first, None, depth) or None
        return None

    def _is_used_as_floating(self, node: ast.AST, depth: int = 0) -> bool:
        """Judged by what is done with an expression, or with the name that a binding makes."""
        if depth > _MAX_USE_DEPTH:
            return False
        if isinstance(node, ast.arg) or isinstance(getattr(node, "ctx", None), ast.Store):
            uses = uses_of(node)
            if any(last_name(getattr(parent(use), "func", use)) == "isinstance" for use in uses):
                return False
            # A use that another assignment also reaches may only ever see that one's value.
            own = [
                use
                for use in uses
                if not any(
                    start(other) > start(node) and not exclusive(other, node)
                    for other in reaching(use)
                )
            ]
            return any(self.is_used_as_floating(use, depth + 1) for use in own)
        above = parent(node)
        if isinstance(above, ast.Assign):
            return isinstance(above.targets[0], ast.Name) and self.is_used_as_floating(
                above.targets[0], depth
            )
        if isinstance(above, ast.BinOp):
            return isinstance(above.op, ast.Sub | ast.Div | ast.MatMult | ast.Pow)
        if isinstance(above, ast.Attribute):
            if above.attr in FLOATING | RANKING | {"argmax", "backward"}:
                return True
            passes_on = above.attr in (SHAPING | {"cpu"}) - _CONTAINER_METHODS
            return passes_on and self.is_used_as_floating(call_of(above) or above, depth + 1)
        joined = parent(above) if isinstance(above, ast.Tuple | ast.List) else None
        if isinstance(joined, ast.Call) and last_name(joined.func) in ("cat", "stack"):
            return self.is_used_as_floating(joined, depth + 1)
        if isinstance(above, ast.Subscript) and isinstance(above.slice, ast.Tuple):
            return above.value is node and self.is_used_as_floating(above, depth + 1)
        call = parent(above) if isinstance(above, ast.keyword) else above
        return isinstance(call, ast.Call) and self._is_floating_argument(node, call, depth)

    def _is_floating_argument(self, node: ast.AST, call: ast.Call, depth: int) -> bool:
        if sites := self.flow.calls.resolved(call):
            return all(
                any(
                    self.is_used_as_floating(p, depth + 1)
                    for p in site.callee.parameters
                    if site.argument(p) is node
                )
                for site in sites
            )
        if last_name(call.func) in LOWERED and self.passes.is_torch_op(call):
            return True
        layers = self.flow.makers(self.flow.values(call.func))
        if layers and all(
            re.fullmatch(r"torch\.nn\.(Linear|Conv\dd|CosineSimilarity|\w*Softmax|Sigmoid)", name)
            for name in layers
        ):
            return True
        if arguments(call)[:1] != [node]:
            return False
        if last_name(call.func) in ("chunk", "split") and self.flow.externals(call.func):
            pieces = targets_in(statement_of(call))
            return any(self.is_used_as_floating(piece, depth + 1) for piece in pieces)
        if self.passes.kind(call) is Kind.CRITERION:
            return is_torch_loss(self.passes, call)
        is_function = bool(self.flow.externals(call.func)) and self.passes.is_torch_op(call)
        return is_function and last_name(call.func) in FLOATING | RANKING | {"argmax"}


def is_torch_loss(passes: Passes, call: ast.Call) -> bool:
    """One of torch's own losses, which autocast computes in fp32."""
    makers = passes.flow.makers(passes.flow.values(call.func))
    if makers and not passes.flow.calls.resolved(call):
        return all(maker.startswith("torch.nn.") and maker.endswith("Loss") for maker in makers)
    return last_name(call.func) in LOSSES and passes.is_torch_op(call)


def operand_of(passes: Passes, call: ast.Call) -> ast.expr | None:
    """`x` in both `torch.op(x, ...)` and `x.op(...)`."""
    if passes.flow.externals(call.func):
        return next(iter(arguments(call)), None)
    return receiver(call)


def _returns_one_tensor(maker: str) -> bool:
    if re.match(r"torchvision\.models\.(resn|vgg|densenet|mobilenet|alexnet|efficientnet)", maker):
        return True
    name = maker.rpartition(".")[2]
    is_layer = maker.startswith("torch.nn.") and name[:1].isupper()
    return (
        is_layer and name not in RETURNS_TUPLE and not name.endswith(("Parallel", "List", "Dict"))
    )


def _agreed(verdicts: list[bool | None]) -> bool | None:
    if verdicts and all(verdicts):
        return True
    return False if False in verdicts else None
