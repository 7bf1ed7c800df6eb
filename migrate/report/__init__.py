"""Presents a result as a report in one of several formats, or as a patch."""

from collections.abc import Callable

from ..results import Result
from .context import Context
from .diff import patch_base, render_diff, style_diff
from .github import render_github
from .json import render_json
from .markdown import render_markdown
from .sarif import render_sarif
from .text import render_text

__all__ = ["Context", "patch_base", "render_diff", "render_report", "style_diff"]

_RENDERERS: dict[str, Callable[[Result, Context], str]] = {
    "text": render_text,
    "json": render_json,
    "markdown": render_markdown,
    "github": render_github,
    "sarif": render_sarif,
}


def render_report(report_format: str, result: Result, context: Context) -> str:
    return _RENDERERS[report_format](result, context)
