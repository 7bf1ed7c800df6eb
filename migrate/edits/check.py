"""Checks a rewritten file before anything is written."""

import ast
import warnings
from collections import Counter

from pyflakes import checker, messages

from ..analysis.modules import Module, bound_name
from ..sources.notebooks import CrossesCells
from ..sources.parsing import old_syntax_in, parse

_UNDEFINED = (messages.UndefinedName, messages.UndefinedLocal, messages.UndefinedExport)


def fault_in(module: Module, text: str) -> str | None:
    """What is wrong with the new text that was not wrong with the old."""
    try:
        tree = parse(text)
    except SyntaxError as error:
        return f"the result does not compile ({error.msg})"
    if {old.description for old in old_syntax_in(tree)} - {
        old.description for old in old_syntax_in(module.tree)
    }:
        return "the result does not compile (invalid syntax)"
    if (problem := _compile_error(tree)) and not _compile_error(parse(module.source.text)):
        return f"the result does not compile ({problem})"
    try:
        module.source.encode(text)
    except UnicodeError:
        return "the result does not fit the file's encoding"
    except CrossesCells as error:
        return str(error)
    if undefined := _undefined(tree):
        before = _undefined(parse(module.source.text))
        imported = {bound_name(alias) for each in module.imports for alias in each.names}
        # `model = f(model)` may be all that binds a name which `%run` or a star import supplies.
        added = {name for name in undefined - before if name in imported or name not in before}
        known = set(module.names) - {name for name in added if _was_bound(module, name)}
        if new := sorted(name for name in added if name not in known):
            return f"the result leaves `{new[0]}` undefined"
    return None


def _was_bound(module: Module, name: str) -> bool:
    """False for a name that only a star import could have supplied."""
    return any(name in scope.bindings for scope in module.scopes)


def _compile_error(tree: ast.Module) -> str | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            compile(tree, "<rewritten>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError) as error:
        return str(error)
    return None


def _undefined(tree: ast.Module) -> Counter[str]:
    # With a star import in the file pyflakes stops reporting undefined names.
    tree.body = [
        s for s in tree.body if not (isinstance(s, ast.ImportFrom) and s.names[0].name == "*")
    ]
    try:
        found = checker.Checker(tree, withDoctest=False).messages
    except RecursionError:
        return Counter()
    return Counter(str(m.message_args[0]) for m in found if isinstance(m, _UNDEFINED))
