"""The second stage of a run: `--upgrade`, made on what the migration from Apex produced.

So the edits of the two never meet, and each stage's result is checked against its own input.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from functools import cached_property
from pathlib import Path

from .. import codes
from ..analysis.project.index import Project
from ..analysis.project.skipping import changed_although_skipped
from ..analysis.python.flow import Flow
from ..checks.output import faults_in
from ..checks.setup.unreadable import reading_findings
from ..edits import Conflict, Edits, edited_text
from ..edits.imports import add_imports
from ..results import Change, Finding, Result
from ..rules.upgrade import plan_upgrade
from ..sources import Notebook, Tree
from ..sources.lexing import LINE

_MOST_FILES_TO_FOLLOW = 40


class _WholeProject(Project):
    @cached_property
    def _searched(self) -> list[Path]:
        """Also the notebooks that have nothing to do with Apex."""
        return list(self.tree.files)


def upgraded(result: Result, original: Project) -> Result:
    tree = original.tree
    changes = {change.source.path: change for change in result.changes}
    project = _after(original, {p: changes[p].text for p in tree.files if p in changes})
    texts, findings = _checked_upgrade(project)
    own = [_onto(changes.get(p), Change(project.tree.read(p), text)) for p, text in texts.items()]
    changes |= {change.source.path: change for change in own}

    findings = list(_as_they_were(_one_per_file(findings), project.tree, tree))
    original.unparsed.update(project.unparsed)
    read = [change for change in own if original.module(change.source.path)]
    for each in [*result.findings, *reading_findings(original, read)]:
        # Each `async` is edited, or has a finding of its own.
        if not (each.code == codes.OLD_SYNTAX.id and "`async`" in each.message):
            findings.append(each)
    return replace(result, changes=list(changes.values()), findings=sorted(set(findings)))


def _onto(first: Change | None, second: Change) -> Change:
    """Both as one change. A notebook that was read anew has other marks on its cells and magics."""
    if first is None:
        return second
    text = second.text
    if isinstance(first.source, Notebook) and isinstance(second.source, Notebook):
        old, new = first.source.tag, second.source.tag
        kept = re.findall(rf"(?m)^[ \t]*[^#\s].*# {old}_magic\((\d+)\)", first.text)
        text = re.sub(rf"(?<={new}_magic\()\d+", lambda index: kept[int(index[0])], text)
        text = re.sub(rf"{new}(?=_(cell|gap|magic)\()", old, text)
    return Change(first.source, text)


def with_count_of_upgrades(result: Result, flow: Flow) -> Result:
    """Without `--upgrade`: a migrated setup needs today's torch, so one note tells what breaks."""
    if all(setup.outcome == "manual" for setup in result.setups):
        return result
    # Following values through a large project would take longer than its migration.
    is_small = len(flow.project.tree.files) <= _MOST_FILES_TO_FOLLOW
    found = plan_upgrade(flow, follow_values=is_small).plan.findings
    found = sorted({each for each in found if each.code != codes.DEFAULT_CHANGED.id})
    if not found:
        return result
    files = {path for setup in result.setups for path in setup.files}
    first = min(found, key=lambda each: each.path not in files)
    places = "1 place uses" if len(found) == 1 else f"{len(found)} places use"
    message = (
        f"{'' if is_small else 'at least '}{places} what today's torch, NumPy or Python no longer"
        " has, this one included; `ampmigrate rewrite --upgrade` edits such code"
    )
    note = replace(first, code=codes.UPGRADE_AVAILABLE.id, outcome="note", message=message)
    return replace(result, findings=sorted([*result.findings, note]))


def _after(project: Project, texts: dict[Path, str]) -> Project:
    kept = {path: module for path, module in project.parsed.items() if path not in texts}
    after = _WholeProject(project.tree.with_texts(texts), kept)
    after.unparsed.update(project.unparsed)
    return after


