"""What can be said of a value that may be in half precision."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..python.memo import Tag
from ..python.values import Interned


class Half(Tag):
    MADE = "something that autocast ran may have made it, or an item of it"
    POSSIBLE = "it comes from code or from an object that cannot be traced"
    INSIDE = "an object that was built around such a value, where no cast reaches"


ANY_HALF = frozenset(Half)
TENSORS = frozenset({Half.MADE, Half.POSSIBLE})


@dataclass(frozen=True, eq=False)
class Given(Interned):
    """As half as the argument for this parameter, which differs from call to call."""

    parameter: ast.arg
    index: int | None
    keeps: frozenset[Half] = ANY_HALF
    may_be_lowered: bool = False
    """It went through a call that is not known. In a network, that may be a layer."""


Verdict = Half | Given


def narrowed(
    verdicts: Iterable[Verdict], keeps: frozenset[Half], may_be_lowered: bool = False
) -> Iterator[Verdict]:
    for each in verdicts:
        if type(each) is Given:
            is_lowered = may_be_lowered or each.may_be_lowered
            is_same = is_lowered is each.may_be_lowered and each.keeps <= keeps
            yield (
                each
                if is_same
                else Given(each.parameter, each.index, each.keeps & keeps, is_lowered)
            )
        elif each in keeps:
            yield each
