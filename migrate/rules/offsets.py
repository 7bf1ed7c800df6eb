"""The layer that predicts a deformable convolution's offsets runs in fp32."""

import ast
import re

from .. import codes
from ..analysis import values as v
from ..analysis.bindings import reaching, source_of
from ..analysis.flow import is_self
from ..analysis.kernels import KernelFunction, Kernels, origins
from ..analysis.legacy_kernels import KERNELS
from ..analysis.modules import Scope, module_of, scope_of, text_of
from ..analysis.syntax import (
    Function,
    argument,
    arguments,
    blocks,
    call_of,
    find,
    parameters,
    receiver,
    statement_of,
    unique,
)
from .hazards import Hazards
from .islands import is_protected

# Each takes the offsets second, and in fp32 beside a half input.
_OUTSIDE = re.compile(
    r"torchvision\.ops\.(\w+\.)?(deform_conv2d|DeformConv2d)|(.*\.)?dcn_v2\.(dcn_v2_conv|DCNv2)"
)
_MAX_DEPTH = 3


class Offsets:
    def __init__(self, hazards: Hazards, kernels: Kernels, functions: list[KernelFunction]) -> None:
        self.hazards = hazards
        self.flow = hazards.flow
        self._given: dict[ast.Call, ast.expr] = {}
        """The offsets in each call of one of the project's deformable Functions."""
        for function in functions:
            declared = parameters(function.forward)[1:]
            for parameter in (p for p in _offset_parameters(function) if p in declared):
                for call in filter(None, map(call_of, kernels.mentions(function))):
                    if given := argument(call, declared.index(parameter)):
                        self._given[call] = given

    def predict_in_fp32(self, with_libraries: bool) -> None:
        """`with_libraries` includes deformable convolutions from outside the project."""
        project = self.hazards.project
        words = ("deform_conv2d", "DeformConv2d", "dcn_v2") if with_libraries else ()
        paths = [path for word in words for path in project.files_with(word)]
        if self._given:
            names = re.compile(rb"Deform|DCN|deform_conv|dcn_v2")
            paths += [p for p in project.tree.files if names.search(project.tree.raw(p))]
        paths += [module_of(call).path for call in self._given]
        modules = filter(None, map(project.module, unique(paths)))
        methods = (scope for module in modules for scope in module.scopes if scope.owner_class)
        offsets = [self._offsets(c, with_libraries) for method in methods for c in method.calls]
        for layer in unique(c for given in offsets if given for c in self._layers(given, set())):
            if not is_protected(layer):
                self._protect(layer)

    def _offsets(self, call: ast.Call, with_libraries: bool, depth: int = 0) -> ast.expr | None:
        if call in self._given:
            return self._given[call]
        if len(arguments(call)) < 2 or depth > _MAX_DEPTH:
            return None
        values = self.flow.values(call.func)
        outside = self.flow.externals(call.func) + self.flow.makers(values)
        if with_libraries and any(map(_OUTSIDE.fullmatch, outside)):
            return argument(call, 1, "offset")
        for site in self.flow.calls.resolved(call):
            for inner in site.callee.calls if site.callee.name != "__init__" else ():
                passed_on = self._offsets(inner, with_libraries, depth + 1)
                for parameter in origins(passed_on) if passed_on else ():
                    if given := site.argument(parameter):
                        return given
        return None

    def _layers(self, offsets: ast.AST, seen: set[ast.AST]) -> list[ast.Call]:
        """The last layers on the way to the offsets, within one method."""
        if offsets in seen or (isinstance(offsets, ast.Attribute) and offsets.attr != "data"):
            return []
        seen.add(offsets)
        inner = list(ast.iter_child_nodes(offsets))
        if isinstance(offsets, ast.Name):
            inner = list(filter(None, map(source_of, reaching(offsets))))
        elif isinstance(offsets, ast.Call):
            owner = receiver(offsets)
            if owner is not None and is_self(owner) and self._class_names(offsets):
                if any(re.search("Conv|Sequential", name) for name in self._class_names(offsets)):
                    return [offsets]
            elif receiver(offsets, "size", "dim", "new", "new_zeros") is not None:
                return []
            elif receiver(offsets, "to", "type_as", "view", "reshape") is not None:
                return self._layers(owner or offsets, seen)
            inner = [*filter(None, [owner]), *arguments(offsets)]
        return [layer for each in inner for layer in self._layers(each, seen)]

    def _class_names(self, call: ast.Call) -> list[str]:
        """Of torch's layers that the called object may be, or inherit from."""
        values = self.flow.values(call.func)
        kinds = [value.node for value in values if isinstance(value, v.Instance)]
        bases = [base for kind in kinds for base in self.flow.classes.outside_bases(kind)]
        return [name for name in self.flow.makers(values) + bases if name.startswith("torch.nn.")]

    def _protect(self, layer: ast.Call) -> None:
        hazards, name = self.hazards, text_of(layer.func)
        if _runs_in_fp32(scope_of(layer)):
            return
        is_conv = all("Conv" in each for each in self._class_names(layer))
        # A layer that is cast to half by hand, or by the shim, has to get half inputs.
        may_be_half = hazards.has_half_weights or (
            not is_conv and hazards.project.search("half", r"(model|net)\w*\.{}\(")
        )
        plain = len(layer.args) == 1 and not isinstance(layer.args[0], ast.Starred)
        if may_be_half or not plain or not hazards.is_editable(module_of(layer)):
            message = f"`{name}` predicts offsets in half precision, which rounds them"
            hazards.note(codes.OFFSETS_IN_FP32, layer, message)
            return
        if receiver(layer.args[0], "float") is None:
            cast = f".to({name}.weight.dtype)" if is_conv else ".float()"
            hazards.edits.call_method(layer.args[0], cast)
        statement, off = statement_of(layer), hazards.spell.autocast(layer, "False")
        others = [call for call in find(ast.Call, statement) if call is not layer]
        if blocks(statement) or any(self._is_more_than_maths(call) for call in others):
            hazards.edits.replace(layer.func, f"{off}(", layer.func, ")")
        else:
            hazards.edits.wrap([statement], f"with {off}:")
        message = f"`{name}` now predicts the offsets in fp32, so that they are never rounded"
        hazards.report(codes.OFFSETS_IN_FP32, "native", layer, message)

    def _is_more_than_maths(self, call: ast.Call) -> bool:
        owner = receiver(call)
        return owner is None or is_self(owner) or self._offsets(call, True) is not None


def _offset_parameters(function: KernelFunction) -> list[ast.arg]:
    """Also for relatives of the known kernels, which keep the order of the tensors."""
    positions = ((kernel.call, KERNELS.get(kernel.use.kernel)) for kernel in function.calls)
    given = (argument(call, known.offset) for call, known in positions if known)
    return [parameter for each in given if each for parameter in origins(each)]


def _runs_in_fp32(method: Scope) -> bool:
    decorators = method.node.decorator_list if isinstance(method.node, Function) else []
    return any(re.search(r"cast_inputs|autocast\(.*False", text_of(d)) for d in decorators)
