"""Every place where the project uses something of Apex's, under whatever name."""

import ast
from dataclasses import dataclass

from ..project.index import Project
from ..python import values as v
from ..python.bindings import reaching
from ..python.flow import Flow
from ..python.modules import Module, bound_name, module_of, place, scope_of
from ..python.syntax import call_of, find, last_name, parent, root_name, statement_of, unique
from .names import PORTED_MODULES, apex_aliases, is_apex, starred_names


@dataclass(frozen=True)
class Reference:
    node: ast.expr
    """The whole of `amp.scale_loss`, or a bare `amp` that is used as a value."""
    name: str

    @property
    def call(self) -> ast.Call | None:
        return call_of(self.node)

    @property
    def is_amp(self) -> bool:
        return self.name == "apex.amp" or self.name.startswith("apex.amp.")

    @property
    def asks_for_kernels(self) -> bool:
        """On the shim it tells whether `import amp_C` works, and those imports are rewritten."""
        is_applier = self.name.endswith(".multi_tensor_applier.available")
        return is_applier and last_name(self.node) == "available"


def apex_modules(project: Project) -> list[Module]:
    candidates = unique(m for word in ("apex", *PORTED_MODULES) for m in project.search(word))
    return [module for module in candidates if any(map(apex_aliases, module.imports))]


def find_references(flow: Flow, modules: list[Module]) -> list[Reference]:
    identifiers: list[str] = []
    for statement in (s for module in modules for s in module.imports):
        for alias in apex_aliases(statement):
            starred = starred_names(statement)
            identifiers += sorted(starred) if alias.name == "*" else [bound_name(alias)]
    identifiers = unique(identifiers)
    found: dict[ast.expr, Reference] = {}
    for identifier in identifiers:
        following: list[str] = []
        for module in flow.project.search(identifier):
            aliases = [
                a for s in module.imports for a in s.names if a.name == identifier and a.asname
            ]
            following += [bound_name(a) for a in aliases if _apex_name(flow.bound(a))]
            for mention in module.mentions(identifier):
                if reference := _widest(flow, mention):
                    found[reference.node] = reference
                    following += [] if reference.call else _carriers(flow, reference.node)
        identifiers += [name for name in unique(following) if name not in identifiers]
    return sorted(found.values(), key=lambda reference: place(reference.node))


def _carriers(flow: Flow, node: ast.expr) -> list[str]:
    """Also what the callers assign it to, if it is returned."""
    is_returned = isinstance(statement_of(node), ast.Return)
    callers = flow.calls.callers(scope_of(node)) if is_returned else []
    return [
        name
        for each in (node, *(site.call for site in callers))
        for name in flow.calls.carriers(each)
    ]


def _apex_name(values: tuple[v.Value, ...]) -> str | None:
    return next((x.name for x in values if isinstance(x, v.External) and is_apex(x.name)), None)


def _widest(flow: Flow, node: ast.expr) -> Reference | None:
    name = _apex_name(flow.values(node))
    above = parent(node)
    if name is None and _is_forgotten_import(node, flow):
        name = "apex.amp"
    while name and isinstance(above, ast.Attribute):
        name = _apex_name(flow.values(above)) or f"{name}.{above.attr}"
        node, above = above, parent(above)
    return Reference(node, name) if name else None


def _is_forgotten_import(node: ast.expr, flow: Flow) -> bool:
    """`amp.scale_loss` in a function that cannot see the file's import of `amp`.

    Any other use would raise there, unless the file does something like `globals()["amp"] = amp`.
    """
    above = parent(node)
    return (
        isinstance(node, ast.Name)
        and node.id == "amp"
        and any(bound_name(a) == "amp" for s in module_of(node).imports for a in apex_aliases(s))
        and not reaching(node)
        and not flow.values(node)
        and isinstance(above, ast.Attribute)
        and bool(above.attr in ("scale_loss", "master_params") or module_of(node).lookups_by_name)
    )


def users_of(project: Project, alias: ast.alias, references: list[Reference]) -> list[Reference]:
    """Those of the references that get their name from this import."""
    names = starred_names(statement_of(alias)) if alias.name == "*" else {bound_name(alias)}
    found, beside = [], project.programs.beside(module_of(alias).path)
    for reference in (each for each in references if module_of(each.node).path in beside):
        root = root_name(reference.node)
        spelled = [root, *find(ast.Attribute, reference.node)] if root else []
        is_named = any(last_name(part) in names for part in spelled)
        if root and is_named and _may_come_from(project, root, alias):
            found.append(reference)
    return found


def _may_come_from(project: Project, name: ast.Name, alias: ast.alias) -> bool:
    bindings, home = reaching(name), module_of(alias)
    if module_of(name) is home:
        return alias in bindings or not bindings
    if any(binding in apex_aliases(statement_of(binding)) for binding in bindings):
        return False
    is_exported = scope_of(alias).outer is None
    return is_exported and home.path in project.import_closure([module_of(name)])
