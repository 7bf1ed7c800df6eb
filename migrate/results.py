"""What a rewrite produces, as plain data for the writers and the reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from .sources import SourceFile

Outcome = Literal["native", "shim", "manual", "note"]


@dataclass(frozen=True, order=True)
class Finding:
    """Lines and columns count characters from 1, in the file as it was."""

    path: Path
    line: int
    column: int
    code: str
    outcome: Outcome
    message: str


@dataclass(frozen=True, order=True)
class SetupResult:
    path: Path
    line: int
    outcome: Outcome


@dataclass(frozen=True)
class Change:
    source: SourceFile
    text: str


@dataclass
class Result:
    changes: list[Change] = field(default_factory=list)
    setups: list[SetupResult] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
