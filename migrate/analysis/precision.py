"""Which values may be in half precision because a forward pass made them."""

import ast
import enum
import functools
import re
from collections.abc import Callable, Iterable, Iterator

from .bindings import as_read, assigned_value, fillings, reaching, sole_value, source_of
from .flow import is_self
from .modules import scope_of
from .passes import Kind
from .syntax import Comprehension, arguments, constant, last_name, parent, receiver, unique
from .tensors import Tensors, has_integer_name, operand_of
from .torch_ops import FLOATING, LOSSES, LOWERED, NOT_HALF, RANKING, WIDENED_ON_CUDA

_COLLECTING = frozenset(
    {"list", "tuple", "zip", "enumerate", "sum", "dict", "reversed", "sorted", "map"}
)
_FLOATING_NAME = re.compile(
    r"logit|score|prob|feat|emb|hidden|att(n|ention)|box|mel_|align|_gen$|heatmap"
    r"|audio|dense|vector|represent|latent|detections",
    re.I,
)


def has_floating_name(node: ast.AST) -> bool:
    return bool(_FLOATING_NAME.search(last_name(node)))


class Half(enum.Enum):
    """How much is known about a value that may be in half precision."""

    OUTPUT = "what a network returned: a floating tensor, or a container of tensors"
    PART = "an item of such a container, which may well hold integers"
    FLOATING = "a floating tensor, or a container of those"
    TOKENS = "what a network returned that generates token ids on some paths"
    OPAQUE = "what some method of a network returned, which may be no tensor at all"


Source = Half | tuple[ast.AST, int | None]
"""A verdict, or an expression to ask and the place in its tuple."""


