"""The JSON report. Its fields are a public contract."""

from __future__ import annotations

import json
from pathlib import Path

from ..results import Result
from .display import display_path


def render_json(result: Result, cwd: Path) -> str:
    report = {
        "version": 1,
        "changed": [
            display_path(path, cwd)
            for path in sorted(change.source.path for change in result.changes)
        ],
        "setups": [
            {"path": display_path(setup.path, cwd), "line": setup.line, "outcome": setup.outcome}
            for setup in sorted(result.setups)
        ],
        "findings": [
            {
                "code": finding.code,
                "path": display_path(finding.path, cwd),
                "line": finding.line,
                "column": finding.column,
                "outcome": finding.outcome,
                "message": finding.message,
            }
            for finding in sorted(result.findings)
        ],
    }
    return json.dumps(report, indent=2) + "\n"
