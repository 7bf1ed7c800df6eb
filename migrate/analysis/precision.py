"""Which values may be in half precision because a forward pass made them."""

import ast
from collections.abc import Callable, Iterable, Iterator

from .bindings import as_read, assigned_value, fillings, reaching, source_of
from .flow import is_self
from .modules import scope_of
from .passes import Kind, Passes
from .syntax import Comprehension, arguments, constant, last_name, parent, receiver, unique
from .tensors import Tensors, has_integer_name, operand_of
from .torch_ops import LOSSES, LOWERED, NOT_HALF, RANKING, WIDENED_ON_CUDA

_COLLECTING = frozenset({"list", "tuple", "zip", "enumerate", "sum", "dict", "reversed", "sorted"})


class Precision:
    def __init__(
        self, passes: Passes, cuda_rules: bool, widened: frozenset[ast.AST] = frozenset()
    ) -> None:
        """`widened` holds the calls and targets that get a `.float()`."""
        self.passes = passes
        self.tensors = Tensors(passes)
        self.cuda_rules = cuda_rules
        self.widened = widened
        self.counts: Callable[[ast.Call], bool] = lambda call: True
        """Which callers to ask about a function's parameters."""

    def given(self, widened: Iterable[ast.AST], counts: Callable[[ast.Call], bool]) -> "Precision":
        narrowed = Precision(self.passes, self.cuda_rules, self.widened.union(widened))
        narrowed.counts = counts
        return narrowed

    def may_be_half(self, node: ast.AST, index: int | None = None) -> bool:
        """Also true of a container with such a tensor in it. `index` picks from a tuple."""
        return bool(self.passes.flow.solver.ask(self._half, node, index))

    def _half(self, node: ast.AST, index: int | None) -> Iterator[bool]:
        # Losses come out of torch's loss functions, in fp32.
        if not (
            node in self.widened or has_integer_name(node) or "loss" in last_name(node).lower()
        ):
            sources = list(self._sources(node, index))
            # Every source is asked, so that the solver knows what this answer depends on.
            verdicts = [source is True or self.may_be_half(*source) for source in sources if source]
            yield from [True] * any(verdicts)

    def _sources(
        self, node: ast.AST, index: int | None
    ) -> Iterator[bool | tuple[ast.AST, int | None]]:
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
            yield from (
                (e, None) for e in (node.elts if index is None else node.elts[index : index + 1])
            )
        elif isinstance(node, ast.Dict):
            yield from ((value, None) for value in node.values)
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

    def _assigned(
        self, target: ast.Name | ast.Attribute, index: int | None
    ) -> Iterator[tuple[ast.AST, int | None]]:
        above, source = parent(target), source_of(target)
        if source is None:
            return
        if assigned_value(target) is not None:
            yield source, index
        elif isinstance(above, ast.Tuple) and isinstance(parent(above), ast.Assign):
            yield source, above.elts.index(target)
        elif (
            isinstance(above, ast.Tuple)
            and isinstance(source, ast.Call)
            and last_name(source.func) == "zip"
        ):
            position = above.elts.index(target)
            yield from ((zipped, None) for zipped in source.args[position : position + 1])
        else:
            yield source, None
            if isinstance(above, ast.AugAssign) and isinstance(target, ast.Name):
                yield as_read(target), None

    def _attribute(
        self, node: ast.Attribute, index: int | None
    ) -> Iterator[tuple[ast.AST, int | None]]:
        if not is_self(node.value):
            yield from [(node.value, None)] * (node.attr not in NOT_HALF)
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

    def _called(
        self, call: ast.Call, index: int | None
    ) -> Iterator[bool | tuple[ast.AST, int | None]]:
        name, kind = last_name(call.func), self.passes.kind(call)
        sites = [s for s in self.passes.flow.calls.callees(call) if self.passes.activity.enters(s)]
        if kind in (Kind.MODEL, Kind.NETWORK):
            yield index is None or self.tensors.is_floating(call, index) is not False
        elif kind is Kind.CRITERION:
            return
        elif sites:
            yield from ((result, index) for site in sites for result in site.callee.results)
        elif name in _COLLECTING and receiver(call) is None:
            yield from ((given, None) for given in arguments(call))
        elif self.passes.is_torch_op(call):
            if name in NOT_HALF | LOSSES | {"cpu"} or (name in RANKING and index == 1):
                return
            if name in WIDENED_ON_CUDA and self.cuda_rules:
                return
            operands = arguments(call) if name in LOWERED | {"grad", "where"} else []
            yield from ((x, None) for x in (operand_of(self.passes, call), *operands) if x)
