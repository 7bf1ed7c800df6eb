"""Carries out the `rewrite` command: migrate, then write or report."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import click

from ..options import Options
from ..report import Context, patch_base, render_diff, render_report, style_diff
from ..report.display import neutralise, wants_colour
from ..results import Result
from ..sources import Tree, find_trees, write_changes
from .failures import failing_with_nothing_written


def run_rewrite(
    paths: Iterable[Path], options: Options, *, diff: bool, check: bool, report_format: str
) -> int:
    """Return the exit status."""
    writes = not (diff or check)
    with failing_with_nothing_written():
        cwd = Path.cwd()
        trees = find_trees(paths)
        result = _migrate_all(trees, options)
        colour = wants_colour(sys.stderr if diff else sys.stdout)
        # Rendered first, so that no bug in a report can follow a write.
        report = render_report(report_format, result, Context(cwd, options, writes, colour))
        if diff:
            base = _print_patch(result, trees, cwd)
            if base != cwd and report_format == "text":
                report += f"Apply the patch in {neutralise(str(base))}\n"
        if writes:
            write_changes(result.changes)
        else:
            _print(report, to_stderr=diff)
    if writes:
        # The files have changed, so a closed pipe must not turn into "nothing was written".
        with suppress(OSError, KeyboardInterrupt):
            _print(report, to_stderr=False)
    outcomes = {each.outcome for each in result.findings} | {each.outcome for each in result.setups}
    return 1 if "manual" in outcomes or (check and result.changes) else 0


def _migrate_all(trees: list[Tree], options: Options) -> Result:

    from .. import engine  # Imported late, so that Ctrl-C during it is handled too.

    merged = Result()
    with warnings.catch_warnings():
        # Parsing old code warns about its escape sequences, which is not our news to give.
        warnings.simplefilter("ignore", SyntaxWarning)
        warnings.simplefilter("ignore", DeprecationWarning)
        for tree in trees:
            result = engine.migrate(tree, options)
            merged.changes += result.changes
            merged.setups += result.setups
            merged.findings += result.findings
    return merged


def _print_patch(result: Result, trees: list[Tree], cwd: Path) -> Path:
    """Return the folder that the patch's paths start from."""

    base = patch_base(result.changes, cwd, (tree.root for tree in trees))
    patch = render_diff(result.changes, base)
    if sys.stdout.isatty():
        _print(style_diff(patch, colour=wants_colour(sys.stdout)), to_stderr=False)
    else:
        _emit(patch, to_stderr=False)
    return base


def _print(text: str, *, to_stderr: bool) -> None:
    encoding = (sys.stderr if to_stderr else sys.stdout).encoding or "utf-8"
    printable = text.encode(encoding, "backslashreplace").decode(encoding)
    _emit(printable, to_stderr=to_stderr)


def _emit(output: str | bytes, *, to_stderr: bool) -> None:
    try:
        click.echo(output, nl=False, err=to_stderr)
    except OSError:
        # Python would flush the rest on its way out, fail again, and exit with 120.
        stream = sys.stderr if to_stderr else sys.stdout
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        raise
