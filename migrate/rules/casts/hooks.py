"""What a forward hook keeps needs no cast if only the pass itself reads it."""

import ast

from ...analysis.forward.coverage import Coverage
from ...analysis.python.flow import is_self
from ...analysis.python.modules import Scope, scope_of
from ...analysis.python.syntax import end, parent, start
from .widening import Widener


def stays_in_a_pass(widener: Widener, coverage: Coverage, kept: ast.expr) -> bool:
    """`self.features[key] = kept`, which only a `forward` reads, after it has run its layers."""
    # The casts of a model's own outputs are chosen earlier, and do not look into hooks.
    initializes = coverage.program.setup.initializes
    if any(i.levels & {"O2", "O3"} or "cast_model_outputs" in i.options for i in initializes):
        return False
    targets = getattr(parent(kept), "targets", [])
    holder = targets[0] if len(targets) == 1 else None
    while isinstance(holder, ast.Subscript):
        holder = holder.value
    if not (isinstance(holder, ast.Attribute) and is_self(holder.value)):
        return False
    modules = coverage.program.modules_with(holder.attr)
    mentions = (each for module in modules for each in module.attributes.get(holder.attr, ()))
    reads: list[ast.expr] = [each for each in mentions if not _is_written(each)]
    for read in reads:
        function = scope_of(read)
        # What is made of it must be known to be half, to be cast as it leaves the network.
        if not widener.precision.may_be_half(read):
            return False
        if function.name == "forward":
            if not _follows_a_layer(coverage, function, read):
                return False
        elif function.name.startswith("__") or coverage.program.has_unseen_callers(function):
            return False
        else:
            reads += [c for c in coverage.program.calls_named(function.name) if c not in reads]
    return any(scope_of(read).name == "forward" for read in reads)


def _is_written(node: ast.expr) -> bool:
    above = parent(node)
    if isinstance(above, ast.Subscript) and above.value is node:
        return _is_written(above)
    return isinstance(getattr(node, "ctx", None), ast.Store) and isinstance(above, ast.Assign)


def _follows_a_layer(coverage: Coverage, forward: Scope, read: ast.expr) -> bool:
    passes = coverage.passes
    earlier = (call for call in forward.calls if call.args and end(call) < start(read))
    calls = (call for scope in coverage.opened for call in scope.calls)
    sites = (site for call in calls for site in passes.flow.calls.callees(call))
    return (
        coverage.is_run_by_torch(forward)
        and all(coverage.may_be_cast(site.call) for site in sites if site.callee is forward)
        and any(passes.is_pass(call) or passes.callees.is_opaque(call) for call in earlier)
    )
