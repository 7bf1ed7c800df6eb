"""The functions and classes of a file, and the names that each binds."""

import ast
from collections import Counter
from collections.abc import Iterator, Sequence

from ...sources.nodes import children, walk

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Owner = ast.Module | Definition
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp

_DEFINITIONS = {ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef}
_BINDERS = {ast.comprehension, ast.Name, ast.alias, ast.ExceptHandler, *_DEFINITIONS}
_BINDERS |= {ast.MatchAs, ast.MatchStar, ast.MatchMapping}


def own_nodes(*roots: ast.AST) -> list[ast.AST]:
    """In the order of the text, less the bodies of definitions."""
    found: list[ast.AST] = []
    for root in roots:
        if (nodes := root.__dict__.get("own_nodes")) is None:
            nodes = root.__dict__["own_nodes"] = []
            stack = [root]
            while stack:
                nodes.append(node := stack.pop())
                if type(node) is not ast.Name:
                    stack += _children(node)[::-1]
        found += nodes
    return found


def _children(node: ast.AST) -> Sequence[ast.AST]:
    if type(node) in _DEFINITIONS:
        return [child for child in children(node) if not isinstance(child, ast.stmt)]
    return children(node)


def scopes_of(owner: Owner, name: str = "") -> Iterator[tuple[str, Owner]]:
    """Each under a dotted name that the same scope has in the other version of the file."""
    yield name, owner
    namesakes: Counter[str] = Counter()
    for node in own_nodes(*owner.body):
        if type(node) in _DEFINITIONS and isinstance(node, Definition):
            suffix = "'" * namesakes[node.name]
            namesakes[node.name] += 1
            yield from scopes_of(node, f"{name}.{node.name}{suffix}")


def bound_by(*roots: ast.AST) -> set[str]:
    """The names that these statements bind in their own scope."""
    found: set[str] = set()
    elsewhere: set[ast.AST] = set()
    for node in [each for each in own_nodes(*roots) if type(each) in _BINDERS]:
        if type(node) is ast.Name:
            if type(node.ctx) is ast.Store and node not in elsewhere:
                found.add(node.id)
        elif isinstance(node, ast.comprehension):
            elsewhere.update(walk(node.target))
        elif isinstance(node, ast.alias):
            found.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, Definition | ast.ExceptHandler | ast.MatchAs | ast.MatchStar):
            found.add(node.name or "")
        elif isinstance(node, ast.MatchMapping):
            found.add(node.rest or "")
    return found - {""}


def parameters_of(owner: ast.AST) -> set[str]:
    spec = getattr(owner, "args", None)
    nodes = children(spec) if isinstance(spec, ast.arguments) else ()
    return {node.arg for node in nodes if isinstance(node, ast.arg)}


def read_by(node: ast.AST, hidden: frozenset[str] = frozenset()) -> Iterator[str]:
    """The names that an expression or a simple statement reads from its scope."""
    if isinstance(node, ast.Name):
        if not isinstance(node.ctx, ast.Store) and node.id not in hidden:
            yield node.id
        return
    if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id
    elif isinstance(node, ast.Lambda):
        hidden |= parameters_of(node)
    elif isinstance(node, Comprehension):
        targets = (n for each in node.generators for n in walk(each.target))
        hidden |= {target.id for target in targets if isinstance(target, ast.Name)}
    for child in _children(node):
        yield from read_by(child, hidden)
