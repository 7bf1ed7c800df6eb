"""Rewritten code for which someone outside the project may still start the real Apex."""

import ast
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from ... import codes
from ...analysis.apex.names import SCALE_LOSS
from ...analysis.apex.setups import Setup
from ...analysis.project.index import Project
from ...analysis.python.modules import module_of, scope_of
from ...results import Finding, Outcome
from ...rules.plan import finding


def outside_callers_findings(setup: Setup, outcome: Outcome) -> Iterator[Finding]:
    if not setup.initializes or outcome == "manual":
        return
    remedy = "import `amp` from `ampmigrate.compat`" if outcome == "shim" else "change too"
    if call := next(_offered_without_initialize(setup), None):
        message = (
            "this package can be installed, and its users call `amp.initialize` for this"
            f" `scale_loss`; any such script outside the project must {remedy}"
        )
        yield finding(codes.CALLERS_OUTSIDE, "note", call, message)
    elif use := next(_never_reached(setup), None):
        where = setup.flow.project.describe(setup.anchor, use)
        message = (
            f"no call or import leads here from an `initialize`, so this was taken to serve the one"
            f" at {where}; if a library starts Apex for it, that must {remedy}"
        )
        yield finding(codes.CALLERS_OUTSIDE, "note", use, message)


def _offered_without_initialize(setup: Setup) -> Iterator[ast.Call]:
    project = setup.flow.project
    started = {None, *(_package_of(project, each.call) for each in setup.initializes)}
    for call in setup.calls(SCALE_LOSS):
        if project.is_offered(module_of(call).path) and _package_of(project, call) not in started:
            yield call


def _package_of(project: Project, node: ast.AST) -> Path | None:
    folders = module_of(node).path.parents
    packages = takewhile(lambda folder: folder / "__init__.py" in project.tree, folders)
    return next(reversed(list(packages)), None)


def _never_reached(setup: Setup) -> Iterator[ast.expr]:
    activities = [setup.activities[each] for each in setup.initializes]
    loaded = setup.flow.project.import_closure(s.module for a in activities for s in a.after)
    for node in (use.node for use in setup.uses if use.call):
        is_active = any(scope_of(node) in activity for activity in activities)
        if not is_active and module_of(node).path not in loaded:
            yield node
