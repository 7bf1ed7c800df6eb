"""Presents a result as text, JSON or a patch."""

from .diff import patch_base, render_diff, style_diff
from .json import render_json
from .text import render_text

__all__ = ["patch_base", "render_diff", "render_json", "render_text", "style_diff"]
