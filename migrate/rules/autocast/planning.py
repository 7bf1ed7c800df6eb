"""Plans a setup's autocast blocks, and the casts that they call for."""

import ast

from ... import codes
from ...analysis.dtypes.float64 import float64_sources
from ...analysis.dtypes.precision import Precision
from ...analysis.dtypes.torch_ops import LOWERED
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.demand import AsUnderApex, Demand, loss_slices
from ...analysis.forward.passes import Effect
from ...analysis.forward.slices import Slice
from ...analysis.python.memo import Worklist
from ...analysis.python.syntax import arguments, find, last_name, receiver
from ...analysis.schedule.sorting import Schedule
from ..casts import fp32_products, op_differences
from ..casts.bce import run_bce_in_fp32
from ..casts.custom_functions import restore_casts_in_backward
from ..casts.epsilons import widen_before_epsilons
from ..casts.exits import widen_exits, widen_model_outputs
from ..casts.explicit_fp32 import keep_explicit_fp32
from ..casts.float64_inputs import narrow_float64_inputs
from ..casts.hand_cast import HandCastWidener, hand_cast
from ..casts.masks import limit_masks
from ..casts.own_blocks import note_questions_about_autocast, serve_own_blocks
from ..casts.promotions import restore_promotions
from ..casts.strict_writes import match_strict_writes
from ..casts.torchscript import note_scripted_products
from ..casts.uncast_inputs import note_half_copies, note_uncast_inputs
from ..casts.widening import Widener
from ..context import Context
from ..plan import Obstacle
from ..scaler.storage import Home
from .blocks import Blocks
from .enabled import Switches
from .half_weights import halve_without_blocks, plan_weights
from .needless_blocks import without_needless_blocks
from .other_levels import note_other_levels, note_outside_networks
from .regions import Regions
from .unseen_passes import note_unseen_passes


def plan_autocast(context: Context, schedule: Schedule | None, home: Home | None) -> None:
    if schedule is None and halve_without_blocks(context):
        return
    initializes = context.setup.initializes
    slices = loss_slices(context, [event.node for event in schedule.backwards] if schedule else [])
    halves_weights = any(i.halves_weights for i in initializes)
    may_halve = any(i.levels & {"O2", "O3"} for i in initializes)
    is_usual = any(i.usual_levels & {"O2", "O3"} and not i.never_casts for i in initializes)
    protects_fp32 = is_usual or (
        may_halve and any(_insists_on_fp32(context, s) for s in slices.values())
    )
    float64 = float64_sources(context.program)
    on_cuda = context.options.device == "cuda"
    precision = Precision(context.tensors, context.program, AsUnderApex(context), on_cuda, set())
    kind = HandCastWidener if hand_cast(context) else Widener
    widener = kind(context, precision, bool(float64) or context.program.has_float64)

    casts_outputs = any("cast_model_outputs" in i.options for i in initializes)
    if may_halve or casts_outputs:
        # A script whose own default is O1 works on half outputs, so the cast must not cost much.
        is_likely = is_usual or any(not i.usual_levels and "O2" in i.levels for i in initializes)
        widen_model_outputs(context, widener, only_tensors=not (is_likely or casts_outputs))
    demand = Demand(context, widener.precision, slices, protects_fp32)
    if demand.without_a_pass:
        message = (
            "the forward pass that computes this loss was not found, so it cannot get autocast;"
            " call the model in a statement of its own, in the training code"
        )
        raise Obstacle(codes.FORWARD_NOT_FOUND, demand.without_a_pass[0], message)
    switches = Switches(context, home, demand.training)
    placement = without_needless_blocks(context, demand, Regions(context, switches, demand).place())
    Blocks(context, switches, demand).write(placement)
    coverage = placement.coverage
    if not coverage.regions:
        _no_pass_found(context, coverage)
        plan_weights(context, coverage)
        return

    widener.precision = widener.precision.under(coverage)
    _restore_casts(context, widener, coverage, [c for s in slices.values() for c in s.calls])
    narrow_float64_inputs(context, widener.precision, coverage, float64)
    note_unseen_passes(context, coverage, demand)
    note_other_levels(context, coverage, demand)
    note_outside_networks(context, coverage)
    note_questions_about_autocast(context, coverage)
    if may_halve:
        note_half_copies(context)
    if halves_weights:
        keep_explicit_fp32(context, widener.precision, coverage)
        note_uncast_inputs(context, widener.precision)
    plan_weights(context, coverage)


def _restore_casts(
    context: Context, widener: Widener, coverage: Coverage, loss_calls: list[ast.Call]
) -> None:
    """From the inside out, so that a value is widened once."""
    was_o1 = any("O1" in i.levels for i in context.setup.initializes)
    if was_o1:
        op_differences.widen_operands(context, widener, coverage)
        op_differences.note_response_norms(context)
        widen_before_epsilons(context, widener, coverage)
    if any("O1" in i.levels and not i.halves_weights for i in context.setup.initializes):
        restore_promotions(context, widener, coverage)
        fp32_products.keep_fp32_products(context, widener, coverage)
        note_scripted_products(context, coverage)
    run_bce_in_fp32(context, widener, coverage)
    serve_own_blocks(context, widener, coverage)
    widen_exits(context, widener, coverage, loss_calls)
    op_differences.match_in_place_products(context, widener, coverage)
    if was_o1:
        op_differences.widen_on_the_way_to_numpy(context, widener, coverage)
    widener.finish(coverage)
    restore_casts_in_backward(context)
    limit_masks(context, widener.precision)
    match_strict_writes(context, widener.precision)


def _no_pass_found(context: Context, coverage: Coverage) -> None:
    is_told = context.plan.has(codes.PASS_STAYS_FP32)
    if is_told or coverage.exempt or all(i.never_casts for i in context.setup.initializes):
        return
    for scope in context.activity.scopes:
        for call in filter(context.activity.covers, scope.calls):
            tensor = receiver(call, "half")
            if tensor is not None and not context.passes.is_model(tensor):
                message = "inputs are cast to half by hand, for a forward pass that was not found"
                raise Obstacle(codes.FORWARD_NOT_FOUND, call, message)
    message = "no forward pass follows in the project; passes made by outside code now run in fp32"
    context.plan.note(codes.PASS_STAYS_FP32, context.setup.anchor, message)


def _insists_on_fp32(context: Context, sliced: Slice) -> bool:
    """Whether the loss multiplies matrices that it casts with `.float()` itself."""
    calls = Worklist(c for c in sliced.calls if Effect.MODEL not in context.passes.effects(c.func))
    for call in calls:
        if last_name(call.func) in LOWERED and any(
            receiver(c, "float") for c in find(ast.Call, call)
        ):
            return True
        if not context.passes.is_pass(call) or any(
            map(context.passes.is_pass, find(ast.Call, *arguments(call)))
        ):
            for site in context.flow.calls.callees(call):
                calls.add(site.callee.calls)
    return False
