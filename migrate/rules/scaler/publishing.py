"""Puts a new scaler on its optimizers, where that is its home."""

import ast

from ... import codes
from ...analysis.apex.initialize import Initialize
from ...analysis.apex.optimizers import may_be_list
from ...analysis.python import values as v
from ...analysis.python.bindings import sole_value
from ...analysis.python.modules import text_of
from ...analysis.python.syntax import dominates, dotted, is_pure, unique, unparse
from ...edits import Line
from ..context import Context
from ..plan import Obstacle
from .optimizer_storage import OptimizerHome, each_optimizer
from .rebinding import pairs_of
from .storage import SelfHome


def direct_variable(home: OptimizerHome, initialize: Initialize) -> str | None:
    """`optimizer.scaler`, if the scaler needs no other name where it is made."""
    first, *others = initialize.optimizers
    own = set(home.scalers_of(initialize))
    if (
        others
        or isinstance(home, SelfHome)
        or home.uses_beside(initialize)
        or any(len(home.scalers[number]) > 1 for number in own)
        or any(own & {*home.scalers_of(i)} for i in home.initializes if _follows(i, initialize))
        or may_be_list(home.context.flow, first)
        or _may_be_none(home.context, first)
    ):
        return None
    return f"{_spelled(initialize, first)}.{home.attribute}"


def _follows(later: Initialize, first: Initialize) -> bool:
    return later is not first and dominates(first.statement, later.call)


def publishing(home: OptimizerHome, initialize: Initialize) -> list[Line]:
    context, lines = home.context, list[Line]()
    pairs = unique(
        (optimizer.expression, number)
        for slot, group in enumerate(context.events.optimizers)
        for optimizer in group
        for number, served in enumerate(home.scalers)
        if optimizer.initialize is initialize and slot in served
    )
    for optimizer, number in pairs:
        spelled = _spelled(initialize, optimizer)
        store = f".{home.attribute} = {home.variable(initialize, number)}"
        if may_be_list(context.flow, optimizer):
            each, loop = each_optimizer(context, initialize.call, optimizer, spelled)
            lines += [loop, f"\t{each}{store}"]
        elif _may_be_none(context, optimizer):
            lines += [f"if {spelled} is not None:", f"\t{spelled}{store}"]
        else:
            lines.append(spelled + store)
    return lines


def _may_be_none(context: Context, optimizer: ast.expr) -> bool:
    name = dotted(optimizer)
    if name and any(name in unparse(test) for test in context.guards.around(optimizer)):
        return False
    is_built_here = isinstance(sole_value(optimizer), ast.Call)
    values = context.flow.values(optimizer)
    return not is_built_here and any(isinstance(x, v.Constant) for x in values)


def _spelled(initialize: Initialize, optimizer: ast.expr) -> str:
    """The optimizer after the rebinding, by the name that this gives it."""
    statement, options = initialize.statement, initialize.options
    if isinstance(statement, ast.Assign) and not isinstance(optimizer, ast.Name):
        source = ast.Tuple([options["models"], options["optimizers"]], ast.Load())
        for target, given in pairs_of(statement.targets[0], source):
            if given is optimizer and not (is_pure(given) and dotted(target) in (None, "", "_")):
                return text_of(target)
    if is_pure(optimizer):
        return text_of(optimizer)
    message = "the optimizer is built inside the call; assign it to a name first"
    raise Obstacle(codes.UNSUPPORTED_INITIALIZE, optimizer, message)
