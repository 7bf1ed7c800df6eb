"""Inserts, removes, wraps and unwraps statements."""

import ast
import re
from dataclasses import dataclass
from itertools import combinations, islice
from typing import Any

import libcst as cst

from ..analysis.python.syntax import ancestors, blocks, is_pure
from ..sources.lexing import CONTINUATION
from . import trivia
from .expressions import Expressions
from .pairing import descendants, swapped
from .plan import Conflict, Line, Part, StatementEdit
from .trivia import BlockItem, has_code

_NO_EDIT = StatementEdit()


@dataclass
class _Row:
    """A statement, or several that share a line, with the comments and blank lines above it."""

    statements: list[ast.stmt]
    above: list[BlockItem]
    lines: list[BlockItem]


@dataclass
class _Clause:
    """`else:` or another header, with its block. An `elif` is a block of one `if`."""

    block: list[ast.stmt]
    node: Any
    lines: list[BlockItem]
    indent: str
    is_elif: bool = False


class Statements:
    def __init__(self, expressions: Expressions, edits: dict[ast.stmt, StatementEdit]) -> None:
        self.new = expressions.lines
        self.replaced = expressions.edits
        self.unit = expressions.layout.indent_unit
        self.edits = edits
        self.dirty = {above for node in edits for above in (node, *ancestors(node))}
        self.wrap_ends = {last for edit in edits.values() for last, _ in edit.wraps}

    def block(self, block: list[ast.stmt], suite: Any, indent: str) -> list[BlockItem]:
        """The edited lines of a block, whose twin is `suite`."""
        if isinstance(suite, cst.SimpleStatementSuite):
            return self._joined(self._wrapped(self._split(block, suite), indent), [], indent)
        rows: list[_Row] = []
        above: list[BlockItem] = []
        pending = iter(block)
        for line in trivia.flattened(suite):
            if isinstance(line, cst.EmptyLine):
                above.append(line)
                continue
            stray: list[BlockItem] = []
            if isinstance(line, cst.SimpleStatementLine):
                sharing = list(islice(pending, len(line.body)))
                whole = self._stays_whole(sharing)
                own = [_Row(sharing, [], [line])] if whole else self._split(sharing, line)
            else:
                statement = next(pending)
                own = [_Row([statement], [], self._compound(statement, line, indent))]
                if statement in self.dirty:
                    stray = trivia.left_behind(line, own[0].lines, self.unit)
            if trivia.ends_in_form_feed(above):  # It is part of the statement's line.
                feed = above.pop()
                own[0].lines = own[0].lines and [feed, *own[0].lines]
            own[0].above, above = above, stray
            rows += own
        return self._joined(self._wrapped(rows, indent), above, indent)

    def _edit(self, statement: ast.stmt) -> StatementEdit:
        return self.edits.get(statement, _NO_EDIT)

    def _stays_whole(self, sharing: list[ast.stmt]) -> bool:
        """Whether no statement on the line is substituted, and nothing comes between them."""
        edits = list(map(self._edit, sharing))
        return (
            all(edit.substitute is None for edit in edits)
            and not any(edit.before or edit.above_comments or edit.wraps for edit in edits[1:])
            and not any(edit.after for edit in edits[:-1])
            and self.wrap_ends.isdisjoint(sharing[:-1])
        )

    def _split(
        self, sharing: list[ast.stmt], line: cst.SimpleStatementLine | cst.SimpleStatementSuite
    ) -> list[_Row]:
        """A row for each statement of a line. The last keeps the comment."""
        new = list(self._edit(sharing[0]).substitute or ())
        if new[-1:] == [(each,) for each in sharing] and isinstance(line, cst.SimpleStatementLine):
            return [_Row(sharing, [], [*self.new(new[:-1]), line])]  # It only gains lines above.
        rows, end, semicolon = [], line.trailing_whitespace, line.body[-1].semicolon
        if isinstance(semicolon, cst.Semicolon):
            end = end.with_changes(whitespace=semicolon.whitespace_after)
        for statement, small in zip(sharing, line.body, strict=True):
            own = end if statement is sharing[-1] and end.comment else cst.TrailingWhitespace()
            substitute, lines = self._edit(statement).substitute, list[BlockItem]()
            if substitute is None:
                small = small.with_changes(semicolon=cst.MaybeSentinel.DEFAULT)
                lines = [cst.SimpleStatementLine([small], trailing_whitespace=own)]
            elif own.comment and not trivia.ABOUT_APEX.search(own.comment.value):
                lines = self.new(substitute, own.whitespace.value + own.comment.value)
            else:
                lines = self.new(substitute)
            rows.append(_Row([statement], [], lines))
        return rows

    def _wrapped(self, rows: list[_Row], indent: str) -> list[_Row]:
        """Fold each wrapped run into one row. What goes before or after the run stays outside."""
        wraps = [
            (first, next(i for i, row in enumerate(rows) if last in row.statements), header)
            for first, row in enumerate(rows)
            for last, header in self._edit(row.statements[0]).wraps
        ]
        for (first, last, _), (begin, end, _) in combinations(wraps, 2):
            if first < begin <= last < end:
                raise Conflict(rows[begin].statements[0])
        covered = dict(enumerate(rows))
        for first, last, header in sorted(wraps, key=lambda wrap: wrap[1] - wrap[0]):
            run = [covered.pop(i) for i in range(first, last + 1) if i in covered]
            above, run[0].above = run[0].above, []
            body = self._joined(run, [], indent, outer_lines=False)
            body = _shifted(body, indent, indent + self.unit)
            lines = self._headed(header, body) if body else []
            covered[first] = _Row([s for row in run for s in row.statements], above, lines)
        return [covered[i] for i in sorted(covered)]

    def _headed(self, header: Line, body: list[BlockItem], unit: str | None = None) -> list[Any]:
        statement: Any = self.new([header, "\tpass"])[0]
        suite = trivia.refilled(statement.body.with_changes(indent=unit), body)
        return [statement.with_changes(body=suite)]

    def _joined(
        self, rows: list[_Row], tail: list[BlockItem], indent: str, outer_lines: bool = True
    ) -> list[BlockItem]:
        """With the lines that go before and after each row, and no gap where one has gone."""
        out: list[BlockItem] = []
        after_removal = False
        for row in [*rows, _Row([], tail, [])]:
            above, lines = list(row.above), row.lines
            if row.statements:
                opening, closing = self._edit(row.statements[0]), self._edit(row.statements[-1])
                opens_file = not (out or indent)  # The comments there are about the file.
                if outer_lines or row is not rows[0]:
                    at = len(above) - (0 if opens_file else len(trivia.attached(above)))
                    above[at:at] = self.new(opening.above_comments)
                    lines = self.new(opening.before) + lines
                if outer_lines or row is not rows[-1]:
                    lines = lines + self.new(closing.after)
                if not lines and not opens_file:
                    above = trivia.without_apex_comments(above)
                elif not (
                    row.lines or opens_file or has_code(lines[:1])
                ):  # A new function follows.
                    above = trivia.without_apex_comments(above)
                    del above[len(above) - trivia.blank_run(reversed(above)) :]
            if after_removal:
                spare = trivia.blank_run(reversed(out))
                del above[: min(spare if out else len(above), trivia.blank_run(above))]
                if not row.statements and not above:
                    del out[len(out) - spare :]
            out += above + lines
            after_removal = not lines
        return out

    def _compound(self, statement: ast.stmt, twin: Any, indent: str) -> list[BlockItem]:
        edit = self._edit(statement)
        if edit.substitute is not None:
            return self.new(edit.substitute)
        if not edit.keep_only and self.dirty.isdisjoint(s for b in blocks(statement) for s in b):
            return [twin]
        clauses = self._clauses(statement, twin, indent)
        is_emptied = not has_code(clauses[0].lines)
        if isinstance(statement, ast.Try) and (edit.keep_only or is_emptied):
            kept = edit.keep_only or [statement.orelse, statement.finalbody]
            return _unwrapped(clauses, kept, indent)
        if edit.keep_only:
            lines = _unwrapped(clauses, edit.keep_only, indent)
            return lines and trivia.remarks(_comments(clauses, edit.keep_only), lines) + lines
        if isinstance(statement, ast.If):
            return self._if(statement, *clauses)
        return [swapped(twin, {clause.node.body: self._suite(clause) for clause in clauses})]

    def _clauses(self, statement: ast.stmt, twin: Any, indent: str) -> list[_Clause]:
        if isinstance(twin, cst.Match):
            nodes, indent = list[Any](twin.cases), indent + (twin.indent or self.unit)
        else:
            closing = [getattr(twin, field, None) for field in ("orelse", "finalbody")]
            nodes = [twin, *getattr(twin, "handlers", ()), *filter(None, closing)]
        clauses = []
        for block, node in zip(blocks(statement), nodes, strict=True):
            if isinstance(node, cst.If) and node is not twin:
                *above, branch = trivia.detached(node)
                row = _Row(block, [], self._compound(block[0], branch, indent))
                lines = self._joined(self._wrapped([row], indent), [], indent)
                clauses.append(_Clause(block, node, lines and above + lines, indent, is_elif=True))
            else:
                inner = indent + (getattr(node.body, "indent", None) or self.unit)
                clauses.append(_Clause(block, node, self.block(block, node.body, inner), inner))
        return clauses

    def _suite(self, clause: _Clause) -> cst.BaseSuite:
        old: cst.BaseSuite = clause.node.body
        if self.dirty.isdisjoint(clause.block):
            return old
        indented = old if isinstance(old, cst.IndentedBlock) else cst.IndentedBlock([])
        return trivia.refilled(indented, clause.lines)

    def _if(self, statement: ast.If, first: _Clause, other: _Clause | None = None) -> list[Any]:
        """Without the branches that the edits have emptied."""
        other = other if other and has_code(other.lines) else None
        if not has_code(first.lines):
            if not other and is_pure(statement.test):
                return []
            if other and not other.is_elif:
                header = ("if ", *self._negated(statement.test), ":")
                return self._headed(header, other.lines, getattr(other.node.body, "indent", None))
        return [
            first.node.with_changes(body=self._suite(first), orelse=other and self._else(other))
        ]

    def _else(self, clause: _Clause) -> Any:
        if not clause.is_elif:
            return clause.node.with_changes(body=self._suite(clause))
        *above, last = clause.lines
        if isinstance(last, cst.If) and not has_code(above):
            return last.with_changes(leading_lines=above)
        branch, comments = clause.block[0], clause.node.leading_lines
        only_else = StatementEdit(keep_only=[getattr(branch, "orelse", [])])
        if isinstance(clause.node.orelse, cst.Else) and self._edit(branch) == only_else:
            final = self._else(self._clauses(branch, clause.node, clause.indent)[-1])
            return final.with_changes(leading_lines=[*comments, *final.leading_lines])
        body = _shifted(clause.lines[len(comments) :], clause.indent, clause.indent + self.unit)
        return cst.Else(trivia.refilled(cst.IndentedBlock([]), body), leading_lines=comments)

    def _negated(self, test: ast.expr) -> tuple[Part, ...]:
        if test not in self.replaced or not self.replaced[test].replacements:
            if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
                return (test.operand,)
            if isinstance(test, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
                return ("not ", test)
        return ("not (", test, ")")


def _unwrapped(clauses: list[_Clause], kept: list[list[ast.stmt]], indent: str) -> list[BlockItem]:
    lines: list[BlockItem] = []
    for clause in (clause for clause in clauses if clause.block in kept):
        lines += _shifted(clause.lines[trivia.blank_run(clause.lines) :], clause.indent, indent)
    return lines


def _comments(clauses: list[_Clause], kept: list[list[ast.stmt]]) -> list[cst.Comment]:
    """Those on the headers, and in a dropped branch that mirrors the kept one."""
    mirrors = len(clauses) == 2 and len(clauses[0].block) == len(clauses[1].block)
    nodes: list[cst.CSTNode] = []
    for clause in clauses:
        if not clause.is_elif:
            suite = clause.node.body
            later = [other.node for other in clauses]
            nodes += [each for each in clause.node.children if each not in (suite, *later)]
            nodes += [suite.header] if isinstance(suite, cst.IndentedBlock) else []
        nodes += clause.lines if mirrors and clause.block not in kept else []
    return [comment for node in nodes for comment in descendants(node, cst.Comment)]


def _shifted(lines: list[BlockItem], old: str, new: str) -> list[BlockItem]:
    """LibCST indents all but the lines that follow a backslash."""
    shift = _Shift(old, new)
    return [cst.ensure_type(line.visit(shift), type(line)) for line in lines]


class _Shift(cst.CSTTransformer):
    def __init__(self, old: str, new: str) -> None:
        self.margin, self.new = re.compile(f"({CONTINUATION.pattern}){old}"), new

    def leave_SimpleWhitespace(self, original_node: Any, updated_node: Any) -> Any:
        return cst.SimpleWhitespace(self.margin.sub(rf"\g<1>{self.new}", updated_node.value))
