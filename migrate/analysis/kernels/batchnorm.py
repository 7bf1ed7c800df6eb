"""Which networks a setup differentiates twice."""

import ast
import re

from ...sources.nodes import children
from ..apex.setups import Setup
from ..forward.passes import Kind, Passes
from ..project.index import Project
from ..python import values as v
from ..python.bindings import fillings, reaching, source_of
from ..python.flow import is_self
from ..python.modules import Module, Scope, scope_of
from ..python.syntax import (
    NOT_CONSTANT,
    argument,
    arguments,
    constant,
    last_name,
    receiver,
)
from .layers import Layers, Seen

_CURES = (
    ("register_autocast", r"aten::batch_norm"),
    ("register_float_function", r"""{}\([\w.]+,\s*["']batch_norm"""),
    ("convert_batchnorm", r"ampmigrate\.compat"),
)


def may_build_graphs(project: Project) -> list[Module]:
    """The files that name `create_graph`, or give `grad` enough arguments to reach it."""
    by_position = project.search("grad", r"\b{}\((?:[^,]{0,200},){4}\s*True")
    return list(dict.fromkeys(project.search("create_graph") + by_position))


class Networks:
    def __init__(self, passes: Passes, layers: Layers) -> None:
        self.passes = passes
        self.built = layers.built
        self.flow = passes.flow

    def graph_builders(self) -> list[ast.Call]:
        """The calls with a `create_graph` that may be true, in code that the setup may run."""
        project, activity = self.flow.project, self.passes.activity
        modules = may_build_graphs(project)
        reached = project.import_closure(s.module for s in activity.scopes) if modules else set()
        return [
            call
            for module in modules
            if module.path in reached
            for scope in module.scopes
            for call in scope.calls
            if self._may_build_graph(call)
            and self._differentiates(call)
            and (activity.covers(call) or self._may_run_unseen(call))
        ]

    def _may_build_graph(self, call: ast.Call) -> bool:
        is_grad = last_name(call.func) == "grad"
        flag = argument(call, 4 if is_grad else None, "create_graph")
        if flag is None and is_grad:
            return any(keyword.arg is None for keyword in call.keywords)
        return self._may_be_true(flag)

    def _differentiates(self, call: ast.Call) -> bool:
        names = self.flow.externals(call.func)
        return self.passes.is_backward(call) or any(n.startswith("torch.autograd.") for n in names)

    def _may_run_unseen(self, call: ast.Call) -> bool:
        """Methods of loss modules are called in ways that the activity does not follow."""
        scope = scope_of(call)
        if scope.outer is None:
            return False
        if scope.owner_class:
            is_hook = scope.name.startswith(("__", "forward")) or bool(
                getattr(scope.node, "decorator_list", ())
            )
            is_inherited = any(
                not base.startswith(("torch.nn.", "builtins."))
                for base in self.flow.classes.outside_bases(scope.owner_class)
            )
            return is_hook or is_inherited or self._is_named_again(scope)
        return bool(self.flow.project.mentions(scope.name)) and scope not in self.passes.activity

    def _is_named_again(self, method: Scope) -> bool:
        """Also in a string, or by a `getattr` that computes the name."""
        project = self.flow.project
        pattern = rf"(?<!def )\b{method.name}\b"
        texts = map(project.text, project.files_with(method.name))
        return any(re.search(pattern, text) for text in texts) or bool(
            project.search("getattr", r"{}\([\w.]+, ?(?!['\"]\w+['\"][,)])\S")
        )

    def _may_be_true(self, flag: ast.expr | None) -> bool:
        return any(
            bool(x.node.value) if isinstance(x, v.Constant) else not _is_passed(self.passes, x)
            for x in (self.flow.values(flag) if flag else ())
        )

    def differentiated(self, call: ast.Call) -> Seen:
        is_method = last_name(call.func) == "backward" and not self.flow.externals(call.func)
        output = receiver(call) if is_method else argument(call, 0, "outputs")
        wrt = None if is_method else argument(call, 1, "inputs")
        stops = set(reaching(wrt)) if isinstance(wrt, ast.Name) else set()
        found = self._networks(output, stops) if output else []
        # A network that we cannot trace is taken to be one of those given to `initialize`.
        if not found or max(found) is Seen.UNKNOWN:
            models = [m for i in self.passes.setup.initializes for m in i.models]
            guess = max(map(self.built, models), default=Seen.UNKNOWN)
            return max(guess, Seen.UNKNOWN) if found else guess
        return max(found)

    def _networks(self, node: ast.AST, seen: set[ast.AST]) -> list[Seen]:
        """What each network on the way to this value has, up to the inputs of the gradient."""
        if node in seen:
            return []
        seen.add(node)
        inner = list(children(node))
        found = []
        if isinstance(node, ast.Name):
            inner = [source for b in reaching(node) if b not in seen for source in self._sources(b)]
            inner += fillings(node, scope_of(node))
        elif isinstance(node, ast.Call):
            network = receiver(node, "forward") or node.func
            if self.passes.kind(node) in (Kind.MODEL, Kind.NETWORK) or is_self(network):
                found = [self.built(network)]
                inner = list(arguments(node))
            elif sites := self.flow.calls.resolved(node):
                inner += [result for site in sites for result in site.callee.results]
            elif isinstance(node.func, ast.Name) and not self.flow.externals(node.func):
                found = [self.built(network)]
        return found + [each for child in inner for each in self._networks(child, seen)]

    def _sources(self, binding: ast.AST) -> list[ast.expr]:
        if not isinstance(binding, ast.arg):
            return list(filter(None, [source_of(binding)]))
        sites = self.flow.calls.callers(scope_of(binding))
        return list(filter(None, (site.argument(binding) for site in sites)))


def _is_passed(passes: Passes, value: v.Value) -> bool:
    """A parameter adds nothing to what its default and its callers say."""
    parameter = value.node if isinstance(value, v.Unknown) else None
    return isinstance(parameter, ast.arg) and len(passes.flow.bound(parameter)) > 1


def uncured(setup: Setup) -> list[ast.Call]:
    """The `initialize` calls whose file does not load a cure of the project's own."""
    project = setup.flow.project
    cured = {module.path for cure in _CURES for module in project.search(*cure)}
    return [
        each.call
        for each in setup.initializes
        if not (cured and cured & project.import_closure([each.scope.module]))
    ]


def is_on_request(call: ast.Call) -> bool:
    """`backward(create_graph=second_order)`: a rare optimizer must not slow every run down."""
    flag = argument(call, None, "create_graph")
    return last_name(call.func) == "backward" and constant(flag) is NOT_CONSTANT
