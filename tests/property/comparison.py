"""Decides whether two records from the observer show the same training."""

import math

from tests.property.cases import EPOCHS, STEPS_PER_EPOCH

HALF_EPSILON = 2.0**-10
FLOAT_EPSILON = 2.0**-23
# A gradient is rounded about 16 times on its way, by at most half an epsilon each time. The runs
# round in different places, because O2 and O3 keep the weights in half precision.
ROUNDINGS = 8
MEASURES = ("loss", "norm", "validation", "itemsize", "scaled_gradient")
MEASURES += ("gradients", "weight_changes")


def differences(case, before, after, *, evaluates_in_fp32=False):
    """One line for each way in which the runs differ, or either is not what `case` asks for."""
    found = _unexpected(case, "original", before, False)
    found += _unexpected(case, "rewritten", after, evaluates_in_fp32)
    tolerance = ROUNDINGS * (HALF_EPSILON if case.on else FLOAT_EPSILON)
    for name in MEASURES:
        if name == "scaled_gradient" and not _keeps_its_scale(case):
            continue
        old, new = before.get(name, []), after.get(name, [])
        if len(old) != len(new):
            found.append(f"{name}: {len(old)} values became {len(new)}")
            continue
        for index, pair in enumerate(zip(old, new, strict=True)):
            a, b = (each if isinstance(each, list) else [each] for each in pair)
            allowed = tolerance * math.hypot(*a)
            if name == "weight_changes" and case.on and case.level == "O3":
                # Without masters, each new weight was rounded to half precision.
                allowed += HALF_EPSILON / 2 * before["weight_norms"][index]
            if not _close(a, b, allowed):
                sizes = f"{math.hypot(*a):.6g} became {math.hypot(*b):.6g}"
                found.append(f"{name}[{index}]: size {sizes}, {math.dist(a, b):.3g} apart")
                break
    return found


def _keeps_its_scale(case):
    if not case.on:
        # Apex applied a static scale even at O0, where a power of two changes no result.
        return not case.static_scale
    # AMP201: O3 did not scale the loss by default, and now trains as O1 does.
    return case.level != "O3" or case.static_scale


def _close(a, b, allowed):
    finite = [all(map(math.isfinite, each)) for each in (a, b)]
    return math.dist(a, b) <= allowed if all(finite) else not any(finite)


def _unexpected(case, run, record, evaluates_in_fp32):
    """Two runs could agree by both staying in fp32, or by both missing the overflow."""
    found = []
    dtype = "torch.float16" if case.on else "torch.float32"
    if set(record["dtypes"]) != {dtype}:
        found.append(f"dtypes: the {run} program trained in {sorted(set(record['dtypes']))}")
    seen = set(record.get("eval_dtypes", []))
    if not seen <= {dtype, "torch.float32" if evaluates_in_fp32 else dtype}:
        found.append(f"eval_dtypes: the {run} program evaluated in {sorted(seen)}")
    skipped = None if case.overflow is None else case.overflow // case.accumulation
    expected = [
        (step + 1) * case.accumulation
        for step in range(EPOCHS * STEPS_PER_EPOCH)
        for _ in range(2 if case.optimizer == "two" else 1)
        if step != skipped
    ]
    if (steps := record.get("stepped_after", [])) != expected:
        found.append(f"steps: the {run} program stepped after passes {steps}, not {expected}")
    return found
