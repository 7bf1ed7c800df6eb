"""What an expression may evaluate to, described by where the object came from."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

ANY = "*"
Key = str | int

_NAME = str | Path | None
_BY_NAME: dict[tuple[Any, ...], Any] = {}


class Interned:
    """Equal values are one object, so that Python compares and hashes them by their address."""

    _fields: ClassVar[tuple[str, ...]]
    _defaults: ClassVar[tuple[object, ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = tuple(cls.__annotations__)
        cls._defaults = tuple(map(vars(cls).get, cls._fields))
        cls.__init__ = object.__init__  # type: ignore[method-assign]  # `__new__` fills it in.

    def __new__(cls, *fields: Any) -> Any:
        fields += cls._defaults[len(fields) :]
        # Kept on the node or the value that they describe, they are freed with the syntax tree.
        known = getattr(fields[0], "described_by", None)
        if known is None:
            known = _BY_NAME
            if not isinstance(fields[0], _NAME):
                object.__setattr__(fields[0], "described_by", known := {})
        key = (cls, *fields)
        if (found := known.get(key)) is None:
            found = known[key] = object.__new__(cls)
            for name, value in zip(cls._fields, fields, strict=True):
                object.__setattr__(found, name, value)
        return found


@dataclass(frozen=True, eq=False)
class External(Interned):
    """A dotted name from outside the project, such as `apex.amp.scale_loss`."""

    name: str


@dataclass(frozen=True, eq=False)
class Package(Interned):
    """A module or folder of the project."""

    location: Path


@dataclass(frozen=True, eq=False)
class Callable(Interned):
    node: ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
    bound: bool = False


@dataclass(frozen=True, eq=False)
class Partial(Interned):
    """The result of `functools.partial(...)`."""

    call: ast.Call


@dataclass(frozen=True, eq=False)
class Class(Interned):
    node: ast.ClassDef


@dataclass(frozen=True, eq=False)
class Instance(Interned):
    """Without a site this is `self`: an instance of the class or of any subclass."""

    node: ast.ClassDef
    site: ast.Call | None = None


@dataclass(frozen=True, eq=False)
class Super(Interned):
    node: ast.ClassDef


@dataclass(frozen=True, eq=False)
class Returned(Interned):
    """Whatever this call returned."""

    call: ast.Call


@dataclass(frozen=True, eq=False)
class Container(Interned):
    """A display or comprehension; also `enumerate(x)`, `zip(x, y)` and `x.items()`."""

    node: ast.expr


@dataclass(frozen=True, eq=False)
class Row(Interned):
    """One item of `enumerate`, `zip` or `items`."""

    call: ast.Call


@dataclass(frozen=True, eq=False)
class Constant(Interned):
    node: ast.Constant


@dataclass(frozen=True, eq=False)
class Unknown(Interned):
    """A parameter, or an expression that we do not follow."""

    node: ast.AST


@dataclass(frozen=True, eq=False)
class Member(Interned):
    """An attribute or item of an object that we cannot see into."""

    base: Value
    key: Key


@dataclass(frozen=True, eq=False)
class Untraced(Interned):
    """A limit was reached: this is some part of that object or, without one, anything at all."""

    part_of: Value | None = None


@dataclass(frozen=True, eq=False)
class Initialized(Interned):
    """Marks what `amp.initialize` handed back."""

    call: ast.Call
    role: Literal["both", "model", "optimizer"]
    index: int | None = None


Value = (
    External
    | Package
    | Callable
    | Partial
    | Class
    | Instance
    | Super
    | Returned
    | Container
    | Row
    | Constant
    | Unknown
    | Member
    | Initialized
    | Untraced
)
ANYTHING = Untraced()
_WITH_IDENTITY = frozenset({Instance, Returned, Unknown, Member, Initialized, Container})


def depth(value: Value) -> int:
    return 1 + depth(value.base) if type(value) is Member else 0


def origin(value: Value) -> Value:
    while type(value) is Member:
        value = value.base
    return origin(value.part_of) if type(value) is Untraced and value.part_of else value


def place(value: Value) -> ast.AST:
    """Where an object with an identity, or the one that it is part of, comes from."""
    root: Any = origin(value)
    node: ast.AST = getattr(root, "site", None) or getattr(root, "call", None) or root.node
    return node


def has_identity(value: Value) -> bool:
    """Whether two expressions that share this value refer to the same object."""
    return type(value) in _WITH_IDENTITY
