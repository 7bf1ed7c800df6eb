"""Edits to source text, addressed by ast node. Bytes outside an edit never change."""

from .plan import Edits, Line, Moved, Part

__all__ = ["Edits", "Line", "Moved", "Part"]