class Precision:
    def __init__(
        self,
        tensors: Tensors,
        cuda_rules: bool,
        widened: Iterable[ast.AST] = (),
        counts: Callable[[ast.Call], bool] = lambda call: True,
    ) -> None:
        """`widened` get a `.float()`. `counts` picks the callers to ask about a parameter."""
        self.passes = tensors.passes
        self.tensors = tensors
        self.cuda_rules = cuda_rules
        self.widened = frozenset(widened)
        self.counts = counts

    def given(self, widened: Iterable[ast.AST], counts: Callable[[ast.Call], bool]) -> "Precision":
        return Precision(self.tensors, self.cuda_rules, self.widened.union(widened), counts)

    @functools.cached_property
    def _for_every_caller(self) -> "Precision":
        return Precision(self.tensors, self.cuda_rules, self.widened)

    def may_be_half(self, node: ast.AST) -> bool:
        return bool(self.verdicts(node))

    def is_surely_floating(self, node: ast.AST) -> bool:
        return set(self.verdicts(node)) <= {Half.OUTPUT, Half.FLOATING}

    def verdicts(self, node: ast.AST, index: int | None = None) -> tuple[Half, ...]:
        return self.passes.flow.solver.ask(self._verdicts, node, index)

    def _verdicts(self, node: ast.AST, index: int | None) -> Iterator[Half]:
        name = node.arg if isinstance(node, ast.arg) else last_name(node)
        # Losses come out of torch's loss functions, in fp32.
        is_loss = "loss" in name.lower() and not _is_alias(node)
        if node in self.widened or has_integer_name(node) or is_loss:
            return
        computed = isinstance(node, ast.Call) and last_name(node.func) in FLOATING
        for source in self._sources(node, index):
            for verdict in [source] if isinstance(source, Half) else self.verdicts(*source):
                if verdict is Half.TOKENS and computed:
                    verdict = Half.FLOATING
                if verdict is Half.OUTPUT and _takes_apart(node):
                    verdict = Half.PART
                floating = computed or (index is None and _FLOATING_NAME.search(name))
                yield Half.FLOATING if floating and verdict is Half.PART else verdict

    def _sources(self, node: ast.AST, index: int | None) -> Iterator[Source]:
        if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Store):
            yield from self._assigned(node, index)
        elif isinstance(node, ast.Name):
            yield from ((binding, index) for binding in reaching(node))
            yield from ((added, None) for added in fillings(node, scope_of(node)))
        elif isinstance(node, ast.arg):
            sites = self.passes.activity.callers(scope_of(node))
            given = (site.argument(node) for site in sites if self.counts(site.call))
            yield from ((argument, index) for argument in given if argument)
        elif isinstance(node, ast.Attribute):
            yield from self._attribute(node, index)
        elif isinstance(node, ast.Subscript):
            key = constant(node.slice)
            yield node.value, key if isinstance(key, int) and key >= 0 else None
        elif isinstance(node, ast.Tuple | ast.List):
            items = node.elts if index is None else node.elts[index : index + 1]
            yield from ((item, None) for item in items)
            # Whoever takes such a container apart later may get one of the other items.
            if index is None and {bool(self.verdicts(item)) for item in items} == {True, False}:
                yield Half.PART
        elif isinstance(node, ast.Dict):
            yield from (Half.PART for value in node.values if self.verdicts(value))
        elif isinstance(node, Comprehension):
            yield node.value if isinstance(node, ast.DictComp) else node.elt, None
        elif isinstance(node, ast.IfExp):
            yield from ((node.body, index), (node.orelse, index))
        elif isinstance(node, ast.BinOp) and not (isinstance(node.op, ast.Pow) and self.cuda_rules):
            yield from ((node.left, None), (node.right, None))
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
            yield node.operand, None
        elif isinstance(node, ast.Starred):
            yield node.value, None
        elif isinstance(node, ast.Call):
            yield from self._called(node, index)

    def _assigned(self, target: ast.Name | ast.Attribute, index: int | None) -> Iterator[Source]:
        above, source = parent(target), source_of(target)
        if source is None:
            return
        zipped = (
            source.args if isinstance(source, ast.Call) and last_name(source.func) == "zip" else []
        )
        if assigned_value(target) is not None:
            yield source, index
        elif isinstance(above, ast.Tuple) and isinstance(parent(above), ast.Assign):
            yield source, above.elts.index(target)
        elif isinstance(above, ast.Tuple) and zipped:
            position = above.elts.index(target)
            yield from ((each, None) for each in zipped[position : position + 1])
        else:
            yield source, None
            if isinstance(above, ast.AugAssign) and isinstance(target, ast.Name):
                yield as_read(target), None

    def _attribute(self, node: ast.Attribute, index: int | None) -> Iterator[Source]:
        if not is_self(node.value):
            if node.attr not in NOT_HALF:
                yield node.value, None
            return
        activity = self.passes.activity
        for module in unique(scope.module for scope in activity.scopes):
            for target in module.attributes.get(node.attr, ()):
                related = isinstance(target.ctx, ast.Store) and self._same_object(node, target)
                if related and activity.covers(target):
                    yield target, index
        yield from ((added, None) for added in fillings(node) if activity.covers(added))

    def _same_object(self, first: ast.Attribute, second: ast.Attribute) -> bool:
        flow = self.passes.flow
        others = flow.values(second.value)
        return any(flow.classes.may_share_instance(x, others) for x in flow.values(first.value))

    def _called(self, call: ast.Call, index: int | None) -> Iterator[Source]:
        name, kind = last_name(call.func), self.passes.kind(call)
        sites = [s for s in self.passes.flow.calls.callees(call) if self.passes.activity.enters(s)]
        if kind in (Kind.MODEL, Kind.NETWORK):
            floating = self.tensors.unless_none.is_floating(call, index)
            if floating:
                yield Half.FLOATING
            elif self.tensors.may_generate(call):
                yield Half.TOKENS
            elif self.passes.is_unknown_method(call):
                yield Half.OPAQUE
            else:
                yield Half.OUTPUT if index is None and floating is None else Half.PART
        elif kind is Kind.CRITERION:
            return
        elif sites:
            # What such a call returns depends on its own arguments, whichever callers count.
            asked = self if self.counts(call) else self._for_every_caller
            for result in (result for site in sites for result in site.callee.results):
                yield from asked.verdicts(result, index)
            for pause in (pause for site in sites for pause in site.callee.yields):
                yield from asked.verdicts(pause.value) if pause.value else ()
        elif name in _COLLECTING and receiver(call) is None:
            yield from ((given, None) for given in arguments(call))
        elif any(n.startswith("einops.") for n in self.passes.flow.externals(call.func)):
            yield from ((given, None) for given in call.args[:1])
        elif (like := _dtype_donor(call)) is not None:
            if self.verdicts(like):
                yield Half.FLOATING
        elif self.passes.is_torch_op(call):
            yield from self._computed(call, index)

    def _computed(self, call: ast.Call, index: int | None) -> Iterator[Source]:
        """By one of torch's own functions or methods."""
        name = last_name(call.func)
        if name in NOT_HALF | LOSSES | {"cpu"} or (name in RANKING and index == 1):
            return
        if name in WIDENED_ON_CUDA and self.cuda_rules:
            return
        if not self.passes.is_backward(call):
            operands = arguments(call) if name in LOWERED | {"where"} else []
            yield from ((x, None) for x in (operand_of(self.passes, call), *operands) if x)
        elif any(map(self.verdicts, arguments(call))):
            yield Half.FLOATING


def _dtype_donor(call: ast.Call) -> ast.expr | None:
    """`x` in `y.type_as(x)`, `y.to(x.dtype)` and `torch.zeros(n, dtype=x.dtype)`."""
    for given in arguments(call):
        if isinstance(given, ast.Attribute) and given.attr == "dtype":
            return given.value
    return call.args[0] if receiver(call, "type_as") and call.args else None


def _is_alias(node: ast.AST) -> bool:
    """`logits_for_loss = logits` is no loss. A name that is read is judged where it is bound."""
    return isinstance(node, ast.Name) and (
        isinstance(node.ctx, ast.Load) or isinstance(assigned_value(node), ast.Name)
    )


def _takes_apart(node: ast.AST) -> bool:
    """Whether the node is an item of its source, were that a tuple, a dict or an object."""
    if isinstance(node, ast.Subscript):
        is_collected = isinstance(sole_value(node.value), ast.ListComp)
        return not isinstance(node.slice, ast.Tuple) and not is_collected
    if isinstance(node, ast.Attribute):
        return (
            node.attr not in ("data", "T")
            and isinstance(node.ctx, ast.Load)
            and not is_self(node.value)
        )
    return (
        isinstance(node, ast.Name)
        and isinstance(node.ctx, ast.Store)
        and assigned_value(node) is None
        and not isinstance(parent(node), ast.AugAssign)
    )
