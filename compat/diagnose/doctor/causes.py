"""Says why an op made an inf or a NaN from the values that it was given."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import events
from .calls import Call
from .values import HALF, Scaling, dtype_name, extremes, is_finite, value_of

_MASK_SIZE = 1e4  # Values below minus this stand for "never".
_LOGARITHMS = {"log", "log2", "log10", "log1p", "xlogy", "logit"}
_DIVISIONS = {"div", "reciprocal", "rsqrt", "addcdiv", "true_divide"}
_ROOTS = {"sqrt", "rsqrt", "pow", "acos", "asin", "acosh", "atanh", *_LOGARITHMS}
_FILLS = {"full", "full_like", "new_full", "fill", "masked_fill", "scalar_tensor", "where"}
# Below this many elements a channel, batchnorm's second derivative overflows no sooner than others.
_LARGE_BATCHNORM = 4096


@dataclass(frozen=True)
class Cause:
    text: str
    fix: str
    culprit: Tensor | None = None
    is_overflow: bool = False  # which a lower loss scale can cure
    is_mask: bool = False
    is_intended: bool = False
    is_always_a_fault: bool = False  # even if a later op hides it


def explain(
    call: Call, arguments: dict[str, Any], inputs: list[Tensor], result: Tensor, after_mask: bool
) -> Cause:
    floating = [each for each in inputs if each.is_floating_point()]
    intact = [each for each in floating if all(each is not used for used, _ in call.written)]
    has_nan = bool(result.isnan().any())
    given = next((each for each in intact if not is_finite(each)), None)
    if after_mask or (given is not None and has_nan and _is_minus_infinity(given)):
        return _spoilt_mask(call, given)
    if not has_nan and any(math.isinf(each) for each in call.scalars()):
        return _constant_infinity()
    if given is not None:
        return _from_outside(given)
    return (
        _in_optimizer(call, result)
        or _in_batchnorm(call, result)
        or (None if has_nan else _mask_out_of_range(call, floating, result))
        or _outside_the_domain(call, arguments, intact, result)
        or _overflow(call, intact or floating, result, has_nan)
    )


def _is_minus_infinity(tensor: Tensor) -> bool:
    return not bool((tensor.isnan() | tensor.isposinf()).any())


def _constant_infinity() -> Cause:
    return Cause(
        "The code writes an infinite constant here.",
        "Keep it out of the loss, or use a finite value such as `torch.finfo(dtype).min`.",
        is_mask=True,
        is_intended=True,
    )


def _spoilt_mask(call: Call, mask: Tensor | None) -> Cause:
    if "softmax" in call.op.family or "attention" in call.op.family:
        text = "A row is masked with -inf in every position, so softmax divides 0 by 0."
    else:
        text = "An infinite mask value is multiplied by 0 or meets another infinity."
    fix = "Mask with `torch.finfo(x.dtype).min`, or leave out the rows that are masked whole."
    return Cause(text, fix, mask)


def _from_outside(given: Tensor) -> Cause:
    if not bool(given.isnan().any()):
        return Cause(**{**vars(_constant_infinity()), "text": _CAME_IN, "fix": _CHECK_THE_DATA})
    return Cause(_CAME_IN, _CHECK_THE_DATA, given, is_mask=True)


_CAME_IN = (
    "An operand was not finite already. No op made it so: it was loaded, or never initialised."
)
_CHECK_THE_DATA = "Check the data or checkpoint that it came from."


def _in_optimizer(call: Call, result: Tensor) -> Cause | None:
    step = events.current_step()
    if step is None or result.dtype != torch.float16 or call.node is not None:
        return None
    if call.op.family not in _DIVISIONS and "adam" not in call.op.family:
        return None
    name = type(step.optimizer).__name__
    eps = min(group.get("eps", 1.0) for group in step.optimizer.param_groups)
    if not isinstance(eps, float) or torch.tensor(eps, dtype=torch.float16) != 0:
        return None
    return Cause(
        f"The weights are float16, so {name}'s eps={eps:g} underflows to 0, as do the squares of"
        " small gradients, and the update divides by zero.",
        "Keep the weights in float32 and use `torch.autocast` with a `GradScaler`, as `ampmigrate"
        " rewrite` does. With half weights, eps must be 1e-4 or more.",
        call.arguments_for(result).get("tensor2"),
    )


def _in_batchnorm(call: Call, result: Tensor) -> Cause | None:
    node = call.origin.site.node if call.origin.site else None
    if result.dtype != torch.float16 or "BatchNormBackwardBackward" not in (node or ""):
        return None
    batches = [tensor for tensor, _ in call.read if tensor.dim() > 1]
    elements = max((each.numel() // each.shape[1] for each in batches), default=0)
    return Cause(
        "torch forms batchnorm's second derivative in float16, where it overflows: it multiplies by"
        " the number of elements in a channel, and cubes the inverse of their deviation.",
        "Run batchnorm in float32 with `ampmigrate.compat.ops.convert_batchnorm(model)`.",
        is_overflow=True,
        is_always_a_fault=elements >= _LARGE_BATCHNORM,
    )


def _mask_out_of_range(call: Call, floating: list[Tensor], result: Tensor) -> Cause | None:
    """A large negative constant became -inf. That does no harm until a whole row has it."""
    if call.node is not None or not _is_minus_infinity(result):
        return None
    constants = [*call.scalars(), *(extremes(each)[0] for each in floating)]
    large = [each for each in constants if math.isfinite(each) and abs(each) >= _MASK_SIZE]
    is_addition = call.op.family in ("add", "sub", "mul", "_to_copy", "copy", "baddbmm", *_FILLS)
    if not is_addition or not (large or call.written):
        return None
    constant = f" {max(large, key=abs):g}" if large else ""
    return Cause(
        f"The mask constant{constant} is out of range, and became -inf:"
        f" {dtype_name(result.dtype)} ends at"
        f" {torch.finfo(result.dtype).min:g}. A row that is masked everywhere then gives NaN.",
        "Mask with `scores.masked_fill(mask, torch.finfo(scores.dtype).min)`, or apply the mask and"
        " the softmax in float32.",
        next((each for each in floating if extremes(each)[0] <= -_MASK_SIZE), None),
        is_mask=True,
    )


def _outside_the_domain(
    call: Call, arguments: dict[str, Any], intact: list[Tensor], result: Tensor
) -> Cause | None:
    family = call.op.family
    operand = arguments.get("tensor2", arguments.get("other", arguments.get("self")))
    if not isinstance(operand, Tensor) or not any(operand is each for each in intact):
        return None
    is_negative_power = family == "pow" and any(each < 0 for each in call.scalars())
    if (family in _LOGARITHMS | _DIVISIONS or is_negative_power) and not operand.all():
        action = "takes the logarithm of 0" if family in _LOGARITHMS else "divides by 0"
        if call.node is not None and not isinstance(call.node, BackwardCFunction):
            return Cause(
                f"The derivative of this line {action}, as those of `sqrt` and `log` do at 0.",
                "Keep its input away from 0, in float32: `x.float().clamp(min=1e-12)`.",
                operand,
            )
        if operand.dtype != torch.float16:
            return Cause(f"The op {action}.", "Add an epsilon, or clamp that operand.", operand)
        return Cause(
            f"The op {action}. In float16 everything under 3e-8 underflows to 0, an epsilon such as"
            " 1e-8 included.",
            "Call `.float()` before the epsilon is added, or use an epsilon of 1e-4."
            + " For a softmax, use `log_softmax`." * (family in _LOGARITHMS),
            operand,
        )
    if family in _ROOTS and result.isnan().any():
        lowest, highest = extremes(operand)
        return Cause(
            f"`{family}` is undefined for some of its input, which runs from {lowest:g} to"
            f" {highest:g}. Rounding can push a value over the edge.",
            "Compute the input in float32, and clamp it to the function's domain.",
            operand,
        )
    return None


def _overflow(call: Call, floating: list[Tensor], result: Tensor, has_nan: bool) -> Cause:
    sizes = [max(map(abs, extremes(each))) for each in floating]
    culprit = floating[sizes.index(max(sizes))] if floating else None
    if has_nan and max(sizes, default=0) < 256:
        return Cause(
            "The op is undefined for these values, as 0 / 0 or the mean of nothing is.",
            "Guard against zero and empty inputs here.",
            culprit,
        )
    family, dtype, largest = call.op.family, dtype_name(result.dtype), torch.finfo(result.dtype).max
    limits = {"exp": math.log(largest), "cosh": math.log(largest) + math.log(2)}
    limits.update(expm1=limits["exp"], sinh=limits["cosh"])
    if family == "pow" and call.scalars() == [2]:
        limits["pow"] = math.sqrt(largest)
    if family in limits:
        text = f"`{family}` overflows {dtype} at inputs over about {limits[family]:.1f}"
    else:
        text = f"The result of `{family}` overflows {dtype}, which ends at {largest:g}"
    if sizes and math.isfinite(max(sizes)):
        text += f", and the input reaches {max(sizes):.4g}"
    if result.dtype == torch.float16:
        fix = (
            "Compute this in float32: call `.float()` on the input, inside"
            " `torch.autocast(device, enabled=False)` if it is a product. bfloat16 has the"
            " range too."
        )
    else:
        fix = "The values have diverged or need bounding: lower the learning rate, or clamp them."
    if family == "cosh":
        fix += " A log-cosh that cannot overflow is `x + softplus(-2 * x) - log(2)`."
    of_gradients = any(value_of(each).scaling is not Scaling.UNKNOWN for each in floating)
    # What a forward pass makes of an inf is wrong even if it is finite, as x / inf is.
    in_forward = call.node is None and not of_gradients and not _is_loss_scaling(call, result)
    is_first_result = result is (call.made or call.written)[0].tensor
    is_fault = in_forward and is_first_result and result.dtype in HALF and not _is_garbage(floating)
    return Cause(f"{text}.", fix, culprit, is_overflow=True, is_always_a_fault=is_fault)


def _is_loss_scaling(call: Call, result: Tensor) -> bool:
    return call.op.family == "mul" and result.numel() == 1


def _is_garbage(tensors: list[Tensor]) -> bool:
    """Memory from `torch.empty`, as when a model is cast before it is initialised."""
    values = map(value_of, tensors)
    return any(v.origin and "empty" in (v.origin.op or "") and not v.writes for v in values)
