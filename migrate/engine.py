"""Runs a rewrite: analyse, plan, edit, check."""

import gc

from . import codes
from .analysis.availability import Availability
from .analysis.flow import Flow
from .analysis.modules import Module, module_of
from .analysis.project import Project
from .analysis.references import Reference, apex_modules, find_references
from .analysis.setups import find_setups, is_cast
from .edits.check import fault_in
from .edits.imports import add_imports
from .edits.render import render
from .options import Options
from .results import Change, Result
from .rules.casts import Casts
from .rules.fates import decide, unreadable_findings
from .rules.plan import Plan, finding
from .rules.scaffolding import Scaffolding, tested_by
from .sources import Tree


def migrate(tree: Tree, options: Options) -> Result:
    # Syntax trees are big and all stay alive, so collecting meanwhile only costs time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return _checked(tree, options)
    finally:
        if was_collecting:
            gc.enable()


def _checked(tree: Tree, options: Options) -> Result:
    run = _Run(Project(tree), options)
    faults: dict[Module, str] = {}
    while True:
        result = run.attempt(faults)
        found = run.faults_in(result.changes)
        if not found.keys() - faults.keys():
            return result
        faults = found | faults


class _Run:
    def __init__(self, project: Project, options: Options) -> None:
        self.project = project
        self.options = options
        self.flow = Flow(project)
        self.modules = apex_modules(project)
        self.references = find_references(self.flow, self.modules)
        self.availability = Availability(self.flow, self.modules)
        self.fates = decide(find_setups(self.flow, self.references), self.availability, options)

    def attempt(self, faults: dict[Module, str]) -> Result:
        """The whole rewrite, less the files in which an earlier attempt failed its check."""
        plan, result = Plan(), Result()
        kept: list[Reference] = []
        frozen = list(faults)
        for fate in self.fates:
            fate.blame(faults)
        for fate in self.fates:
            setup = fate.setup
            if fate.obstacle:
                kept += fate.references(self.references)
                frozen += setup.modules
            else:
                plan.include(fate.plan)
            if any(self._is_target(module) for module in setup.modules):
                result.findings += fate.findings()
                if setup.initializes:
                    result.setups.append(fate.result())
        casts = Casts(self.flow, [fate.setup for fate in self.fates], self.options)
        blocked = [fate.setup for fate in self.fates if fate.obstacle and fate.setup.initializes]
        reached = self.project.import_closure([m for s in blocked for m in s.modules])
        for reference in self.references:
            module = module_of(reference.node)
            if (
                is_cast(reference)
                and self._is_target(module)
                and module not in frozen
                and module.path not in reached
            ):
                casts.rewrite(reference)
            elif is_cast(reference) or not (reference.is_amp or self._only_tested(reference)):
                kept.append(reference)
                if self._is_target(module):
                    message = (
                        f"`{reference.name}` was left as it is"
                        + " until the setup that uses it is migrated" * reference.is_amp
                    )
                    result.findings.append(
                        finding(codes.OTHER_APEX, "manual", reference.node, message)
                    )
        plan.include(casts.plan)
        Scaffolding(self.flow, self.availability, plan, self.options).remove(
            self.modules, self.references, kept, frozen
        )
        add_imports(plan.edits)
        for module, edits in plan.edits.files.items():
            if module not in faults and (text := render(module, edits)) != module.source.text:
                result.changes.append(Change(module.source, text))
        result.findings += [f for f in plan.findings if self.project.tree.is_target(f.path)]
        result.findings += unreadable_findings(self.project)
        result.findings += [
            finding(
                codes.INTERNAL_ERROR,
                "manual",
                m.tree.body[0],
                f"{fault}; this is a bug in ampmigrate",
            )
            for m, fault in faults.items()
        ]
        result.changes.sort(key=lambda change: change.source.path)
        result.findings = sorted(set(result.findings))
        result.setups.sort()
        return result

    def _is_target(self, module: Module) -> bool:
        return self.project.tree.is_target(module.path)

    def _only_tested(self, reference: Reference) -> bool:
        return (
            reference.name == "apex"
            and tested_by(reference.node) is not None
            and self.availability.truth(reference.node) is not None
        )

    def faults_in(self, changes: list[Change]) -> dict[Module, str]:
        modules = {
            change.source.path: self.project.parsed[change.source.path] for change in changes
        }
        faults = {
            modules[c.source.path]: fault
            for c in changes
            if (fault := fault_in(modules[c.source.path], c.text))
        }
        if faults or not changes:
            return faults
        tree = self.project.tree.with_texts({change.source.path: change.text for change in changes})
        # Unchanged files are parsed again too: their nodes carry this run's answers.
        again = _Run(Project(tree), self.options).attempt({})
        left = [self.project.module(change.source.path) for change in again.changes]
        return {module: "a second run would change this file again" for module in left if module}
