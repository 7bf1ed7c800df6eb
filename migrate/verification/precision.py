"""Compares the dtypes that two runs computed in, op by op."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from .records import Operation


@dataclass(frozen=True)
class Mismatch:
    """Without a `cause`, it is one that a correct migration may have."""

    original: Operation
    migrated: Operation
    cause: str | None

    @property
    def detail(self) -> str:
        place = f" at {self.migrated.where}" if self.migrated.where else ""
        dtypes = f"{self.migrated.dtype}, and in {self.original.dtype} in the original"
        return f"{self.migrated.name}{place} computes in {dtypes}"


def mismatches(
    original: Sequence[Operation], migrated: Sequence[Operation], device: str, bfloat16: bool
) -> Iterator[Mismatch]:
    twins = defaultdict(list)
    for each in original:
        twins[each.name, each.shapes, each.training].append(each)
    for each in migrated:
        before = twins[each.name, each.shapes, each.training]
        if not before or any(_is_same_dtype(twin, each, bfloat16) for twin in before):
            continue
        twin = before[0]
        if twin.is_half and each.is_half:
            cause = (
                "Autocast has another dtype; on a CPU its default is bfloat16. If bfloat16 is"
                " intended, pass --dtype bfloat16."
            )
            yield Mismatch(twin, each, cause)
        elif each.kind != "product":
            # Inside a region, the dtype is autocast's own policy.
            if each.is_half and each.casts != "on":
                cause = "The loss, or a part of it, is computed outside the autocast region."
                yield Mismatch(twin, each, cause)
        elif each.is_half:
            yield Mismatch(twin, each, _why_narrower(twin, original))
        elif twin.is_half:
            yield Mismatch(twin, each, _why_wider(each, migrated, device))


def _is_same_dtype(original: Operation, migrated: Operation, bfloat16: bool) -> bool:
    return original.dtype == migrated.dtype or (bfloat16 and original.is_half and migrated.is_half)


def _why_narrower(twin: Operation, original: Sequence[Operation]) -> str | None:
    # Apex had no rule for einsum or attention, which autocast does cast.
    if twin.name in ("einsum", "scaled_dot_product_attention", "multi_head_attention_forward"):
        return None
    if not any(each.is_half for each in original):
        return "Mixed precision was off in the original, and autocast is enabled."
    if twin.casts != "on" and any(each.casts == "on" for each in original):
        return "The original ran this with casts disabled, and that float32 island is gone."
    return None


def _why_wider(operation: Operation, migrated: Sequence[Operation], device: str) -> str | None:
    if operation.casts == "on" or not operation.in_model:
        return None
    if operation.casts == "off":
        what = "forward pass" if operation.training else "evaluation or teacher pass"
        return f"No autocast region covers this {what}."
    if any(each.is_half or each.casts == "on" for each in migrated):
        return None  # a float32 island, made on purpose
    return (
        f"The autocast region is disabled, or names another device type than {device!r}, where the"
        " script runs. `ampmigrate rewrite --device auto` writes code that suits any device."
    )
