"""Shortens the functions that the rewrite left alone, which are most of a large file."""

import ast
import re
from collections.abc import Iterator
from typing import Any

from ...sources.lexing import split_lines
from .scopes import bound_by

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_WORD = re.compile(r"\w+")
_MATTERS_ELSEWHERE = re.compile(r"(?i)global|apex|\bamp\b")


def abridged(trees: list[ast.Module], texts: list[str]) -> list[ast.Module]:
    """Such a function only reads each global that it mentions, so no fault can hide in it."""
    versions = [dict(_functions(*each)) for each in zip(trees, texts, strict=True)]
    alike = set.intersection(*(set(each.values()) for each in versions))
    names = bound_by(*(statement for tree in trees for statement in tree.body))
    reads = {
        text: [ast.Name(name, ast.Load()) for name in names.intersection(_WORD.findall(text))]
        for text in alike
        if text.isascii() and not _MATTERS_ELSEWHERE.search(text)
    }
    bodies = {
        function: [ast.copy_location(ast.Expr(ast.List([*reads[text]], ast.Load())), function)]
        for functions in versions
        for function, text in functions.items()
        if text in reads
    }
    return [_with_bodies(tree, bodies) for tree in trees]


def _functions(tree: ast.Module, text: str) -> Iterator[tuple[ast.AST, str]]:
    lines, statements = split_lines(text), list(tree.body)
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            statements += statement.body
        elif isinstance(statement, _Function):
            yield statement, "\n".join(lines[statement.lineno - 1 : statement.end_lineno])


def _with_bodies(node: Any, bodies: dict[ast.AST, list[ast.Expr]]) -> Any:
    if node not in bodies and not isinstance(node, ast.Module | ast.ClassDef):
        return node
    body = bodies.get(node) or [_with_bodies(statement, bodies) for statement in node.body]
    return ast.copy_location(type(node)(**dict(ast.iter_fields(node)) | {"body": body}), node)
