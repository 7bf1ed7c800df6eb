"""`with amp.scale_loss(...)` becomes `scaler.scale(loss)`, and so do bare backward passes."""

import ast

from ... import codes
from ...analysis.apex.optimizers import may_be_list
from ...analysis.apex.setups import scaled_optimizers, scaled_uses
from ...analysis.forward.passes import Effect
from ...analysis.gradients.events import Act, Event
from ...analysis.python.bindings import reaching
from ...analysis.python.modules import scope_of
from ...analysis.python.syntax import (
    argument,
    call_of,
    find,
    last_name,
    parent,
    receiver,
    statement_of,
    unique,
    unparse,
    within,
)
from ...analysis.schedule.sorting import Schedule
from ...edits import Part
from ..context import Context
from ..plan import Obstacle
from .storage import Home


def check_scale_loss(context: Context, call: ast.Call) -> None:
    block = statement_of(call)
    if not (isinstance(parent(call), ast.withitem) and isinstance(block, ast.With)):
        message = (
            "`scale_loss` is not used in a `with` statement; write `with amp.scale_loss(loss,"
            " optimizer) as scaled:` around `scaled.backward()`, in one function"
        )
        raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, call, message)
    if argument(call, 0, "loss") is None or not scaled_optimizers(call):
        message = (
            "`scale_loss` gets its arguments through `*`; spell out the loss and the optimizer"
        )
        raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, call, message)
    if not context.events.everything:
        message = "no `amp.initialize` with an optimizer leads here"
        raise Obstacle(codes.NO_INITIALIZE, call, message)
    if argument(call, 5, "delay_overflow_check") is not None:
        message = "GradScaler has no `delay_overflow_check`; remove that argument"
        raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, call, message)
    if find(ast.Return, block) and not _runs_backward(context, block):
        message = (
            "the scaled loss leaves this block before its backward pass; call `backward()` inside"
            " the block"
        )
        raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, call, message)
    for event in (event for statement in block.body for event in context.events.of(statement)):
        if event.act in (Act.STEP, Act.BACKWARD):
            what = (
                "steps the optimizer on scaled gradients"
                if event.act is Act.STEP
                else "has another `scale_loss` in it"
            )
            message = f"this `scale_loss` block {what}; move that below the block"
            raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, event.node, message)


def _runs_backward(context: Context, block: ast.With) -> bool:
    return any(Effect.TRAINS in context.passes.effects(statement) for statement in block.body)


def only_backward(call: ast.Call) -> ast.Name | None:
    """`scaled` in `scaled.backward()`, if the block's variable serves for nothing else."""
    uses = scaled_uses(call) or []
    method = parent(uses[0]) if len(uses) == 1 else None
    block = statement_of(call)
    if isinstance(method, ast.Attribute) and method.attr == "backward" and call_of(method):
        return (
            uses[0]
            if isinstance(block, ast.With) and statement_of(method) is block.body[0]
            else None
        )
    return None


def rewrite_backwards(context: Context, schedule: Schedule, home: Home) -> None:
    for node in unique(event.node for event in schedule.backwards):
        assert isinstance(node, ast.Call)
        events = [event for event in schedule.backwards if event.node is node]
        if node in context.events.scale_losses:
            rewrite_block(context, node, _scaler(context, schedule, home, events))
        else:
            _check_not_scaled_yet(context, node)
            _scale_bare(context, node, _scaler(context, schedule, home, events))
    _report(context, schedule)


def _scaler(context: Context, schedule: Schedule, home: Home, events: list[Event]) -> str:
    node = events[0].node
    numbers = schedule.scalers_of(events[0].slots)
    named = context.events.optimizers_in(events[0]) if node in context.events.scale_losses else []
    return home.at(node, numbers[0], named[0] if named else None)


def rewrite_block(context: Context, call: ast.Call, scaler: str | None) -> None:
    """Without a scaler, the loss is used as it is."""
    block, item, loss = statement_of(call), parent(call), argument(call, 0, "loss")
    assert isinstance(block, ast.With) and isinstance(item, ast.withitem) and loss
    edits = context.edits
    use = only_backward(call)
    if use is not None:
        edits.replace(use, *_scaled(scaler, loss, statement_of(use)))
    elif item.optional_vars is not None and scaled_uses(call) != []:
        edits.before(block.body[0], (item.optional_vars, " = ", *_scaled(scaler, loss, block)))
    for backward in _unscaled_backwards(context, call, block) if scaler else ():
        assert scaler
        _scale_bare(context, backward, scaler)
        message = (
            "this is not the scaled loss, so Apex divided its gradients by the loss scale, which"
            " all but erased them; it is now scaled, and trains as it does in fp32"
        )
        if not all(each.never_casts for each in context.setup.initializes):
            context.plan.note(codes.UNSCALED_IN_BLOCK, backward, message)
    if others := [other for other in block.items if other is not item]:
        header: list[Part] = []
        for other in others:
            header += [", " if header else "with ", other.context_expr]
            header += [" as ", other.optional_vars] if other.optional_vars else []
        edits.wrap(block.body, (*header, ":"))
    edits.keep_only(block, block.body)
    for keyword in call.keywords:
        if keyword.arg in ("loss_id", "delay_unscale"):
            context.drop_argument(keyword.value)


