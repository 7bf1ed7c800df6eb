"""Apex's manual casts: the decorators, `register_*_function` and `disable_casts`."""

import ast

from ... import codes
from ...analysis.apex.flags import is_reexported
from ...analysis.apex.references import Reference
from ...analysis.apex.setups import Setup
from ...analysis.dtypes.torch_ops import (
    LOSSES,
    LOWERED,
    WIDENED_ON_CUDA,
)
from ...analysis.kernels.cast_inputs import is_plain_kernel, is_used_as_tensor, may_be_mangled
from ...analysis.python.flow import Flow
from ...analysis.python.modules import Scope, body_scope, module_of, scope_of
from ...analysis.python.syntax import (
    Function,
    argument,
    constant,
    find,
    last_name,
    may_follow,
    parameters,
    parent,
    statement_of,
    within,
)
from ...options import Options
from ..autocast.registration import registration
from ..casts.custom_functions import (
    add_custom_decorators,
    methods_of,
    multiplies_matrices,
)
from ..plan import Plan
from ..shared_functions import define
from ..spelling import Spelling
from .helpers import CAST_DECORATOR
from .imports import import_line

# `torch.<name>` is this very ATen op, and neither CPU nor CUDA autocast has a rule for it.
_UNRULED_OPS = frozenset(
    {"batch_norm", "sigmoid", "tanh", "sqrt", "erf", "instance_norm", "sin", "cos"}
)
# Autocast refuses the first, has the second only on a CPU, and casts some steps of the others.
_PARTLY_WIDENED = frozenset(
    {"binary_cross_entropy", "ctc_loss", "multilabel_soft_margin_loss", "interpolate"}
)
_LOWERED_ON_CUDA_ONLY = frozenset({"addmv", "addr", "chain_matmul", "multi_dot", "mv", "tensordot"})
_DECORATORS = {
    "float_function": ("float32", "float()"),
    "half_function": ("autocast's dtype", "to(torch.get_autocast_dtype(value.device.type))"),
}


