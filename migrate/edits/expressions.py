"""Makes the edits that lie within a statement, and builds new code from text and nodes."""

import ast
from collections import defaultdict
from typing import Any

from ..analysis.python.syntax import ancestors
from . import brackets, items
from .layout import Layout
from .pairing import Twins, swapped
from .plan import Conflict, Line, Moved, NodeEdit, Part
from .templates import Template
from .trivia import BlockItem


class Expressions:
    def __init__(self, layout: Layout, twins: Twins, edits: dict[ast.AST, NodeEdit]) -> None:
        self.layout = layout
        self.twins = twins
        self.edits = edits
        self._children: dict[ast.AST | None, list[ast.AST]] = defaultdict(list)
        for node in twins:
            self._children[next((a for a in ancestors(node) if a in twins), None)].append(node)

    def edited(self, node: ast.AST) -> Any:
        """The node's twin with every edit in it, and with the brackets and comma around it."""
        edit, old = self.edits.get(node, NodeEdit()), self._edited_inside(node)
        if sum(node not in parts for parts in edit.replacements) > 1:
            raise Conflict(node)
        new, around = brackets.peeled(old)
        # A whole replacement goes first, so that a `.float()` lands on its result.
        for parts in sorted(edit.replacements, key=lambda parts: node in parts):
            template = Template(self.layout)
            for part in parts:
                template.put(new) if part is node else self._add(template, part)
            new = template.in_place_of(old)
        for call in edit.methods:
            template = Template(self.layout)
            template.put(brackets.within(new, around[:1] or brackets.PLAIN))
            template.write(call)
            new, around = template.in_place_of(old), around[1:]
        return items.ending_like(old, brackets.within(new, around))

    def lines(self, lines: list[Line], comment: str = "") -> list[BlockItem]:
        """New statements. The comment goes on their last line."""
        if not lines:
            return []
        template = Template(self.layout)
        for index, line in enumerate(lines):
            template.write(self.layout.newline if index else "")
            for part in (line,) if isinstance(line, str) else line:
                self._add(template, part)
        template.write(comment)
        return template.statements()

    def _add(self, template: Template, part: Part) -> None:
        if isinstance(part, str):
            template.write(part)
        else:
            new = self._edited_inside(part.node) if isinstance(part, Moved) else self.edited(part)
            template.put(brackets.peeled(new)[0], may_need_brackets=True)

    def _edited_inside(self, node: ast.AST) -> Any:
        """With the edits to its children and its lists, but not replaced."""
        edit = self.edits.get(node, NodeEdit())
        children = {self.twins[child]: self.edited(child) for child in self._children[node]}
        new: Any = swapped(self.twins[node], children)
        if edit.removed:
            new = items.without_items(new, node, edit.removed)
        if edit.added:
            new = items.with_additions(new, edit.added)
        if edit.decorators:
            new = items.with_decorators(new, vars(node)["decorator_list"], edit.decorators)
        return new
