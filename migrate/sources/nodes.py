"""As `ast.iter_child_nodes` and `ast.walk`, but quick for a tree that is walked many times.

They leave out `Load` and `Store`, which would be a third of all nodes.
"""

import ast
from collections.abc import Sequence

_LEAVES = frozenset({ast.Name, ast.Constant})
_PLAIN = frozenset({"ctx", "attr", "arg", "type_comment", "kwd_attrs"})
_WITH_GAPS = ("keys", "kw_defaults")
KINDS = [each for each in vars(ast).values() if type(each) is type and issubclass(each, ast.AST)]
_FIELDS = {
    kind: [name for name in kind._fields if name not in _PLAIN]
    for kind in KINDS
    if kind not in (ast.Global, ast.Nonlocal)
}


def children(node: ast.AST) -> Sequence[ast.AST]:
    if type(node) in _LEAVES:
        return ()
    fields = node.__dict__
    found: list[ast.AST] | None = fields.get("child_nodes")
    if found is None:
        found = fields["child_nodes"] = []
        for name in _FIELDS.get(type(node), ()):
            value = fields.get(name)
            if type(value) is list:
                found += filter(None, value) if name in _WITH_GAPS else value
            elif isinstance(value, ast.AST):
                found.append(value)
    return found


def walk(root: ast.AST) -> Sequence[ast.AST]:
    found: list[ast.AST] | None = root.__dict__.get("all_nodes")
    if found is None:
        found = root.__dict__["all_nodes"] = [root]
        for node in found:
            if type(node) not in _LEAVES:
                found += children(node)
    return found
