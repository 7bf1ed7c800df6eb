"""O1 cast every op and O2 only the models. A level that is chosen at run time gets one of these."""

import ast
from collections.abc import Iterator

from ... import codes
from ...analysis.dtypes.callees import is_loss_class
from ...analysis.dtypes.torch_ops import NO_WEIGHTS
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.demand import Demand
from ...analysis.forward.fp32_networks import Weights, weights_of
from ...analysis.forward.outside_networks import outside_passes, runs_outside_network
from ...analysis.forward.passes import Effect, Kind, called_object
from ...analysis.python.flow import is_self
from ...analysis.python.modules import place, scope_of, text_of
from ...analysis.python.syntax import find, receiver, start, unique
from ..context import Context

_MAX_PLACES = 4


def note_other_levels(context: Context, coverage: Coverage, demand: Demand) -> None:
    as_at_o2 = context.passes.casts_only_models
    levels = {level for each in context.setup.initializes for level in each.levels}
    others = " and ".join(sorted(levels & ({"O1"} if as_at_o2 else {"O2", "O3"})))
    if not others:
        return
    calls = unique([*_other_networks(context), *demand.untraced])
    networks = (c for c in calls if context.activity.casts_at(c) and not _has_no_layers(context, c))
    found: list[ast.AST] = [call for call in networks if coverage.may_be_cast(call) != as_at_o2]
    if not (found or as_at_o2):
        found = [each for each in coverage.regions if Effect.MATMUL in demand.effects(each)]
    told = {(f.path, f.line) for f in context.plan.findings if f.code == codes.PASS_STAYS_FP32.id}
    lines = {(place(each)[0], start(each)[0]): each for each in found}
    if untold := [lines[line] for line in sorted(lines) if line not in told]:
        first, *rest = untold
        also = ", ".join(context.project.describe(each, first) for each in rest[:_MAX_PLACES])
        what = _described(context, first)
        message = (
            "at O1 Apex cast this too; it now runs in fp32 at every level"
            if as_at_o2
            else f"{what} ran in fp32 at {others}; it is now under autocast, as at O1"
        ) + (f" (likewise {also})" if also else "")
        context.plan.note(codes.ONE_LEVEL_FOR_ALL, first, message)


def _described(context: Context, work: ast.AST) -> str:
    if not isinstance(work, ast.Call):
        return "a matrix product outside the model"
    if weights_of(context.passes, called_object(work)) == {Weights.FP32}:
        return f"this `{text_of(work.func)}` is not what `amp.initialize` was given, so it"
    return f"any layer or matrix product in `{text_of(work.func)}` that is not the model's"


def note_outside_networks(context: Context, coverage: Coverage) -> None:
    """A block cannot leave out what the model itself calls."""
    if context.passes.casts_only_models:
        calls = find(ast.Call, *coverage.regions)
        for call in outside_passes(context.passes, calls)[:_MAX_PLACES]:
            message = (
                f"`{text_of(call.func)}` can run a network that O2 and O3 left in fp32, and is now"
                " under the model's autocast; to keep fp32, run it with autocast off"
            )
            context.plan.note(codes.ONE_LEVEL_FOR_ALL, call, message)


def _has_no_layers(context: Context, call: ast.Call) -> bool:
    """All that it can run is in sight, or is torch's own and has neither weights nor products."""
    callees, flow = context.passes.callees, context.flow
    calls = [call]
    for each in calls:
        classes, sites = callees.outside_classes(each), flow.calls.callees(each)
        is_object = classes and ((owner := receiver(each)) is None or is_self(owner))
        if each is call or is_object or context.passes.kind(each):
            if classes is None or not (classes or sites) or not all(map(_is_weightless, classes)):
                return False
        elif callees.is_opaque(each):
            return False
        if any(Effect.MATMUL in context.passes.effects_of(site.callee) for site in sites):
            return False
        calls += unique(x for site in sites for x in site.callee.calls if x not in calls)
    return True


def _is_weightless(layer: str) -> bool:
    return is_loss_class(layer) or layer.removeprefix("torch.nn.") in NO_WEIGHTS


def _other_networks(context: Context) -> Iterator[ast.Call]:
    passes = context.passes
    for call in (call for scope in context.activity.scopes for call in scope.calls):
        if passes.is_of_a_network(scope_of(call)):
            yield from [call] if runs_outside_network(passes, call) else []
            continue
        network = called_object(call) if passes.kind(call) else receiver(call)
        if network is not None and not is_self(network) and passes.is_pass(call):
            weights = weights_of(passes, network)
            if Weights.FP32 in weights or (passes.kind(call) is Kind.NETWORK and not weights):
                yield call
