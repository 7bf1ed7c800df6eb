"""Code that raises on purpose, and the handlers that let training go on after it."""

import ast
import builtins
from collections.abc import Iterable, Iterator

from ..apex.availability import ends_the_program
from ..python.syntax import Jump, argument, constant, find, last_name


def raised_by(*code: ast.AST) -> Iterator[str]:
    """The names of the exceptions. A bare `raise` gives an empty one."""
    for node in find(ast.AST, *code):
        if isinstance(node, ast.Raise):
            yield last_name(getattr(node.exc, "func", node.exc) or node)
        elif isinstance(node, ast.Assert):
            yield "AssertionError"
        elif isinstance(node, ast.Call):
            is_strict = argument(node, None, "error_if_nonfinite")
            yield from ["RuntimeError"] if is_strict and constant(is_strict) is not False else []


def survives(handlers: Iterable[ast.ExceptHandler], error: str) -> bool:
    """Whether one of them may catch the error and go on."""
    return any(_catches(each.type, error) and _goes_on(each) for each in handlers)


def _goes_on(handler: ast.ExceptHandler) -> bool:
    jumps = any(isinstance(each, Jump) for each in find(ast.stmt, handler))
    return jumps or not ends_the_program(handler.body)


def _catches(kind: ast.expr | None, error: str) -> bool:
    if isinstance(kind, ast.Tuple):
        return any(_catches(each, error) for each in kind.elts)
    caught = getattr(builtins, last_name(kind), None) if kind else BaseException
    raised = getattr(builtins, error, None)
    if not (isinstance(caught, type) and isinstance(raised, type)):
        return caught is not KeyboardInterrupt
    return issubclass(raised, caught)
