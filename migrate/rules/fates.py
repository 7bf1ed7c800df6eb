"""Decides for each setup whether it goes native, and says why not."""

import re
from dataclasses import dataclass, field
from pathlib import Path

from .. import codes
from ..analysis.availability import Availability
from ..analysis.modules import Module, Scope, module_of, scope_of
from ..analysis.project import Project
from ..analysis.references import Reference
from ..analysis.setups import Setup
from ..options import Options
from ..results import Finding, Outcome, SetupResult
from .native import plan_native
from .plan import Obstacle, Plan, finding

_USES_AMP = re.compile(rb"\bapex\b|\bamp\.(scale_loss|initialize|master_params)")


@dataclass
class Fate:
    setup: Setup
    plan: Plan = field(default_factory=Plan)
    obstacle: Obstacle | None = None

    @property
    def outcome(self) -> Outcome:
        return "manual" if self.obstacle else "native"

    def result(self) -> SetupResult:
        anchor = self.setup.anchor
        return SetupResult(module_of(anchor).path, getattr(anchor, "lineno", 1), self.outcome)

    def findings(self) -> list[Finding]:
        if self.obstacle:
            node, project = self.obstacle.node, self.setup.flow.project
            where = (
                f"the setup at {project.describe(self.setup.anchor, node)}"
                if node is not self.setup.anchor
                else "this setup"
            )
            message = f"{self.obstacle.message} ({where} was left as it is)"
            return [finding(self.obstacle.code, self.outcome, node, message)]
        return [
            finding(codes.SETUP_MIGRATED, "native", self.setup.anchor, "rewritten to `torch.amp`")
        ]

    def references(self, everything: list[Reference]) -> list[Reference]:
        calls = [initialize.call for initialize in self.setup.initializes]
        return self.setup.uses + [reference for reference in everything if reference.call in calls]

    def blame(self, faults: dict[Module, str]) -> None:
        for module in faults:
            if not self.obstacle and (
                module in self.plan.edits.files or module in self.setup.modules
            ):
                self.obstacle = Obstacle(codes.INTERNAL_ERROR, self.setup.anchor, faults[module])

    def region_scopes(self) -> set[Scope]:
        return set(map(scope_of, self.plan.regions))


def decide(setups: list[Setup], availability: Availability, options: Options) -> list[Fate]:
    fates = [_fate(setup, availability, options) for setup in setups]
    while clash := next(
        ((a, b) for a in fates for b in fates if a is not b and _clash(a, b)), None
    ):
        merged = _fate(clash[0].setup.merged(clash[1].setup), availability, options)
        fates = [merged if fate is clash[0] else fate for fate in fates if fate is not clash[1]]
    spreading = [fate for fate in fates if fate.obstacle]
    for blocked in spreading:
        for fate in fates:
            if not fate.obstacle and _depends_on(fate, blocked):
                where = fate.setup.flow.project.describe(blocked.setup.anchor, fate.setup.anchor)
                message = (
                    f"it shares code or a process with the setup at {where}, which is not native"
                )
                fate.obstacle = Obstacle(codes.SHARES_CODE, fate.setup.anchor, message)
                spreading.append(fate)
    return fates


def _fate(setup: Setup, availability: Availability, options: Options) -> Fate:
    try:
        plan = plan_native(setup, availability, options)
        _check_files(setup, plan)
    except Obstacle as obstacle:
        return Fate(setup, obstacle=obstacle)
    return Fate(setup, plan)


def _check_files(setup: Setup, plan: Plan) -> None:
    project = setup.flow.project
    outside = [m.path for m, file in plan.edits.files.items() if not project.tree.is_target(m.path)]
    if outside:
        names = ", ".join(sorted(map(project.relative, outside)))
        raise Obstacle(
            codes.OUTSIDE_PATHS,
            setup.anchor,
            f"it also needs a change in {names}, outside the given paths",
        )
    for path in project.files_with("step") + project.files_with("amp"):
        if path in project.unparsed and _may_belong(setup, path):
            message = f"a part of it may be in {project.relative(path)}, which cannot be parsed"
            raise Obstacle(codes.DEPENDS_ON_UNREADABLE, setup.anchor, message)


def _may_belong(setup: Setup, path: Path) -> bool:
    """An unparsed file that trains, and that imports the setup's files or is imported by them."""
    project = setup.flow.project
    raw = project.tree.raw(path)
    if not re.search(
        rb"scale_loss|master_params|\.backward\(|opt\w*\.step\(|amp\.(load_)?state_dict", raw
    ):
        return False
    stem = re.escape(path.parent.name if path.stem == "__init__" else path.stem)
    modules = {scope.module for scope in setup.activity.scopes}
    if any(re.search(rf"^\s*(import|from)\b.*\b{stem}\b", m.source.text, re.M) for m in modules):
        return True
    own = b"initialize(" in raw
    return not own and any(
        re.search(rf"^\s*(import|from)\b.*\b{re.escape(m.path.stem)}\b".encode(), raw, re.M)
        for m in setup.modules
    )


def _clash(first: Fate, second: Fate) -> bool:
    """Whether two plans put different regions in one function."""
    shared = first.region_scopes() & second.region_scopes()
    ours, theirs = (
        {n: h for n, h in f.plan.regions.items() if scope_of(n) in shared} for f in (first, second)
    )
    return ours != theirs


def _depends_on(fate: Fate, blocked: Fate) -> bool:
    if set(fate.setup.modules) & set(blocked.setup.modules):
        return True
    return bool(blocked.setup.initializes) and any(
        scope in blocked.setup.activity for scope in fate.region_scopes()
    )


def unreadable_findings(project: Project) -> list[Finding]:
    found = []
    for path, problem in project.unparsed.items():
        if project.tree.is_target(path):
            outcome: Outcome = (
                "manual"
                if _USES_AMP.search(project.tree.raw(path)) or not project.tree.raw(path)
                else "note"
            )
            message = f"this file was left as it is: {problem.reason}"
            found.append(Finding(path, problem.line, 1, codes.UNREADABLE_FILE.id, outcome, message))
    return found