class Casts:
    def __init__(
        self, flow: Flow, setups: list[Setup], options: Options, may_define: bool = True
    ) -> None:
        """`may_define` allows a decorator in the user's file, in place of the shim's."""
        self.may_define = may_define
        self.flow = flow
        self.initializes = [i for setup in setups for i in setup.initializes]
        self.setups = setups
        self.options = options
        self.plan = Plan()
        self.edits = self.plan.edits
        self.spell = Spelling(options, self.edits)

    def rewrite(self, use: Reference) -> None:
        name, above = use.name.rpartition(".")[2], parent(use.node)
        if name == "disable_casts":
            off = self.spell.autocast(use.node, "False")
            self.edits.replace(use.call or use.node, off if use.call else f"(lambda: {off})")
            self._native(use, "`disable_casts` is now `torch.autocast(..., enabled=False)`")
        elif name in _DECORATORS and self._is_spent_alias(use):
            self.edits.remove(statement_of(use.node))
        elif name.startswith("register_") and use.call and isinstance(parent(use.call), ast.Expr):
            self._register(use, use.call, name.split("_")[1])
        elif name == "float_function" and use.call and is_plain_kernel(self.flow, use.call):
            self.edits.replace(use.node, "torch.amp.custom_fwd")
            device = self.spell.device(use.node)
            self.edits.add_argument(use.call, f"device_type={device}")
            self.edits.add_argument(use.call, "cast_inputs=torch.float32")
            self._native(use, "`float_function` is now `torch.amp.custom_fwd`")
        elif not (
            name == "float_function"
            and isinstance(above, Function)
            and self._decorator(use, body_scope(above))
        ):
            self._outside_torch(use, name)

    def needs_compat(self, use: Reference) -> bool:
        trial = Casts(self.flow, self.setups, self.options, self.may_define)
        trial.rewrite(use)
        return any(finding.outcome == "shim" for finding in trial.plan.findings)

    def _is_spent_alias(self, use: Reference) -> bool:
        """`cast = amp.float_function`, each of whose reads is a use that gets its own edit."""
        above, module = parent(use.node), module_of(use.node)
        target, *others = above.targets if isinstance(above, ast.Assign) else [None]
        if others or not isinstance(target, ast.Name) or scope_of(target) is not module.scope:
            return False
        # Any other binding must be a stand-in, which goes with the import.
        homes = [target, *getattr(parent(statement_of(target)), "handlers", ())]
        is_alone = all(any(within(b, h) for h in homes) for b in module.scope.bindings[target.id])
        is_listed = target.id in map(constant, find(ast.Constant, module.tree))
        return is_alone and not (is_listed or is_reexported(self.flow, module, target.id))

    def _native(self, use: Reference, message: str) -> None:
        self.plan.report(codes.CAST_MIGRATED, "native", use.node, message)

    def _outside_torch(self, use: Reference, name: str) -> None:
        scope = scope_of(use.node)
        home = scope.lookup(name)
        bindings = home.bindings.get(name, []) if home else []
        is_taken = any(
            not getattr(x, "name", "").startswith("apex.")
            for b in bindings
            for x in self.flow.bound(b)
        )
        local = f"amp_{name}" if is_taken else name
        if self.may_define and name in _DECORATORS:
            dtype, cast = _DECORATORS[name]
            source = CAST_DECORATOR.format(name=name, dtype=dtype, cast=cast)
            define(self.edits, use.node, source, local)
            self._native(use, f"`{name}` is now a small function in this file")
        else:
            self.edits.require(use.node, import_line(f"ampmigrate.compat.{name}", local))
            message = (
                f"`{name}` now comes from `ampmigrate.compat`: plain torch has no safe form of it"
                " here"
            )
            self.plan.report(codes.CAST_FROM_COMPAT, "shim", use.node, message)
        self.edits.replace(use.node, local)
        function = parent(use.node)
        owner = body_scope(function).owner_class if isinstance(function, Function) else None
        if (
            owner
            and self.flow.classes.is_autograd_function(owner)
            and "setup_context" not in methods_of(owner)
        ):
            methods = methods_of(owner)
            if "backward" in methods and (
                multiplies_matrices(self.flow, methods["backward"])
                or function is methods["backward"].node
            ):
                self._keep_autocast_in_backward(methods)

    def _keep_autocast_in_backward(self, methods: dict[str, Scope]) -> None:
        """Above the cast decorator, which only acts while autocast is on."""
        for name, decorator in (("forward", "custom_fwd"), ("backward", "custom_bwd")):
            function = methods[name].node if name in methods else None
            casts = [
                d
                for d in getattr(function, "decorator_list", ())
                if last_name(d).endswith("_function")
            ]
            if casts:
                self.edits.add_decorator_above(
                    casts[0], f"torch.amp.{decorator}(device_type={self.spell.device(casts[0])})"
                )
            elif function:
                add_custom_decorators(
                    self.edits,
                    self.spell,
                    *((methods[name], None) if name == "forward" else (None, methods[name])),
                )

    def _decorator(self, use: Reference, function: Scope) -> bool:
        """Use `custom_fwd` for `float_function`, where it does the same."""
        owner = function.owner_class
        in_autograd = owner is not None and self.flow.classes.is_autograd_function(owner)
        methods = methods_of(owner) if owner and in_autograd else {}
        device = f"device_type={self.spell.device(use.node)}"
        forward = methods.get("forward", function)
        assert isinstance(forward.node, Function)
        wrapped = any(
            last_name(d) == "float_function" or d is use.node for d in forward.node.decorator_list
        )
        if (
            not wrapped
            or "setup_context" in methods
            or not self._suits_custom_fwd(forward, in_autograd)
        ):
            return False
        if function is not forward:
            if function.name != "backward":
                return False
            self.edits.replace(use.node, f"torch.amp.custom_bwd({device})")
        else:
            self.edits.replace(
                use.node, f"torch.amp.custom_fwd({device}, cast_inputs=torch.float32)"
            )
            backward = methods.get("backward")
            if backward and not any(
                last_name(d).endswith("_function")
                for d in getattr(backward.node, "decorator_list", ())
            ):
                add_custom_decorators(self.edits, self.spell, None, backward)
        self._native(
            use,
            f"`float_function` is now `torch.amp.custom_{'fwd' if function is forward else 'bwd'}`",
        )
        return True

    def _suits_custom_fwd(self, function: Scope, in_autograd: bool) -> bool:
        node = function.node
        assert isinstance(node, Function)
        declared = parameters(node)
        if not declared or node.args.vararg or node.args.kwarg or function.yields:
            return False
        # Autocast is off in the body, where Apex kept casting layers and matrix products.
        layers = any(
            isinstance(c.func, ast.Attribute) and last_name(c.func.value) == "self"
            for c in function.calls
        )
        if layers or multiplies_matrices(self.flow, function):
            return False
        if function.self_parameter and function.owner_class:
            bases = self.flow.classes.outside_bases(function.owner_class)
            plain = all(base.endswith((".Module", ".object", ".Function")) for base in bases)
            if not plain or self.flow.classes.method(function.owner_class, "__iter__"):
                return False
        elif not in_autograd:
            sites = self.flow.calls.callers(function)
            if not is_used_as_tensor(declared[0]) or any(not site.call.args for site in sites):
                return False
        return not any(map(may_be_mangled, declared[1:]))

    def _register(self, use: Reference, call: ast.Call, kind: str) -> None:
        owner, name = argument(call, 0, "module"), constant(argument(call, 1, "name"))
        owners = self.flow.externals(owner) if owner else []
        in_torch = owners in (["torch"], ["torch.nn.functional"], ["torch.Tensor"])
        device = self.options.device
        widened = (LOSSES | WIDENED_ON_CUDA if device == "cuda" else LOSSES) - _PARTLY_WIDENED
        widened |= {"ctc_loss"} if device == "cpu" else set()
        lowered = LOWERED - ({"tensordot"} if device == "cuda" else _LOWERED_ON_CUDA_ONLY)
        if self._had_no_effect(call):
            self.edits.remove(statement_of(call))
            self._native(
                use, "removed: Apex only applied a registration at a later `initialize` at O1"
            )
        elif in_torch and (
            (kind == "half" and name in lowered) or (kind == "float" and name in widened)
        ):
            self.edits.remove(statement_of(call))
            self._native(use, f"removed: autocast already casts `{name}` this way")
        elif kind == "float" and in_torch and owners != ["torch.Tensor"] and name in _UNRULED_OPS:
            lines = registration(self.spell, call, str(name), self.spell.device(call), "float32")
            self.edits.substitute(statement_of(call), *lines)
            self._native(
                use, "now `torch.library.register_autocast`, which needs torch 2.7 or later"
            )
        else:
            self._outside_torch(use, last_name(ast.parse(use.name, mode="eval").body))

    def _had_no_effect(self, call: ast.Call) -> bool:
        if not self.initializes:
            return False
        return all(
            "O1" not in i.levels or (i.scope is scope_of(call) and not may_follow(i.call, call))
            for i in self.initializes
            if module_of(i.call) is module_of(call)
            or not any(module_of(o.call) is module_of(call) for o in self.initializes)
        )
