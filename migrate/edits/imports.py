"""Adds the imports that the new code needs."""

import ast

from ..analysis.modules import Module, Scope
from ..analysis.syntax import is_docstring, parent
from .plan import Edits


def add_imports(edits: Edits) -> None:
    for module, file in list(edits.files.items()):
        lines = list(file.imports)
        needs_torch = not all(_sees_torch(scope) for scope in file.torch_users)
        if needs_torch:
            _add_torch(edits, module)
        imports = _merged(sorted(line for line in lines if line.startswith(("import ", "from "))))
        constants = [line for line in lines if not line.startswith(("import ", "from "))]
        vacated = [
            statement for statement in _leading_imports(module) if edits.is_edited(statement)
        ]
        if imports and vacated:
            edits.before(vacated[0], *imports)
        elif imports:
            _append(edits, module, imports)
        if constants:
            _append(edits, module, ["", *constants])


def _sees_torch(scope: Scope) -> bool:
    home = scope.lookup("torch")
    return home is not None and (
        home.outer is None
        or any(parent(parent(b) or b) is home.node for b in home.bindings["torch"])
    )


def _merged(lines: list[str]) -> list[str]:
    by_source: dict[str, list[str]] = {}
    for line in lines:
        source, _, name = line.rpartition("import ")
        by_source.setdefault(source or line, []).append(name)
    return [
        f"{source}import {', '.join(names)}" if source.startswith("from ") else source
        for source, names in by_source.items()
    ]


def _leading_imports(module: Module) -> list[ast.stmt]:
    """The imports above the first definition or use of anything imported."""
    found: list[ast.stmt] = []
    for statement in module.tree.body:
        inner = statement.body if isinstance(statement, ast.Try) else [statement]
        if any(isinstance(s, ast.Import | ast.ImportFrom) for s in inner):
            found.append(statement)
        elif isinstance(statement, ast.FunctionDef | ast.ClassDef) or (found and _uses(statement)):
            break
    return found


def _uses(statement: ast.stmt) -> bool:
    return any(isinstance(n, ast.Name) and n.id in ("amp", "apex") for n in ast.walk(statement))


def _add_torch(edits: Edits, module: Module) -> None:
    for statement in _leading_imports(module):
        names = [getattr(statement, "module", None) or ""]
        names += (
            [alias.name for alias in statement.names] if isinstance(statement, ast.Import) else []
        )
        if edits.is_edited(statement) or any(name.split(".")[0] == "torch" for name in names):
            edits.before(statement, "import torch")
            return
    _append(edits, module, ["import torch"])


def _append(edits: Edits, module: Module, lines: list[str]) -> None:
    body = module.tree.body
    if leading := _leading_imports(module):
        edits.after(leading[-1], *lines)
    elif is_docstring(body[0]):
        edits.after(body[0], "", *lines)
    else:
        edits.before(body[0], *lines, "", above_comments=True)
