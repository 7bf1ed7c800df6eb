"""Code in the network that raises once autocast picks other dtypes than Apex did."""

import ast
from collections.abc import Iterator

from ... import codes
from ...analysis.dtypes.callees import dtype_donor
from ...analysis.dtypes.precision import Precision
from ...analysis.dtypes.tensors import may_be_a_tensor_index
from ...analysis.dtypes.torch_ops import (
    KEEPS_THE_TENSOR,
    LOWERED_ONLY_BY_AUTOCAST,
    MERGING,
    WIDENED_ON_CUDA,
)
from ...analysis.project.reexports import files_in_use
from ...analysis.python import values as v
from ...analysis.python.bindings import assigned_value, reaching, sole_value
from ...analysis.python.modules import Module, module_of, scope_of, text_of
from ...analysis.python.syntax import (
    argument,
    branches,
    call_of,
    constant,
    dotted,
    find,
    last_name,
    receiver,
    same,
    unique,
    within,
)
from ..context import Context
from .op_differences import is_editable, tensors_among

_HALF_MAX = 65504
_NEWLY_CAST = LOWERED_ONLY_BY_AUTOCAST | {"softmax", "log_softmax", "logsumexp", "gelu"}
"""Apex left these in the dtype of their input; autocast does not."""
_BUFFERS = {"zeros", "empty", "ones", "full", "clone"}
_BUFFERS |= {"zeros_like", "empty_like", "new_zeros", "new_empty"}


def fix_mixed_dtypes(context: Context, precision: Precision) -> None:
    files = model_files(context, "einsum")
    if not context.project.files_with("register_half_function"):
        for module in unique([*files, *context.program.modules_with("einsum")]):
            _limit_masks(context, module)
    if halves_weights := any(i.halves_weights for i in context.setup.initializes):
        _limit_masks_of_another_dtype(context, precision)
        files = unique([*files, *context.program.modules_with("forward", pattern=r"def {}\(")])
    for write, target, value in (each for m in files for each in _strict_writes(context, m)):
        if not is_editable(context, write) or _is_matched(target, value):
            continue
        is_changed = any(_follows_a_new_cast(context, each) for each in (target, value))
        # At O2 all was half precision inside the model, and now only what autocast lowers is.
        has_half = halves_weights and any(map(precision.may_be_half, (target, value)))
        if not (precision.casts.may_be_cast(write) and (is_changed or has_half)):
            continue
        if not _takes_a_number(write, value) or _is_tensor(context, precision, value):
            context.edits.call_method(value, f".to({text_of(target)}.dtype)")
            message = "the value is now cast to the dtype of the tensor that it is written into"
            context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", write, message)
        elif precision.cannot_rule_out_half(value):
            message = f"if this is a tensor, it may now need `.to({text_of(target)}.dtype)`"
            context.plan.note(codes.HALF_OUTPUTS, value, message)


def model_files(context: Context, word: str) -> list[Module]:
    """Those that define the model's classes, and those of its parts that have the word."""
    models = [
        x for i in context.setup.initializes for m in i.models for x in context.flow.values(m)
    ]
    classes = [x.node for x in models if isinstance(x, v.Instance)]
    own = unique(map(module_of, [*classes, context.setup.anchor]))
    project = context.project
    parts = files_in_use(project, map(module_of, classes)).intersection(project.files_with(word))
    return unique([*own, *filter(None, map(project.module, sorted(parts)))])


def is_below_half(fill: ast.expr) -> bool:
    """`-1e9`, which half precision cannot hold."""
    is_negative = isinstance(fill, ast.UnaryOp) and isinstance(fill.op, ast.USub)
    number = constant(fill.operand) if isinstance(fill, ast.UnaryOp) else None
    return is_negative and isinstance(number, int | float) and _HALF_MAX < number < float("inf")


def _limit_masks(context: Context, module: Module) -> None:
    names = ("masked_fill", "masked_fill_")
    for method in (each for name in names for each in module.attributes.get(name, ())):
        call, scores = call_of(method), method.value
        fill = argument(call, 1, "value") if call else None
        if not (fill and is_below_half(fill) and dotted(scores) and is_editable(context, fill)):
            continue
        calls = scope_of(fill).calls
        has_product = any(last_name(each.func) in LOWERED_ONLY_BY_AUTOCAST for each in calls)
        if has_product or _follows_a_new_cast(context, scores):
            _limit(context, fill, scores, f"`{text_of(fill)}` does not fit half precision")


def _limit(context: Context, fill: ast.expr, scores: ast.expr, reason: str) -> None:
    context.edits.replace(fill, "max(", fill, f", torch.finfo({text_of(scores)}.dtype).min)")
    message = f"{reason}, so it is limited to the range of the tensor that it fills"
    context.plan.report(codes.AUTOCAST_HAZARD_FIXED, "native", fill, message)


def _limit_masks_of_another_dtype(context: Context, precision: Precision) -> None:
    """`finfo(x.dtype).min` fitted half scores only while the weights and inputs were half."""
    for call in context.program.calls_named("masked_fill", "masked_fill_"):
        scores, fill = receiver(call), argument(call, 1, "value")
        if scores is None or fill is None or not precision.cannot_rule_out_half(scores):
            continue
        if all(same(sole_value(each), sole_value(scores)) for each in _dtype_owners(fill)):
            continue
        message = "this follows the dtype of weights or inputs, which are now fp32"
        if dotted(scores) and context.project.tree.is_target(module_of(call).path):
            _limit(context, fill, scores, message)
        else:
            message += "; use the dtype of the tensor that it fills, or it may overflow"
            context.plan.note(codes.HALF_OUTPUTS, fill, message)


