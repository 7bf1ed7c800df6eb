"""Runs a rewrite: analyse, plan, edit, check."""

import gc

from . import codes
from .analysis.availability import Availability
from .analysis.flow import Flow
from .analysis.modules import Module
from .analysis.parts import independent_parts
from .analysis.project import Project
from .analysis.references import apex_modules, find_references
from .analysis.setups import find_setups
from .edits.check import fault_in
from .edits.imports import add_imports
from .edits.render import render
from .options import Options
from .placing import placed
from .results import Change, Result
from .rules.fates import decide, spread_fallbacks, unreadable_findings
from .rules.leftovers import find_leftovers
from .rules.plan import Obstacle, finding
from .rules.project import plan_project
from .sources import Tree


def migrate(tree: Tree, options: Options) -> Result:
    # Syntax trees are big and all stay alive, so collecting meanwhile only costs time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        result = Result(findings=find_leftovers(tree))
        has_work = options.extensions or any(b"apex" in tree.raw(path) for path in tree.files)
        parts = independent_parts(tree) if has_work else []
        for part in parts:
            own = _checked(part, options)
            result.changes += own.changes
            result.setups += own.setups
            result.findings += own.findings
            if len(parts) > 1 and own.findings:
                gc.collect()
        result.changes.sort(key=lambda change: change.source.path)
        return placed(Result(result.changes, sorted(result.setups), sorted(result.findings)), tree)
    finally:
        if was_collecting:
            gc.enable()


def _checked(tree: Tree, options: Options) -> Result:
    run = _Run(Project(tree), options)
    while True:
        result = run.attempt()
        faults = run.faults_in(result.changes)
        if not faults:
            return result
        run.retreat(faults)


class _Run:
    def __init__(self, project: Project, options: Options) -> None:
        self.project = project
        self.options = options
        self.flow = Flow(project)
        self.modules = apex_modules(project)
        self.references = find_references(self.flow, self.modules)
        self.availability = Availability(self.flow, self.modules)
        self.fates = decide(find_setups(self.flow, self.references), self.availability, options)
        self.faults: dict[Module, str] = {}
        """Files that failed the check with no native setup to blame. They stay as they are."""

    def attempt(self) -> Result:
        plan = plan_project(
            self.flow,
            self.modules,
            self.references,
            self.availability,
            self.fates,
            list(self.faults),
            self.options,
        )
        add_imports(plan.edits)
        texts = {
            m: render(m, edits) for m, edits in plan.edits.files.items() if m not in self.faults
        }
        changes = [Change(m.source, text) for m, text in texts.items() if text != m.source.text]
        is_target = self.project.tree.is_target
        fates = [f for f in self.fates if any(is_target(m.path) for m in f.setup.modules)]
        findings = [f for f in plan.findings if is_target(f.path)] + [
            fate.finding() for fate in fates
        ]
        findings += unreadable_findings(self.project)
        findings += [
            finding(codes.INTERNAL_ERROR, "manual", m.tree.body[0], fault)
            for m, fault in self.faults.items()
        ]
        return Result(
            changes=sorted(changes, key=lambda change: change.source.path),
            setups=sorted(fate.result() for fate in fates if fate.setup.initializes),
            findings=sorted(set(findings)),
        )

    def faults_in(self, changes: list[Change]) -> dict[Module, str]:
        texts = {self.project.parsed[change.source.path]: change.text for change in changes}
        faults = {
            module: fault for module, text in texts.items() if (fault := fault_in(module, text))
        }
        if faults or not changes:
            return faults
        tree = self.project.tree.with_texts({module.path: text for module, text in texts.items()})
        again = {
            change.source.path for change in _Run(Project(tree), self.options).attempt().changes
        }
        unstable = [module for module in texts if module.path in again] or (
            list(texts) if again else []
        )
        return dict.fromkeys(unstable, "a second run would change the result again")

    def retreat(self, faults: dict[Module, str]) -> None:
        """First to the shim; a file that fails even so is left alone."""
        natives = [fate for fate in self.fates if fate.outcome == "native"]
        for module, fault in faults.items():
            message = f"{fault}; this is a bug in ampmigrate"
            to_blame = [fate for fate in natives if fate.touches(module)]
            if not to_blame:
                self.faults[module] = message
            for fate in to_blame or [fate for fate in self.fates if fate.touches(module)]:
                obstacle = Obstacle(codes.INTERNAL_ERROR, fate.setup.anchor, message)
                fate.fall_back(obstacle, self.options, shim=bool(to_blame))
        spread_fallbacks(self.fates, self.options)
