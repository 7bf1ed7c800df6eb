"""Steps go through the scaler, with `unscale_` before readers and `update()` afterwards."""

import ast

from .. import codes
from ..analysis import values as v
from ..analysis.events import Act, Event
from ..analysis.indirect import applied_by
from ..analysis.modules import Scope, text_of
from ..analysis.setups import scaled_optimizers
from ..analysis.syntax import (
    Comprehension,
    arguments,
    blocks,
    call_of,
    constant,
    dotted,
    last_name,
    local_ancestors,
    receiver,
    statement_of,
    unique,
    within,
)
from ..edits import Line, Part
from .context import Context, real_scope
from .homes import Home
from .optimizer_home import optimizer_at
from .plan import Obstacle
from .schedule import Schedule


def check_steps(context: Context, schedule: Schedule) -> None:
    for mention in context.setup.step_mentions:
        if call_of(mention) is None and context.activity.covers(mention):
            raise Obstacle(
                codes.UNSUPPORTED_STEP, mention, "`step` is passed on instead of being called"
            )
        elif (
            (call := call_of(mention))
            and context.activity.covers(call)
            and any(_is_closure(context, given, call) for given in arguments(call))
        ):
            raise Obstacle(codes.UNSUPPORTED_STEP, call, "GradScaler cannot step with a closure")
    for step in schedule.steps:
        statement = statement_of(step.node)
        repeats = any(isinstance(a, Comprehension) for a in local_ancestors(step.node))
        if (
            isinstance(statement, ast.Return)
            or blocks(statement)
            or (repeats and _has_backward(context, statement))
        ):
            raise Obstacle(
                codes.UNSUPPORTED_STEP,
                step.node,
                "nothing can follow this step; make it a statement of its own",
            )
    traced = {event.node for event in schedule.every_step}
    for call in filter(None, map(call_of, context.setup.step_mentions)):
        if call not in traced and _is_lost(context, call):
            raise Obstacle(codes.GRADIENT_ORDER, call, "we cannot tell when this step runs")
    for call in schedule.unknown_steps:
        message = f"`{text_of(call.func)}` may step the optimizer out of our sight"
        raise Obstacle(codes.STEP_NOT_FOUND, call, message)
    for event in schedule.stepless:
        if event.node in context.events.scale_losses and not _needs_no_step(
            context, schedule, event
        ):
            raise Obstacle(
                codes.STEP_NOT_FOUND,
                event.node,
                "no `step()` of this optimizer follows in the project",
            )
    fed = {slot for backward in schedule.backwards for slot in backward.slots}
    never_scaled = fed.difference(*(step.slots for step in schedule.steps))
    for step in (step for step in schedule.every_step if step.slots <= never_scaled):
        message = (
            "the gradients seem to be cleared before every step, so we cannot tell what this one"
            " applies"
        )
        raise Obstacle(codes.GRADIENT_ORDER, step.node, message)


def _has_backward(context: Context, statement: ast.stmt) -> bool:
    events = context.events
    return any(Act.BACKWARD in events.acts_in(event) for event in events.of(statement))


def _is_closure(context: Context, given: ast.expr, step: ast.Call) -> bool:
    named = any(k.value is given and k.arg in ("closure", None) for k in step.keywords)
    callable_ = any(isinstance(x, v.Callable | v.Partial) for x in context.flow.values(given))
    return constant(given) is not None and (named or callable_ or "closure" in last_name(given))


def _is_lost(context: Context, call: ast.Call) -> bool:
    """A step that the trace never met, though no guard of Apex's keeps it away."""
    if context.guards.excludes(call):
        return False
    scope, activity = real_scope(call), context.activity
    is_whole_hook = scope in activity.roots and Act.BACKWARD in context.events.acts_of(scope)
    return (activity.covers(call) and is_whole_hook) or _is_run_by_outside_code(context, scope)


def _is_run_by_outside_code(context: Context, function: Scope) -> bool:
    """It is handed on, or a caller of it is, where the gradients are computed."""
    flow, functions = context.flow, [function]
    for current in functions:
        callers = flow.calls.callers(current) if current.outer else []
        sites = (site for site in callers if not context.guards.excludes(site.call))
        functions += [
            s for s in unique(real_scope(site.call) for site in sites) if s not in functions
        ]
    training = filter(context.events.trains, context.activity.scopes)
    calls = (
        call for scope in training for call in scope.calls if not context.guards.excludes(call)
    )
    return any(handed in functions for call in calls for handed in applied_by(flow, call))


