"""Replaces attributes in a way that can be undone."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any


def preserve(undo: ExitStack, owner: object, name: str) -> None:
    """Have `undo` put `owner.name` back as it is now."""
    if name in vars(owner):
        undo.callback(setattr, owner, name, vars(owner)[name])
    else:
        undo.callback(delattr, owner, name)


def wrap(undo: ExitStack, owner: object, name: str, around: Callable[..., Any]) -> None:
    """Route calls of `owner.name` through `around(original, *args, **kwargs)`."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    preserve(undo, owner, name)
    setattr(owner, name, wrapper)
