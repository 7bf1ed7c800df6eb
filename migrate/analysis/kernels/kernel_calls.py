"""The project's autograd Functions that call compiled kernels, and what those kernels need."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress

from ..dtypes.torch_ops import SHAPING
from ..extensions.families import DISTINCTIVE, Kernel, known_kernel
from ..extensions.uses import Extensions, Use
from ..guesses import may_be_a_buffer
from ..python import values as v
from ..python.bindings import reaching, sole_value, source_of
from ..python.modules import Scope, body_scope, module_of, scope_of
from ..python.syntax import (
    NOT_CONSTANT,
    Function,
    arguments,
    constant,
    default_of,
    dotted,
    find,
    last_name,
    parameters,
    parent,
    receiver,
    unique,
)
from .cpp_sources import Dtypes, Sources

_ALLOCATOR = re.compile(r"new|(new_)?(empty|zeros|ones|full)(_like)?|zero_|fill_|clone|\w*Tensor")


@dataclass(frozen=True)
class KernelCall:
    call: ast.Call
    use: Use
    dtypes: Dtypes
    tensors: list[ast.expr]
    """The arguments that may be tensors."""
    known: Kernel | None = None
    has_signature: bool = False
    """Whether `tensors` is certain."""

    @property
    def floating(self) -> list[ast.expr]:
        return [given for given in self.tensors if not _is_integer(given)]

    @property
    def starts_with_tensor(self) -> bool:
        given = self.call.args
        is_plain = self.has_signature and not any(isinstance(each, ast.Starred) for each in given)
        return is_plain and bool(given) and given[0] in self.tensors

    @property
    def may_write(self) -> bool:
        """Whether a result may come back through an argument."""
        if self.known:
            return bool(self.known.buffers)
        makers = (getattr(sole_value(given), "func", given) for given in self.tensors)
        return (
            isinstance(parent(self.call), ast.Expr)
            or self.use.kernel.endswith(("_", "inplace"))
            or any(may_be_a_buffer(given) for given in self.tensors)
            or any(_ALLOCATOR.fullmatch(last_name(maker)) for maker in makers)
        )


@dataclass(frozen=True, eq=False)
class KernelFunction:
    kind: ast.ClassDef
    forward: ast.FunctionDef | ast.AsyncFunctionDef
    backward: Scope | None
    calls: list[KernelCall]
    """Those of the forward pass."""
    backward_calls: list[KernelCall]

    @cached_property
    def has_context(self) -> bool:
        return "setup_context" not in body_scope(self.kind).bindings

    @cached_property
    def declared(self) -> list[ast.arg]:
        """The parameters that `apply` fills."""
        return parameters(self.forward)[self.has_context :]

    @cached_property
    def inputs(self) -> list[ast.arg]:
        """The parameters that may reach a kernel as floating tensors."""
        direct = [k for k in self.calls if scope_of(k.call).node is self.forward]
        found = [p for kernel in direct for given in kernel.tensors for p in origins(given)]
        if len(direct) < len(self.calls) or not found:
            found += self.declared
        return [
            parameter
            for parameter in unique(found)
            if parameter in self.declared
            and constant(default_of(self.forward, parameter)) in (None, NOT_CONSTANT)
        ]

    @cached_property
    def need(self) -> KernelCall | None:
        """The call that decides what the Function needs; None if any dtypes will do."""
        if any(kernel.dtypes is Dtypes.TESTS_FOR_HALF for kernel in self.calls):
            return None
        for dtypes in (Dtypes.FP32, Dtypes.UNIFORM, Dtypes.UNKNOWN):
            calls = self.calls + self.backward_calls * (dtypes is Dtypes.FP32)
            found = next((kernel for kernel in calls if kernel.dtypes is dtypes), None)
            if found and (dtypes is not Dtypes.UNIFORM or len(self.inputs) > 1):
                return found if self.inputs else None
        return None

    @cached_property
    def written(self) -> str | None:
        """An argument that the Function writes to. The result would go to the cast copy."""
        scope = body_scope(self.forward)
        changed = [a for c in scope.calls if last_name(c.func) == "mark_dirty" for a in c.args]
        for call in scope.calls:
            in_place = re.fullmatch(r"[a-z]\w*[a-z]_", last_name(call.func))
            changed += [owner] if in_place and (owner := receiver(call)) else []
        stores = (s for s in find(ast.Subscript, *scope.body) if isinstance(s.ctx, ast.Store))
        changed += [store.value for store in stores]
        for kernel in (k for k in self.calls if scope_of(k.call) is scope):
            if kernel.known:
                changed += [a for i, a in enumerate(kernel.call.args) if i in kernel.known.buffers]
                continue
            changed += [a for a in kernel.tensors if may_be_a_buffer(a)]
            if isinstance(parent(kernel.call), ast.Expr):
                all_given = all(map(origins, kernel.tensors))
                changed += kernel.tensors[-1:] if all_given else scope.results
        return next((p.arg for each in changed for p in origins(each)), None)


def _is_integer(given: ast.expr) -> bool:
    return (
        receiver(sole_value(given), "long", "int", "bool", "byte", "argmax", "argsort") is not None
    )


def origins(expression: ast.expr, seen: frozenset[ast.AST] = frozenset()) -> list[ast.arg]:
    """The parameters of which the expression may be a view, or a copy in the same dtype."""
    if isinstance(expression, ast.Starred) or (
        isinstance(expression, ast.Attribute) and expression.attr in ("data", "T")
    ):
        return origins(expression.value, seen)
    if (owner := receiver(expression, *SHAPING - {"to", "clone"})) is not None:
        return origins(owner, seen)
    if not isinstance(expression, ast.Name) or expression in seen:
        return []
    found: list[ast.arg] = []
    for binding in reaching(expression):
        if isinstance(binding, ast.arg):
            found.append(binding)
        elif (source := source_of(binding)) is not None:
            found += origins(source, seen | {expression})
    return found


class Kernels:
    def __init__(self, extensions: Extensions) -> None:
        self.extensions = extensions
        self.flow = extensions.flow
        self.sources = Sources(extensions.builds)

    @cached_property
    def functions(self) -> list[KernelFunction]:
        modules = self.flow.project.search("Function", r"\b{}\b\s*(,?\s*\)\s*:|as\b)")
        kinds = (kind for module in modules for kind in module.classes)
        return list(filter(None, map(self._function, kinds)))

    def applications(self, function: KernelFunction) -> list[ast.Attribute]:
        """Each `Function.apply`, called or not."""
        mentions = self._spellings(function.kind.name)
        found = (parent(m) for m in mentions if v.Class(function.kind) in self.flow.values(m))
        return [node for node in found if isinstance(node, ast.Attribute) and node.attr == "apply"]

    def mentions(self, function: KernelFunction) -> list[ast.expr]:
        """Where `apply` is called or handed on, under its own name or another."""
        found = []
        for application in self.applications(function):
            above, uses = parent(application), list[ast.expr]([application])
            if isinstance(above, ast.Assign) and isinstance(alias := above.targets[0], ast.Name):
                uses = [x for x in self._spellings(alias.id) if self._may_be(x, application)]
            found += uses
        return found

    def _spellings(self, name: str) -> list[ast.expr]:
        """Where it is read, also after `import name as other`."""
        return [
            mention
            for module in self.flow.project.search(name)
            for spelling in (name, *module.renamed.get(name, ()))
            for mention in module.mentions(spelling)
        ]

    def _may_be(self, mention: ast.expr, application: ast.Attribute) -> bool:
        """`apply` is inherited from torch, so a name for it has no value that the flow knows."""
        if scope_of(mention).module is scope_of(application).module:
            return isinstance(mention, ast.Name)
        return all(isinstance(x, v.Package) for x in self.flow.values(mention))

    def _function(self, kind: ast.ClassDef) -> KernelFunction | None:
        classes = self.flow.classes
        if not classes.is_autograd_function(kind):
            return None
        forward, backward = classes.method(kind, "forward"), classes.method(kind, "backward")
        if not (forward and forward.owner_class is kind and isinstance(forward.node, Function)):
            return None
        calls = self._calls(forward)
        if not calls:
            return None
        return KernelFunction(
            kind, forward.node, backward, calls, self._calls(backward) if backward else []
        )

    def _calls(self, function: Scope) -> list[KernelCall]:
        found, scopes = [], [function]
        for call in (call for scope in scopes for call in scope.calls):
            if kernel := self._kernel(call):
                found.append(kernel)
            else:
                callees = (site.callee for site in self.flow.calls.resolved(call))
                scopes += [callee for callee in unique(callees) if callee not in scopes]
        return found

    def _c_call(self, call: ast.Call, use: Use) -> KernelCall | None:
        """Nothing checks a pointer's dtype: half data would be read as floats, past its end."""
        if "data_ptr" not in module_of(call).attributes:
            return None
        inner = [c for given in call.args for c in find(ast.Call, sole_value(given))]
        tensors = [owner for c in inner if (owner := receiver(c, "data_ptr"))]
        # Else a helper of the project's takes the addresses.
        tensors = tensors or [c.args[0] for c in inner if c.args and self.flow.calls.resolved(c)]
        read = self.sources.dispatch(use)
        if not (tensors or read):
            return None
        return KernelCall(call, use, read.dtypes if read else Dtypes.UNKNOWN, tensors)

    def direct_calls(self) -> list[KernelCall]:
        """The calls of kernels that no autograd Function makes."""
        project = self.flow.project
        inside = {k.call for f in self.functions for k in f.calls + f.backward_calls}
        names = [*self.sources.kernel_names(), "nms", *sorted(DISTINCTIVE)]
        modules = [module for name in names for module in project.search(name, r"\b{}(\(| as )")]
        scopes = (s for m in unique(modules + self.extensions.importers()) for s in m.scopes)
        calls = (
            call
            for scope in scopes
            if not (scope.owner_class and self.flow.classes.is_autograd_function(scope.owner_class))
            for call in scope.calls
            if call not in inside and dotted(call.func) and arguments(call)
        )
        return list(filter(None, map(self._kernel, calls)))

    def _kernel(self, call: ast.Call) -> KernelCall | None:
        named = filter(None, [self.extensions.use(call.func)])
        uses = chain(named, self.extensions.indirect_uses(call.func))
        return next(filter(None, (self._kernel_of(call, use) for use in uses)), None)

    def _kernel_of(self, call: ast.Call, use: Use) -> KernelCall | None:
        if use.takes_pointers:
            return self._c_call(call, use)
        if use.extension.rpartition(".")[2] in self.extensions.cython_modules:
            return None
        may_be_known = use.kernel in DISTINCTIVE or use.looks_compiled
        known = known_kernel(use.kernel, call, module_of(call).attributes) if may_be_known else None
        if use.is_python and not (use.looks_compiled or known):
            return None
        read = self.sources.dispatch(use)
        if known:
            # A fork may have taught the kernel half precision.
            takes_half = known.takes_half or (read is not None and read.dtypes is Dtypes.UNIFORM)
            dtypes = Dtypes.UNIFORM if takes_half else Dtypes.FP32
            return KernelCall(call, use, dtypes, call.args[: known.tensors], known, True)
        tensors = [a for a in call.args if not isinstance(a, ast.Constant)]
        has_signature = bool(read and len(read.tensors) >= len(call.args) and any(read.tensors))
        if read and has_signature:
            tensors = list(compress(call.args, read.tensors))
        tensors += [keyword.value for keyword in call.keywords]
        if read:
            return KernelCall(call, use, read.dtypes, tensors, None, has_signature)
        if use.kernel in DISTINCTIVE:
            # A relative of the known kernel, with other arguments. Each of them takes fp32.
            return KernelCall(call, use, Dtypes.UNIFORM, tensors)
        is_kernel = not use.is_python and (use.looks_compiled or "torch.ops." in use.extension)
        return KernelCall(call, use, Dtypes.UNKNOWN, tensors) if is_kernel else None