def _checked_upgrade(project: Project) -> tuple[dict[Path, str], list[Finding]]:
    """A file whose edits fail a check stays as it is, and the others are planned again."""
    failures: dict[Path, Finding] = {}
    while True:
        upgrade = plan_upgrade(Flow(project))
        findings = upgrade.plan.findings
        reported: dict[Path, set[int]] = defaultdict(set)
        for each in findings:
            reported[each.path].add(each.line)
        texts, faults = _edited(project, upgrade.edits)
        faults = faults or _faults_in(project, texts, reported)
        if not faults:
            return texts, [*findings, *failures.values()]
        for path, fault in faults.items():
            message = f"this file was not upgraded: {fault}; this is a bug in ampmigrate"
            line = min(reported[path], default=1)
            failures[path] = Finding(path, line, 1, codes.INTERNAL_ERROR.id, "manual", message)
        project = _WholeProject(project.tree.excluding(failures.__contains__), project.parsed)


def _edited(project: Project, edits: Edits) -> tuple[dict[Path, str], dict[Path, str]]:
    """The new texts, and why any other could not be made."""
    add_imports(edits)
    texts, faults = {}, {}
    for module, own in edits.files.items():
        try:
            text = edited_text(module, own)
        except Conflict as conflict:
            if os.environ.get("AMPMIGRATE_TRACEBACK"):
                raise
            faults[module.path] = str(conflict)
            continue
        if changed_although_skipped(module, text):
            faults[module.path] = "code under `# ampmigrate: skip` would change"
        elif text != module.source.text:
            texts[module.path] = text
    return texts, faults


def _faults_in(
    project: Project, texts: dict[Path, str], reported: dict[Path, set[int]]
) -> dict[Path, str]:
    parsed = {path: module.tree for path, module in project.parsed.items()}
    faults = faults_in(
        project.tree, texts, replaces_kernels=False, upgraded_lines=reported, parsed=parsed
    )
    if faults or not texts:
        return faults
    again = {module.path for module in plan_upgrade(Flow(_after(project, texts))).edits.files}
    # If it would only change other files, any of ours may be the cause.
    unstable = again & set(texts) or (texts if again else ())
    return dict.fromkeys(unstable, "a second run would change the result again")


def _one_per_file(findings: list[Finding]) -> Iterator[Finding]:
    """The same edit, made many times in a file, is reported once."""
    alike: dict[object, list[Finding]] = defaultdict(list)
    for each in sorted(set(findings)):
        alike[(each.path, each.message) if each.outcome == "native" else each].append(each)
    for first, *others in alike.values():
        more = f" (and {len(others)} more in this file)" if others else ""
        yield replace(first, message=first.message + more)


def _as_they_were(findings: Iterator[Finding], edited: Tree, original: Tree) -> Iterator[Finding]:
    """Moves findings from the edited text to the same code in the file as it was."""
    matchers: dict[Path, SequenceMatcher[str]] = {}
    for each in findings:
        if edited.searchable(each.path) == original.searchable(each.path):
            yield each
            continue
        old, new = (LINE.findall(tree.read(each.path).text) for tree in (original, edited))
        if each.path not in matchers:
            bare_old, bare_new = ([line.strip() for line in lines] for lines in (old, new))
            matchers[each.path] = SequenceMatcher(None, bare_old, bare_new, autojunk=False)
        row = min(each.line, len(new)) - 1
        kind, first, last, start, _ = next(
            block for block in matchers[each.path].get_opcodes() if block[3] <= row < block[4]
        )
        if kind == "equal":
            twin = first + row - start
        else:
            twin = max(
                range(first, last),
                key=lambda index: SequenceMatcher(None, old[index], new[row]).ratio(),
                default=min(first, len(old) - 1),
            )
        code = new[row][each.column - 1 :]
        columns = (old[twin].find(code[:size]) for size in (len(code), 12, 4))
        yield replace(each, line=twin + 1, column=next((c for c in columns if c >= 0), 0) + 1)