def _unscaled_backwards(context: Context, call: ast.Call, block: ast.With) -> list[ast.Call]:
    """`loss.backward()` in a block that was meant for `scaled.backward()`."""
    uses, calls = scaled_uses(call), find(ast.Call, *block.body)
    is_spent = uses is not None and all(last_name(parent(u) or u) == "backward" for u in uses)
    found = []
    for backward in (c for c in calls if last_name(c.func) == "backward"):
        loss, is_plain = (
            _loss_of(context, backward),
            len(backward.args) <= _is_function(context, backward),
        )
        if not (loss and is_plain) or any(k.arg != "retain_graph" for k in backward.keywords):
            continue  # a gradient that it is given may be scaled already
        bindings = reaching(loss) if isinstance(loss, ast.Name) else [block]
        is_other = (
            loss not in (uses or ()) if is_spent else not any(within(b, block) for b in bindings)
        )
        found += [backward] if is_other and context.passes.is_backward(backward) else []
    if uses == [] and not found and _runs_backward(context, block):
        message = "nothing uses the scaled loss of this block; call `backward()` on it"
        raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, call, message)
    return found


def _is_function(context: Context, backward: ast.Call) -> bool:
    return bool(context.flow.externals(backward.func))


def _loss_of(context: Context, backward: ast.Call) -> ast.expr | None:
    return (
        argument(backward, 0, "tensors") if _is_function(context, backward) else receiver(backward)
    )


def _scaled(scaler: str | None, loss: ast.expr, backward: ast.AST) -> tuple[Part, ...]:
    is_atom = isinstance(loss, ast.Name | ast.Attribute | ast.Subscript | ast.Call)
    atom: tuple[Part, ...] = (loss,) if is_atom else ("(", loss, ")")
    if scaler is None:
        return atom
    # A loss that is no scalar keeps its dtype when scaled, and would overflow in half precision.
    calls = [call for call in find(ast.Call, backward) if receiver(call, "backward")]
    if any(argument(call, 0, "gradient") for call in calls):
        return (f"{scaler}.scale(", *atom, ".float())")
    return (f"{scaler}.scale(", loss, ")")


def _check_not_scaled_yet(context: Context, backward: ast.Call) -> None:
    """A bare backward pass may get its loss from a `scale_loss` in another function."""
    events, loss = context.events, receiver(backward)
    bindings = reaching(loss) if isinstance(loss, ast.Name) else []
    is_lent = events.lenders and any(isinstance(parent(b), ast.withitem) for b in bindings)
    callers = context.activity.callers(scope_of(backward)) if scope_of(backward).outer else []
    if is_lent or any(events.in_block(site.call) for site in callers):
        message = (
            "the loss of this backward pass is scaled on some paths, and not on others; call"
            " `backward()` inside the `scale_loss` block"
        )
        raise Obstacle(codes.UNSUPPORTED_SCALE_LOSS, backward, message)


def _scale_bare(context: Context, call: ast.Call, scaler: str) -> None:
    is_function, loss = _is_function(context, call), _loss_of(context, call)
    if loss is None:
        raise Obstacle(
            codes.GRADIENT_ORDER,
            call,
            "this backward pass must be scaled; pass its loss as a plain argument",
        )
    if isinstance(loss, ast.Name | ast.Attribute | ast.Subscript | ast.Call) or is_function:
        context.edits.replace(loss, f"{scaler}.scale(", loss, ")")
    else:
        context.edits.replace(call.func, f"{scaler}.scale(", loss, ").backward")


def _names_several(context: Context, block: ast.AST) -> bool:
    """And not one optimizer that we cannot tell from the others."""
    given = scaled_optimizers(block) if isinstance(block, ast.Call) else []
    return len(given) != 1 or may_be_list(context.flow, given[0])


def _report(context: Context, schedule: Schedule) -> None:
    blocks = [event for event in schedule.backwards if event.node in context.events.scale_losses]
    is_fixed = all(
        i.may_be_static and isinstance(i.options["loss_scale"], ast.Constant)
        for i in context.setup.initializes
        if i.optimizers
    )
    for event in [] if is_fixed else schedule.unchecked[:1]:
        message = "no step uses this backward pass, so an overflow in it no longer lowers the scale"
        context.plan.note(codes.BACKWARD_WITHOUT_STEP, event.node, message)
    for event in [e for e in blocks if len(e.slots) > 1 and _names_several(context, e.node)][:1]:
        message = "an overflow now skips only the optimizers whose own gradients overflowed"
        context.plan.note(codes.SKIPS_PER_OPTIMIZER, event.node, message)
    for served in schedule.scalers:
        calls = [e.node for e in blocks if e.slots & served and isinstance(e.node, ast.Call)]
        ids = [argument(call, 2, "loss_id") or ast.Constant(0) for call in calls]
        if len({unparse(i) for i in ids}) > 1 or not all(isinstance(i, ast.Constant) for i in ids):
            context.plan.note(
                codes.SHARED_SCALE, calls[0], "losses with different `loss_id`s now share one scale"
            )
