"""What action.yml runs: one migration, reported in every form that a workflow can use."""

from __future__ import annotations

import os
import shlex
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click

from .cli.failures import failing_with_nothing_written
from .cli.rewrite import rewrite
from .configuration import Settings
from .job import Job
from .report import Context, render_report
from .report.display import count
from .report.github import workflow_command
from .results import Result
from .sources import settled, write_changes

_NOT_FOR_ARGS = {
    "diff": "--diff",
    "check": "--check",
    "report_format": "--format",
    "stdin_filename": "--stdin-filename",
}


def main() -> int:
    try:
        fail_on = _choice("fail-on", "changes", "manual", "never")
        writes = _choice("write", "true", "false") == "true"
        result = _migrate(writes)
    except click.ClickException as error:
        _annotate_failure(error.format_message())
        return 2
    reasons = []
    if result.changes and not writes and fail_on == "changes":
        reasons.append(f"`ampmigrate rewrite` would change {count(len(result.changes), 'file')}.")
    if not result.is_complete and fail_on != "never":
        reasons.append("Some of the migration is left to do by hand.")
    if reasons:
        _annotate_failure(" ".join([*reasons, "The job summary has the details."]))
    return 1 if reasons else 0


def _migrate(writes: bool) -> Result:
    parsed = _arguments()
    with failing_with_nothing_written(), ExitStack() as locks:
        job = Job.for_paths(parsed.pop("paths"), Settings(**parsed))
        locks.enter_context(settled(job.trees, writes=writes, notify=_annotate_notice))
        result = job.run(may_fork=True)
        context = Context(Path.cwd(), job.options, writes)
        # Every report is saved first, so that no failure of one can follow a write.
        folder = Path(tempfile.mkdtemp(prefix="ampmigrate-", dir=os.environ["RUNNER_TEMP"]))
        files = {"markdown": folder / "description.md", "json": folder / "report.json"}
        if sarif_file := _input("sarif-file"):
            files["sarif"] = Path(sarif_file)
            files["sarif"].parent.mkdir(parents=True, exist_ok=True)
        for report_format, path in files.items():
            path.write_bytes(render_report(report_format, result, context).encode())
        annotations = render_report("github", result, context)
        if writes:
            write_changes(result.changes, job.roots)
    _print(annotations)
    _append("GITHUB_STEP_SUMMARY", files["markdown"].read_bytes())
    outcomes = Counter(finding.outcome for finding in result.findings)
    outputs = {
        "changed-files": len(result.changes),
        "setups": len(result.setups),
        "manual-findings": outcomes["manual"],
        "description-file": files["markdown"],
        "json-file": files["json"],
    }
    _append("GITHUB_OUTPUT", "".join(f"{k}={value}\n" for k, value in outputs.items()).encode())
    return result


def _arguments() -> dict[str, Any]:
    """The inputs are parsed by the `rewrite` command itself, so that it accepts the same."""
    paths = [line.strip() for line in _input("paths").split("\n") if line.strip()] or ["."]
    try:
        flags = shlex.split(_input("args"))
    except ValueError as error:
        raise click.UsageError(f"The input `args` cannot be split: {error}.") from None
    parsed = rewrite.make_context("rewrite", [*flags, "--", *paths], help_option_names=[])
    for name, flag in _NOT_FOR_ARGS.items():
        if parsed.get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE:
            raise click.UsageError(f"The input `args` cannot hold {flag}: the action decides that.")
    return {name: value for name, value in parsed.params.items() if name not in _NOT_FOR_ARGS}


def _input(name: str) -> str:
    return os.environ.get("INPUT_" + name.upper().replace("-", "_"), "").strip()


def _choice(name: str, *choices: str) -> str:
    if (value := _input(name)) not in choices:
        raise click.UsageError(f"The input `{name}` must be {' or '.join(choices)}, not {value!r}.")
    return value


def _annotate_notice(message: str) -> None:
    _print(workflow_command("notice", message, title="ampmigrate"))


def _annotate_failure(message: str) -> None:
    _print(workflow_command("error", message, title="ampmigrate"))


def _print(text: str) -> None:
    click.echo(text.encode(errors="backslashreplace"), nl=False)  # A file's name may not be UTF-8.


def _append(variable: str, content: bytes) -> None:
    with open(os.environ[variable], "ab") as file:
        file.write(content)


if __name__ == "__main__":
    sys.exit(main())
