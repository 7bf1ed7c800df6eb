"""Names a place in Markdown, as the reader of a pull request will find it."""

from __future__ import annotations

from pathlib import Path

from ..results import Cell, Result
from .comparison import Comparison, NewLine
from .context import Context
from .display import display_path
from .markup import code
from .repository import repository_root


class Places:
    """After a write, lines are those of the rewritten files. In a preview there are none yet."""

    def __init__(self, result: Result, context: Context) -> None:
        self.root = repository_root(result, context.cwd)
        self.written = context.written
        self.comparisons = {change.source.path: Comparison(change) for change in result.changes}

    def file(self, path: Path) -> str:
        return code(display_path(path, self.root))

    def of_old(self, path: Path, line: int, cell: Cell | None) -> str:
        if self.written and not cell and path in self.comparisons:
            line = self.comparisons[path].new_number(line)
        return self._named(path, line, cell)

    def of_new(self, path: Path, line: NewLine) -> str:
        cell = self.comparisons[path].change.source.place(line.old_number, 1).cell
        return self._named(path, line.number if self.written else line.old_number, cell)

    def _named(self, path: Path, line: int, cell: Cell | None) -> str:
        if cell:
            return f"{self.file(path)} cell {cell.number}"
        return code(f"{display_path(path, self.root)}:{line}")