def _dtype_owners(fill: ast.expr) -> list[ast.expr]:
    """The tensors whose dtype a number is computed from, or chosen by."""
    parts, owners = [fill], []
    for part in parts:
        own = [each.value for each in find(ast.Attribute, part) if each.attr == "dtype"]
        owners += own
        names = (name for name in find(ast.Name, part) if name not in find(ast.Name, *own))
        for binding in (each for name in names for each in reaching(name)):
            tests = [b.test for b, _ in branches(binding) if not within(fill, b)]
            parts += [x for x in (assigned_value(binding), *tests) if x and x not in parts]
    return owners


def _strict_writes(
    context: Context, module: Module
) -> Iterator[tuple[ast.AST, ast.expr, ast.expr]]:
    """`out[mask] = x` and `out.index_add_(0, i, x)` need both in one dtype, unlike a slice."""
    callees = context.passes.callees
    for scope in module.scopes:
        for write in find(ast.Assign, *scope.body):
            item = write.targets[0]
            if isinstance(item, ast.Subscript) and may_be_a_tensor_index(item.slice):
                is_plain = dotted(item.value) and len(write.targets) == 1
                if is_plain and _is_buffer(context, item.value):
                    yield write, item.value, write.value
        for call in scope.calls:
            place = MERGING.get(last_name(call.func).rstrip("_"))
            target = callees.operand_of(call) if place is not None else None
            if target and dotted(like := _made_like(target)) and callees.is_torch_op(call):
                others = [each for each in call.args if each is not target]
                count = 2 if last_name(call.func).startswith("lerp") else 1  # its weight too
                yield from ((call, like, each) for each in tensors_among(others[place:][:count]))


def _takes_a_number(write: ast.AST, value: ast.expr) -> bool:
    """As an index, `scatter` and the weight of `lerp` do."""
    if not isinstance(write, ast.Call):
        return True
    name = last_name(write.func).rstrip("_")
    is_weight = name == "lerp" and value is write.args[-1] and not argument(write, None, "weight")
    return name == "scatter" or is_weight


def _made_like(tensor: ast.expr) -> ast.expr:
    """`x` in `torch.zeros_like(x)` and `x.new_zeros(n)`, or else the tensor itself."""
    if not isinstance(tensor, ast.Call) or last_name(tensor.func) not in _BUFFERS:
        return tensor
    if argument(tensor, None, "dtype"):
        return dtype_donor(tensor) or tensor
    name = last_name(tensor.func)
    like = argument(tensor, 0) if name.endswith("_like") else receiver(tensor, "clone", "new_zeros")
    return like or tensor


def _is_buffer(context: Context, target: ast.expr) -> bool:
    """A tensor that is there to be written into, unlike a list or a dict."""
    made = sole_value(target)
    if isinstance(made, ast.Call) and last_name(made.func) in _BUFFERS:
        return context.passes.callees.is_torch_op(made)
    registrations = filter(None, map(call_of, module_of(target).mentions("register_buffer")))
    names = {f"self.{constant(argument(call, 0, 'name'))}" for call in registrations}
    return dotted(made) in names or context.tensors.is_tensor(made)


def _is_tensor(context: Context, precision: Precision, value: ast.expr) -> bool:
    whole = value.value if isinstance(value, ast.Subscript) else value
    makers = context.flow.makers(context.flow.values(whole))
    is_parameter = bool(makers) and all(each.endswith(".Parameter") for each in makers)
    is_half = precision.may_be_half(value) and not _may_be_a_number(context, value)
    return is_parameter or is_half or context.tensors.is_tensor(value)


def _may_be_a_number(context: Context, value: ast.expr) -> bool:
    """As `fill` is after `fill = x.min() if is_dense else 0`, and `max(x.min(), -1)`."""
    is_choice = isinstance(value, ast.Call) and dotted(value.func) in ("min", "max")
    return is_choice or any(
        isinstance(each, v.Constant) and isinstance(each.node.value, int | float)
        for each in context.flow.values(value)
    )


def _is_matched(target: ast.expr, value: ast.expr) -> bool:
    """The value is a part of the target, or one of the two was given the other's dtype."""
    made, like = sole_value(value), _made_like(sole_value(target))
    donor = dtype_donor(made) if isinstance(made, ast.Call) else None
    source = donor or (value.value if isinstance(value, ast.Subscript) else value)
    return same(source, target) or same(source, like)


def _follows_a_new_cast(context: Context, value: ast.expr) -> bool:
    """Whether it has its dtype from an op that Apex and autocast treat differently."""
    callees, pending = context.passes.callees, [value]
    for node in pending:
        found: list[ast.expr | None] = []
        if isinstance(node, ast.Name):
            found += map(assigned_value, reaching(node))
        elif isinstance(node, ast.BinOp):
            found += [node.left, node.right]
        elif isinstance(node, ast.Subscript):
            found.append(node.value)
        elif isinstance(node, ast.Call):
            name, flow = last_name(node.func), context.flow
            # `F.softmax(x)` ran in fp32 under Apex too, unlike `x.softmax()`.
            is_same = "softmax" in name and any(
                ".nn." in each for each in flow.externals(node.func)
            )
            if (name in _NEWLY_CAST and not is_same) or "torch.nn.GELU" in flow.makers(
                flow.values(node.func)
            ):
                return True
            is_kept = name in KEEPS_THE_TENSOR - WIDENED_ON_CUDA
            found += [callees.operand_of(node)] if is_kept else []
        pending += [each for each in found if each and each not in pending]
    return False