def _needs_no_step(context: Context, schedule: Schedule, event: Event) -> bool:
    """The gradients are cleared again, or the whole program is in sight and takes no step."""
    if event in schedule.handed_on:
        return False
    if event in schedule.discarded:
        return True
    in_sight = real_scope(event.node) not in context.activity.roots
    return in_sight and all(
        scope.outer is None or context.flow.calls.callers(scope) for scope in context.activity.after
    )


def rewrite_steps(context: Context, schedule: Schedule, home: Home) -> None:
    for node in unique(step.node for step in schedule.steps):
        step = next(step for step in schedule.steps if step.node is node)
        optimizer = receiver(node)
        assert isinstance(node, ast.Call) and optimizer
        scaler = home.at(node, schedule.scalers_of(step.slots)[0], optimizer)
        rest: list[Part] = []
        for given in (*node.args, *node.keywords):
            rest += (
                []
                if constant(
                    getattr(given, "value", None) if isinstance(given, ast.keyword) else given
                )
                is None
                else [", ", given]
            )
        context.edits.replace(node, f"{scaler}.step(", optimizer, *rest, ")")
        if node in schedule.guarded:
            context.edits.wrap(
                [statement_of(node)], _if_gradients(context, node, text_of(optimizer))
            )
    for (statement, after), marks in schedule.marks.items():
        for event in marks:
            if event.act is Act.UNSCALE:
                context.edits.before(
                    statement, *_unscaling(context, schedule, home, event, statement)
                )
            else:
                _add_update(context, schedule, home, event, statement, after)


def _add_update(
    context: Context, schedule: Schedule, home: Home, event: Event, statement: ast.stmt, after: bool
) -> None:
    steps = [
        s.node
        for s in schedule.steps
        if real_scope(s.node) is real_scope(statement) and s.slots & event.slots
    ]
    inside = [step for step in steps if within(step, statement)] or steps
    optimizer = receiver(inside[-1]) if inside else None
    line = f"{home.at(statement, schedule.scalers_of(event.slots)[0], optimizer)}.update()"
    if schedule.updates_under_guard(event) and statement is statement_of(event.node):
        context.edits.substitute(statement, (statement,), line)
    elif after:
        context.edits.after(statement, line)
    else:
        context.edits.before(statement, line)


def _if_gradients(context: Context, at: ast.AST, optimizer: str) -> str:
    """`scaler.step` raises where a plain step would quietly do nothing."""
    return f"if any(p.grad is not None {context.spell.parameters_of(at, optimizer)}):"


def _unscaling(
    context: Context, schedule: Schedule, home: Home, event: Event, statement: ast.stmt
) -> list[Line]:
    named = [
        e for e in context.events.optimizers_in(event) if context.events.slots(e) == event.slots
    ]
    direct = named[0] if named and statement is statement_of(event.node) else None
    lines: list[Line] = []
    for slot in sorted(event.slots)[: 1 if direct else None]:
        number = schedule.scalers_of(frozenset({slot}))[0]
        optimizer = direct or optimizer_at(context, statement, frozenset({slot}))
        if optimizer is None:
            return _unscale_all(context, home, event, statement, number)
        line = f"{home.at(statement, number, optimizer)}.unscale_({_spelled(optimizer)})"
        if event.node in schedule.guarded:
            lines += [_if_gradients(context, statement, _spelled(optimizer)), f"\t{line}"]
        else:
            lines.append(line)
    return lines


def _spelled(optimizer: ast.expr) -> str:
    return dotted(optimizer) or text_of(optimizer)


def _unscale_all(
    context: Context, home: Home, event: Event, statement: ast.stmt, scaler: int
) -> list[Line]:
    """The optimizers have no names of their own here, but `scale_loss` had a list of them."""
    for call in context.events.scale_losses:
        given = scaled_optimizers(call)
        if (
            real_scope(call) is real_scope(statement)
            and len(given) == 1
            and context.events.slots(*given) == event.slots
        ):
            if last_name(given[0]).endswith("s"):
                each = context.new_local(statement, "opt", "each_optimizer")
                holder = home.at(statement, scaler, given[0])
                return [f"for {each} in {text_of(given[0])}:", f"\t{holder}.unscale_({each})"]
            return [f"{home.at(statement, scaler, given[0])}.unscale_({text_of(given[0])})"]
    message = "gradients are read here, where the optimizer that must unscale them is not at hand"
    raise Obstacle(codes.SCALER_OUT_OF_REACH, event.node, message)
