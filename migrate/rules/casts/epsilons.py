"""O1 ran `gelu` and area interpolation in fp32. In half precision an epsilon vanishes from them."""

import ast
from collections.abc import Iterator

from ...analysis.dtypes.half_uses import HalfUses, Need, Step
from ...analysis.forward.coverage import Coverage
from ...analysis.python import values as v
from ...analysis.python.syntax import argument, arguments, constant, last_name, parent
from ..context import Context
from .op_differences import is_changed
from .widening import Widener

_SMALLEST_NORMAL_HALF = 2.0**-14


def widen_before_epsilons(context: Context, widener: Widener, coverage: Coverage) -> None:
    uses = _Epsilons(context.tensors, context.program, context.options.dtype, lambda node: False)
    for call, is_alone in _left_in_half(context):
        if is_changed(context, coverage, call) and uses.meet_one(call):
            if not is_alone:
                widener.note(call, "its `GELU` is inside a `Sequential`; an epsilon vanishes in it")
            elif widener.precision.cannot_rule_out_half(call.args[0]):
                widener.widen(call.args[0], is_tensor=True)


def _left_in_half(context: Context) -> Iterator[tuple[ast.Call, bool]]:
    """Each with whether it is the op alone, and not several layers that end in it."""
    flow, program = context.flow, context.program
    for call in program.calls_named("gelu", "interpolate"):
        is_kept = last_name(call.func) == "gelu" or constant(argument(call, 3, "mode")) == "area"
        if is_kept and call.args and any(n.startswith("torch.") for n in flow.externals(call.func)):
            yield call, True
    for module in program.modules_with("GELU", pattern=r"nn\.{}\b"):
        for call in (c for scope in module.scopes for c in scope.calls if len(c.args) == 1):
            layers = [] if flow.externals(call.func) else context.passes.callees.layers_at(call, -1)
            if any("torch.nn.GELU" in flow.externals(layer.func) for layer in layers):
                yield call, all(last_name(layer.func) != "Sequential" for layer in layers)


class _Epsilons(HalfUses):
    """Follows a value through the ops that keep its dtype, to a number too small for it."""

    def meet_one(self, value: ast.expr) -> bool:
        return Need.SMALL_NUMBERS in self._solver.ask(self._needs, value, None, False)

    def _used(self, node: ast.AST, index: int | None, was_fp32: bool) -> Iterator[Step]:
        if any(map(self._is_tiny, _added_or_limits(node))):
            yield Need.SMALL_NUMBERS
        yield from super()._used(node, index, was_fp32)

    def _is_tiny(self, number: ast.expr) -> bool:
        values = (x.node.value for x in self.flow.values(number) if isinstance(x, v.Constant))
        return any(isinstance(x, float) and 0 < x < _SMALLEST_NORMAL_HALF for x in values)


def _added_or_limits(tensor: ast.AST) -> list[ast.expr]:
    above = parent(tensor)
    if isinstance(above, ast.BinOp | ast.AugAssign) and isinstance(above.op, ast.Add | ast.Sub):
        return [above.left, above.right] if isinstance(above, ast.BinOp) else [above.value]
    call = parent(above) if isinstance(above, ast.Attribute) else above
    if isinstance(call, ast.Call) and last_name(call.func).startswith(("clamp", "clip", "add")):
        return arguments(call)
    return []
