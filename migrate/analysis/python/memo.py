"""Ways to spare the analysis work that it would do over and over."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable
from functools import cache, cached_property
from types import MethodType
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

_Given = ParamSpec("_Given")
_Item = TypeVar("_Item")


def memoized(
    method: Callable[Concatenate[Any, _Given], _Item],
) -> cached_property[Callable[_Given, _Item]]:
    """As `functools.cache`, but the answers are freed with the object. Callers share them."""
    return cached_property(lambda self: cast(Any, cache(MethodType(method, self))))


class Tag(enum.Enum):
    """An enum that is hashed without a call of Python code."""

    __hash__ = object.__hash__


class Worklist(list[_Item]):
    """Grows while it is walked, and takes nothing twice."""

    def __init__(self, items: Iterable[_Item]) -> None:
        super().__init__(items)
        self._seen = set(self)

    def add(self, items: Iterable[_Item]) -> None:
        for item in items:
            if item not in self._seen:
                self._seen.add(item)
                self.append(item)
