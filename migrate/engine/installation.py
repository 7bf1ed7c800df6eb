"""The last stage of a run: what it takes to install the project as it now is.

It looks at the whole tree, since a setup.py or a requirements file may serve several of its parts.
"""

import os
from collections.abc import Container, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from .. import codes
from ..analysis.extensions.after_replacing import AfterReplacing
from ..analysis.project.index import Project
from ..analysis.python.flow import Flow
from ..analysis.python.modules import module_of
from ..analysis.python.syntax import unique
from ..checks.output.remains import apex_imports_left
from ..checks.output.unbound import newly_unbound
from ..checks.output.validity import why_invalid
from ..edits import Conflict, edited_text
from ..options import Options
from ..results import Change, Finding, Outcome, Result
from ..rules.apex_api.imports import Imports
from ..rules.installation.install_lines import find_leftovers, instructions_in_readmes
from ..rules.installation.remaining_imports import report_remaining
from ..rules.installation.requirements import (
    lines_requiring,
    lists_dependencies,
    may_install,
    without_lines,
)
from ..rules.installation.setup_scripts import stop_building
from ..rules.installation.torch_pins import can_raise_pins, old_pins, with_pins_raised
from ..rules.plan import Plan, finding
from ..sources import SourceFile, Tree, UnreadableSource
from ..sources.parsing import parse
from ..sources.tree import under

_APEX = r"(nvidia[-_])?apex"
_MAY_NEED_APEX = (codes.APEX_BY_NAME, codes.COMPILED_APEX, codes.NOTEBOOK, codes.UNREADABLE_FILE)


def with_installation(result: Result, tree: Tree, options: Options) -> Result:
    result = replace(result, findings=result.findings + find_leftovers(tree))
    if not (result.changes or options.extensions or options.upgrade):
        return result
    try:
        return _installable(result, tree, options)
    except Exception as error:
        # The migration is right without this stage.
        if not result.changes or os.environ.get("AMPMIGRATE_TRACEBACK"):
            raise
        message = (
            f"the search for compiled imports and requirements failed with {type(error).__name__};"
            " this is a bug in ampmigrate"
        )
        failure = Finding(
            result.changes[0].source.path, 1, 1, codes.INTERNAL_ERROR.id, "manual", message
        )
        return replace(result, findings=[*result.findings, failure])


def _installable(result: Result, tree: Tree, options: Options) -> Result:
    stage = _Installation(result, tree)
    stage.findings += report_remaining(stage.compiled, options)
    if options.extensions:
        stage.stop_idle_builds()
        for family in stage.compiled.idle_packages():
            stage.drop(family.package.replace("_", "[-_]"), f"`{family.package}`", ())
    if options.upgrade:
        stage.drop(_APEX, "Apex", stage.files_needing_apex())
    stage.raise_torch_pins(edits=options.upgrade)
    stage.findings += instructions_in_readmes(tree)
    return replace(result, changes=list(stage.changes.values()), findings=stage.findings)


class _Installation:
    def __init__(self, result: Result, tree: Tree) -> None:
        self.result, self.tree = result, tree
        self.changes = {change.source.path: change for change in result.changes}
        self.findings = list(result.findings)
        texts = {path: change.text for path, change in self.changes.items()}
        self.compiled = AfterReplacing(Project(tree), texts)

    def stop_idle_builds(self) -> None:
        idle = self.compiled.idle_builds()
        for path in filter(self.tree.is_target, unique(build.path for build in idle)):
            own = [build for build in idle if build.path == path]
            text = self._without_builds(path, {build.name for build in own})
            if text is not None:
                self.changes[path] = Change(self.tree.read(path), text)
            outcome: Outcome = "note" if text is None else "native"
            action = "take it out of this file" if text is None else "it is no longer built"
            for build in own:
                message = f"nothing imports `{build.name}` any more, so {action}"
                self.findings.append(finding(codes.NO_LONGER_BUILT, outcome, build.call, message))

    def _without_builds(self, path: Path, names: set[str]) -> str | None:
        after, plan = self.compiled.after, Plan()
        builds = [build for build in after.builds.all if build.path == path]
        going = [build for build in builds if build.name in names]
        imports = Imports(Flow(after.project), plan, [])
        if not (going and stop_building(imports, going, is_all=going == builds)):
            return None
        module = module_of(going[0].call)
        try:
            text = edited_text(module, plan.edits.files[module])
        except Conflict:
            if os.environ.get("AMPMIGRATE_TRACEBACK"):
                raise
            return None
        with suppress(SyntaxError):
            old, new = parse(module.source.text), parse(text)
            if not (why_invalid(module.source, old, new, text) or newly_unbound(old, new)):
                return text
        return None

    def files_needing_apex(self) -> set[Path]:
        ids = {code.id for code in _MAY_NEED_APEX}
        named = {each.path for each in self.findings if each.code in ids}
        return named | set(apex_imports_left(self.tree, self.result))

    def drop(self, package: str, title: str, users: Container[Path]) -> None:
        """From each list of dependencies that serves none of the `users`."""
        for source, text in self._installers():
            path = source.path
            is_list = lists_dependencies(path, text)
            lines = lines_requiring(package, path, source.text) if is_list else []
            if lines and not (users and any(each in users for each in self._served_by(path))):
                text = without_lines(text, lines_requiring(package, path, text))
                self.changes[path] = Change(source, text)
                self._report_dropped(path, lines, title)

    def raise_torch_pins(self, edits: bool) -> None:
        """In each file that installs torch for a migrated setup."""
        migrated = {
            p for each in self.result.setups if each.outcome != "manual" for p in each.files
        }
        for source, text in self._installers() if migrated else ():
            path, pins = source.path, list(old_pins(source.path, source.text))
            if not pins or migrated.isdisjoint(self._served_by(path)):
                continue
            written = " and ".join(f"`{pin.written}`" for pin in pins)
            wanted = " and ".join(unique(f"`{pin.wanted}`" for pin in pins))
            outcome: Outcome = "note"
            message = f"the rewritten code does not run with {written}; require {wanted}"
            if edits and can_raise_pins(path):
                self.changes[path] = Change(source, with_pins_raised(path, text))
                outcome, message = "native", f"changed {written} to {wanted}, for `torch.amp`"
            code = codes.OLD_TORCH_REQUIRED.id
            self.findings.append(Finding(path, pins[0].line, 1, code, outcome, message))

    def _installers(self) -> Iterator[tuple[SourceFile, str]]:
        """Each list of dependencies, Dockerfile or script, with its text as changed so far."""
        paths = filter(may_install, (*self.tree.other_files, *self.tree.files))
        for path in filter(self.tree.is_target, paths):
            with suppress(UnreadableSource):
                source = self.tree.read(path)
                yield source, self.changes[path].text if path in self.changes else source.text

    def _report_dropped(self, path: Path, lines: list[int], title: str) -> None:
        outdated = {(path, line, codes.INSTALLS_APEX.id) for line in lines}
        self.findings = [f for f in self.findings if (f.path, f.line, f.code) not in outdated]
        message = f"removed this requirement, since nothing in the project imports {title}"
        code = codes.REQUIREMENT_REMOVED.id
        self.findings += (Finding(path, line, 1, code, "native", message) for line in lines)

    def _served_by(self, listing: Path) -> list[Path]:
        """The files under the nearest folder that has code, and all that they import."""
        tree, project = self.tree, self.compiled.after.project
        folder = next((each for each in listing.parents if under(each, tree.files)), tree.root)
        own = under(folder, tree.files)
        served = own if folder == tree.root else project.loaded_by(own)
        return [*served, *under(folder, tree.other_files)]
