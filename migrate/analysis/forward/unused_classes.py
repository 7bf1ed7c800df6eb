"""Networks that a program imports and never builds, as most of a vendored library's are."""

import ast
import functools
import re

from ..apex.program import Program
from ..python import values as v
from ..python.syntax import ancestors, last_name
from .passes import Passes, called_object

_LOADERS = ("import_module", "__import__", "spec_from_file_location", "instantiate", "locate")
_UNPICKLES = re.compile(r"load(?!_tf2?_\w+_in_pytorch_model)")  # that one fills a given network
_RUN_THEIR_ARGUMENTS = ("Sequential", "add_module", "DataParallel", "DistributedDataParallel")
_REGISTRIES = ("__subclasses__", "__init_subclass__", "metaclass")


class UnusedClasses:
    def __init__(self, passes: Passes, program: Program) -> None:
        self.passes = passes
        self.flow = passes.flow
        self.program = program
        self._is_unused = functools.cache(self._find_unused)

    def __contains__(self, node: ast.AST) -> bool:
        kind = _outermost_class(node)
        if kind is None or kind in self.passes.activity.trainers:
            return False
        return self.passes.is_module_class(kind) and self._is_unused(kind)

    def _find_unused(self, first: ast.ClassDef) -> bool:
        """It is named only in classes of which the same holds."""
        kinds = [first]
        for kind in kinds:
            modules = self.program.modules_with(kind.name)
            if kind.decorator_list or any(kind.name in module.renamed for module in modules):
                return False
            for mention in (each for module in modules for each in module.mentions(kind.name)):
                user = _outermost_class(mention)
                if user is None or not self.passes.is_module_class(user):
                    return False
                kinds += [user] if user not in kinds else []
        return self._sees_all_that_is_built and not any(
            self.program.lookups.may_find(kind) or self._may_be_unpickled(kind) for kind in kinds
        )

    @functools.cached_property
    def _sees_all_that_is_built(self) -> bool:
        """A library's trainer may be given any network, and so may a pickle or a registry."""
        models = (model for each in self.program.setup.initializes for model in each.models)
        makers = list(map(self.passes.callees.classes_of, models))
        return not (
            any(each is None or any(map(_UNPICKLES.search, each)) for each in makers)
            or self.program.calls_named(*_LOADERS)
            or self.program.modules_with(*_REGISTRIES, pattern=r"{}(?!=(abc\.)?ABCMeta)")
            or self.program.modules_with("eval", "exec", pattern=r"(?<![\w.])(?<!def ){}\(")
        )

    def _may_be_unpickled(self, kind: ast.ClassDef) -> bool:
        """As a teacher may be. A method of a checkpoint, such as `items`, is no network's."""
        run = self._run_on_loaded
        return "forward" in run or any(self.flow.classes.method(kind, name) for name in run)

    @functools.cached_property
    def _run_on_loaded(self) -> set[str]:
        """The methods that are called on what a `load` returned."""
        loads = {v.Returned(call) for call in self.program.calls_named("load")}

        def is_loaded(node: ast.expr) -> bool:
            return any(v.origin(value) in loads for value in self.flow.values(node))

        found = set()
        modules = self.program.own_modules if loads else []
        for call in (call for module in modules for scope in module.scopes for call in scope.calls):
            callee = called_object(call)
            if last_name(callee) in _RUN_THEIR_ARGUMENTS and any(map(is_loaded, call.args)):
                found.add("forward")
            elif is_loaded(callee):
                is_method = isinstance(callee, ast.Attribute) and is_loaded(callee.value)
                found.add(last_name(callee) if is_method else "forward")
        return found


def _outermost_class(node: ast.AST) -> ast.ClassDef | None:
    top = [node, *ancestors(node)][-2]
    return top if isinstance(top, ast.ClassDef) else None
