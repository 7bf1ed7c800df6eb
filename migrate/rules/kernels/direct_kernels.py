"""A compiled kernel that a network calls with no autograd Function around it gets fp32."""

import ast

from ... import codes
from ...analysis.kernels.cast_needs import casts_inputs, is_in_network, is_scripted, widened_tensor
from ...analysis.kernels.cpp_sources import Dtypes
from ...analysis.kernels.kernel_calls import KernelCall
from ...analysis.python.bindings import sole_value
from ...analysis.python.modules import module_of, scope_of
from ...analysis.python.syntax import ancestors, unparse, within
from ..casts.fp32_blocks import is_protected
from ..outcome import Fate
from .kernel_inputs import wrap_in_cast
from .network_edits import Hazards


def cast_direct_calls(hazards: Hazards, calls: list[KernelCall]) -> None:
    for kernel in calls:
        if not _may_get_half(hazards, kernel):
            continue
        call, reason = kernel.call, f"`{kernel.use.kernel}` {kernel.dtypes.value}"
        # `custom_fwd` sets attributes on its first argument.
        is_native = not hazards.only_shim and kernel.starts_with_tensor
        if kernel.dtypes is Dtypes.UNKNOWN:
            why = "no C++ source in the project shows which dtypes it takes"
        elif hazards.has_half_weights:
            why = "`ampmigrate.compat` runs O2 and O3 without autocast, so a cast would do nothing"
        elif kernel.use.takes_pointers:
            why = "it is given addresses, which cannot be cast"
        elif kernel.may_write:
            why = "a cast would lose what it may write to its arguments"
        elif is_scripted(scope_of(call)):
            why = "TorchScript could not compile the cast"
        elif not hazards.is_editable(module_of(call)):
            why = "its file is outside the given paths, or holds Apex code that was left as it is"
        elif not is_native and hazards.options.strategy == "native":
            why = "under `--strategy native` the only cast is `custom_fwd`, which cannot take them"
        else:
            wrap_in_cast(hazards, call.func, is_native)
            message = f"{reason}, so this call now gets fp32 inputs under autocast"
            hazards.report(codes.KERNEL_GETS_FP32, "native" if is_native else "shim", call, message)
            continue
        hazards.note(
            codes.KERNEL_UNCHECKED, call, f"{reason}, and was not given fp32 inputs: {why}"
        )


def _may_get_half(hazards: Hazards, kernel: KernelCall) -> bool:
    if kernel.dtypes in (Dtypes.INTEGERS, Dtypes.TESTS_FOR_HALF):
        return False
    if kernel.dtypes is Dtypes.UNIFORM and len(kernel.floating) < 2:
        return False
    scope = scope_of(kernel.call)
    if casts_inputs(scope.node) or is_protected(kernel.call):
        return False
    if all(widened_tensor(sole_value(given)) for given in kernel.floating):
        return False
    registration = rf"""{{}}\([\w.]+,\s*["']{kernel.use.kernel}["']"""
    if hazards.project.search("register_float_function", registration):
        return False
    if is_in_network(hazards.flow, scope):
        return True
    # Fused optimizers and metrics are in the training loop too, and would only earn notes.
    return (
        kernel.dtypes is not Dtypes.UNKNOWN
        and not kernel.may_write
        and any(_may_be_under_autocast(fate, kernel.call) for fate in hazards.migrated)
    )


def _may_be_under_autocast(fate: Fate, call: ast.Call) -> bool:
    """Elsewhere the cast would do nothing. The shim has autocast on wherever Apex cast."""
    graph, activity, places = fate.setup.flow.calls, fate.setup.activity, [call]
    for place in places if activity.casts_at(call) else ():
        scope, blocks = scope_of(place), (a for a in ancestors(place) if isinstance(a, ast.With))
        if fate.outcome == "shim" or any(within(place, region) for region in fate.plan.regions):
            return True
        if any("autocast" in unparse(item) for block in blocks for item in block.items):
            return True
        if scope.outer:
            is_decorated = bool(getattr(scope.node, "decorator_list", ()))
            if is_decorated or not graph.callers(scope) or graph.escapes(scope):
                return True
            places += [site.call for site in activity.callers(scope) if site.call not in places]
    return False
