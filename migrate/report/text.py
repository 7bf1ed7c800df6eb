"""The report for people: each finding with its source line, then a summary."""

import os
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from .. import codes
from ..results import Finding, Result
from .context import Context
from .display import clipped, count, display_path, neutralise
from .totals import adds_compat, setups_by_outcome, torch_needed

_COLOURS = {"native": "green", "shim": "yellow", "manual": "red", "note": "cyan"}
_EXCERPT_WIDTH = 160
_MOST_PLACES = 3


def render_text(result: Result, context: Context) -> str:
    lines = []
    for first, *repeats in _with_repeats(sorted(result.findings)):
        lines += [_headline(first, context.cwd), *_excerpt(first)]
        lines += [*_other_places(repeats, context.cwd), ""]
    lines += _summary(result, context.cwd, context.written)
    text = "\n".join(lines) + "\n"
    if os.environ.get("GITHUB_ACTIONS"):
        text = text.replace("##[", "##\\[")  # Its runner obeys this anywhere in a line.
    return text if context.colour else click.unstyle(text)


def _with_repeats(findings: list[Finding]) -> Iterable[list[Finding]]:
    """A note or a removed import is said once, however many places it holds for."""
    groups: dict[object, list[Finding]] = {}
    for each in findings:
        is_said_once = each.outcome == "note" or each.code == codes.IMPORT_REMOVED.id
        key = (each.code, each.message) if is_said_once else each
        groups.setdefault(key, []).append(each)
    return groups.values()


def _other_places(repeats: list[Finding], cwd: Path) -> list[str]:
    if len(repeats) > _MOST_PLACES and repeats[0].outcome == "native":  # Nothing to look into.
        files = count(len({each.path for each in repeats}), "file")
        return [f"    also at {len(repeats)} more places in {files}"]
    return [
        f"    also at {_place(each, cwd)}"
        + (f" (cell {each.cell.number}, line {each.cell.line})" if each.cell else "")
        for each in repeats
    ]


def _place(finding: Finding, cwd: Path) -> str:
    return f"{neutralise(display_path(finding.path, cwd))}:{finding.line}:{finding.column}"


def _headline(finding: Finding, cwd: Path) -> str:
    place = f"{_place(finding, cwd)}:"
    if place.lstrip().startswith("::"):
        place = "./" + place  # GitHub Actions would obey the line.
    if finding.cell:
        place += f" cell {finding.cell.number}:"
    label = click.style(f"{finding.code} [{finding.outcome}]", fg=_COLOURS[finding.outcome])
    return f"{click.style(place, bold=True)} {label} {neutralise(finding.message)}"


def _excerpt(finding: Finding) -> list[str]:
    line, column = finding.excerpt, finding.excerpt_column
    if not line.strip():
        return []
    before, after = line[: column - 1].lstrip(), line[column - 1 :].rstrip()
    if not before:
        after = after.lstrip()
    if len(before) > _EXCERPT_WIDTH:
        before = "..." + before[-_EXCERPT_WIDTH // 2 :]
    after = clipped(after, _EXCERPT_WIDTH)
    before, after = (neutralise(part).replace("\t", " ") for part in (before, after))
    gutter = f"{finding.cell.line if finding.cell else finding.line:>6}"
    caret = " " * _width(before) + click.style("^", fg=_COLOURS[finding.outcome])
    return [
        f"{click.style(gutter + ' |', dim=True)} {before}{after}",
        f"{click.style(' ' * len(gutter) + ' |', dim=True)} {caret}",
    ]


def _width(text: str) -> int:
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if not unicodedata.combining(char)
    )


def _summary(result: Result, cwd: Path, written: bool) -> Iterator[str]:
    if not (result.setups or result.findings or result.changes or result.ignored):
        yield "No apex.amp code found."
        return
    for path in sorted(change.source.path for change in result.changes):
        yield f"{'Rewrote' if written else 'Would rewrite'} {neutralise(display_path(path, cwd))}"
    changed = f"{count(len(result.changes), 'file')} {'changed' if written else 'would change'}."
    yield click.style(f"{setups_by_outcome(result)}. {changed}", bold=True)

    if version := torch_needed(result):
        yield f"The rewritten code needs torch {version} or later."
    if adds_compat(result):
        yield (
            "The rewritten code imports ampmigrate.compat: "
            "add ampmigrate to your project's dependencies."
        )
    if manual := sorted(finding for finding in result.findings if finding.outcome == "manual"):
        yield (
            f"{count(len(manual), 'finding')} left to do by hand. "
            f"For details on a code: ampmigrate explain {manual[0].code}"
        )
