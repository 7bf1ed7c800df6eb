"""Passes that Apex cast and autocast does not reach. They are more exact, but get a note."""

import ast
import re
from collections.abc import Iterator
from itertools import islice

from ... import codes
from ...analysis import guesses
from ...analysis.dtypes.callees import is_known_package
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.demand import Demand
from ...analysis.forward.generators import runs_too_late
from ...analysis.forward.passes import Effect, Kind, called_object, is_lazy_map
from ...analysis.forward.untraced_passes import is_looked_up, is_untraced
from ...analysis.python import values as v
from ...analysis.python.bindings import reads_of_result
from ...analysis.python.modules import Scope, module_of, scope_of, text_of
from ...analysis.python.syntax import (
    Function,
    arguments,
    decorator_names,
    dotted,
    find,
    last_name,
    parent,
    unique,
)
from ..context import Context

_MAX_NOTES = 5
_RUNNERS = frozenset(
    {"jacobian", "hessian", "jvp", "vjp", "hvp", "vhp", "jacrev", "jacfwd", "update_bn"}
    | {"map", "starmap", "tree_map", "submit"}
)
"""Functions of torch and of Python that call what they are given."""
_HELPERS_OF_TIMM = re.compile(
    r"timm\.(models|utils)\.(\w+\.)?"
    r"((resume|load)_checkpoint|get_state_dict|unwrap_model|reduce_tensor|distribute_bn)"
)
_IMPLICIT = ("__getitem__", "__iter__", "__next__")

_Found = Iterator[tuple[ast.AST, str]]


def note_unseen_passes(context: Context, coverage: Coverage, demand: Demand) -> None:
    candidates = [
        *_left_out(context, coverage, demand),
        *_run_by_outside_code(context, coverage),
        *_untraced(context, coverage, demand),
        *_run_without_a_call(context, coverage),
        *_inherited(context),
        *_never_seen_called(context),
        *_never_run(context, coverage),
    ]
    found = [(node, why) for node, why in candidates if not _is_timms_helper(context, node)]
    for number, (node, message) in enumerate(found[:_MAX_NOTES], 1):
        rest = [context.project.describe(other, node) for other, _ in found[_MAX_NOTES:]]
        also = f" (likewise {', '.join(rest)})" if rest and number == _MAX_NOTES else ""
        context.plan.note(codes.PASS_STAYS_FP32, node, message + also)


def _is_timms_helper(context: Context, call: ast.AST) -> bool:
    """It saves, loads or averages, and runs no network."""
    if not isinstance(call, ast.Call):
        return False
    names = context.flow.externals(call.func)
    if isinstance(call.func, ast.Name) and not context.flow.values(call.func):
        stars = (each.module for each in module_of(call).star_imports if not each.level)
        names = [f"timm.utils.{call.func.id}"] if "timm.utils" in stars else []
    return bool(names) and all(map(_HELPERS_OF_TIMM.fullmatch, names))


def _left_out(context: Context, coverage: Coverage, demand: Demand) -> _Found:
    """Whatever the reason that no block could be put there. One note for each function."""
    told = {(f.path, f.line) for f in context.plan.findings if f.code == codes.PASS_STAYS_FP32.id}
    for scope in unique([*coverage.opened, *map(scope_of, demand.untraced)]):
        lines = {statement.lineno for statement in find(ast.stmt, *scope.body)}
        if not any(path == scope.module.path and line in lines for path, line in told):
            yield from islice(_left_out_in(context, coverage, demand, scope), 1)


def _left_out_in(context: Context, coverage: Coverage, demand: Demand, scope: Scope) -> _Found:
    passes = context.passes
    for call in filter(context.activity.casts_at, scope.calls):
        was_cast = Effect.MODEL in passes.call_effects(call) or (
            Effect.NETWORK in demand.casts
            and passes.kind(call) is Kind.NETWORK
            and passes.surely_runs_network(call)
        )
        is_opened = any(s.callee in coverage.opened for s in context.flow.calls.callees(call))
        if is_lazy_map(call) and call.args and passes.is_model(call.args[0]):
            yield call, "`map` runs the model later, in fp32; make a list of its results"
        elif was_cast and runs_too_late(coverage, call) and not coverage.is_exempt(call):
            yield call, "this generator runs the model later, in fp32; make a list of its results"
        elif was_cast and not is_opened and coverage.is_outside(call):
            yield call, "this pass could not be put under autocast, so it now runs in fp32"
        elif call in demand.untraced and not (
            coverage.may_be_cast(call) or coverage.is_exempt(call)
        ):
            yield call, f"if `{text_of(call.func)}` is a network that Apex cast, it is now in fp32"


def _untraced(context: Context, coverage: Coverage, demand: Demand) -> _Found:
    """Nothing shows that it is a network, but it is called like one and gives a tensor."""
    passes = context.passes
    for scope in context.activity.scopes if Effect.NETWORK in demand.casts else ():
        for call in filter(context.activity.casts_at, scope.calls):
            is_handled = call in demand.untraced or coverage.may_be_cast(call)
            if is_handled or coverage.is_exempt(call) or not is_untraced(passes, call):
                continue
            # A writer or a meter has an `add` too.
            methods = {last_name(parent(each) or each) for each in reads_of_result(call)}
            is_tensor = context.tensors.is_tensor(call) and "add" not in methods
            if is_tensor and not passes.callees.is_from_a_library(call):
                yield (
                    call,
                    f"if `{text_of(call.func)}` is a network that Apex cast, it is now in fp32",
                )
                break


def _run_by_outside_code(context: Context, coverage: Coverage) -> _Found:
    for call in (c for scope in context.activity.scopes for c in scope.calls):
        names, name = context.flow.externals(call.func), last_name(call.func)
        is_outside = any(not each.startswith(("torch.", "builtins.")) for each in names)
        is_by_name = is_looked_up(call) and is_untraced(context.passes, call)
        is_chain = name == "Sequential" and context.passes.casts_only_models
        is_runner = (is_chain or name in _RUNNERS) and not context.flow.calls.resolved(call)
        may_run = (
            is_by_name
            or is_runner
            or (
                is_outside
                and (guesses.sounds_like_evaluation(name) or _gives_result(context, call))
            )
        )
        if (
            may_run
            and context.activity.casts_at(call)
            and not coverage.in_region(call)
            and any(_runs_the_model(context, given) for given in filter(dotted, arguments(call)))
            and not (is_lazy_map(call) and context.passes.is_model(call.args[0]))
        ):
            why = "this function is looked up" if is_by_name else f"`{name}` is outside the project"
            yield call, f"{why}; if it runs the model, that is now in fp32"


def _runs_the_model(context: Context, given: ast.expr) -> bool:
    """A function gets a block of its own, which a lambda has no room for."""
    passes = context.passes
    functions = (x.node for x in context.flow.values(given) if isinstance(x, v.Callable))
    bodies = (each.body for each in functions if isinstance(each, ast.Lambda))
    return passes.is_model(given) or any(Effect.MODEL in passes.effects(each) for each in bodies)


def _run_without_a_call(context: Context, coverage: Coverage) -> _Found:
    """By a property, or by a special method such as a data set's `__getitem__`."""
    for scope in (each for module in context.program.own_modules for each in module.scopes):
        is_property = isinstance(scope.node, Function) and "property" in decorator_names(scope.node)
        if (is_property or scope.name in _IMPLICIT) and not context.passes.is_of_a_network(scope):
            runs = (call for call in scope.calls if context.passes.is_model_call(call))
            for call in islice((each for each in runs if not coverage.may_be_cast(each)), 1):
                yield call, f"unless `{scope.name}` is used under autocast, this is now in fp32"


def _inherited(context: Context) -> _Found:
    """A library's trainer has passes of its own, such as validation, that a subclass inherits."""
    owners = (scope_of(call).owner_class for call in context.events.scale_losses)
    for kind in unique(filter(None, owners)):
        bases = context.flow.classes.outside_bases(kind)
        for base in [b for b in bases if not is_known_package(b)][:1]:
            yield kind, f"if `{base}` itself runs the model, as for validation, that is now in fp32"


def _gives_result(context: Context, call: ast.Call) -> bool:
    """A function that is given the model and more, unlike a class that is built around it."""
    name = context.flow.externals(call.func)[0].rpartition(".")[2]
    is_used = not isinstance(parent(call), ast.Expr)
    return (
        is_used
        and name[0].islower()
        and len(call.args) > 1
        and context.passes.callees.is_opaque(call)
    )


def _never_run(context: Context, coverage: Coverage) -> _Found:
    """An initialized network that no pass under autocast is known to reach."""
    flow = context.flow
    calls = [c for scope in context.activity.scopes for c in scope.calls if coverage.may_be_cast(c)]
    for call in calls:
        inner = (each for site in flow.calls.resolved(call) for each in site.callee.calls)
        calls += [each for each in inner if each not in calls] if _wraps(context, call) else []
    parts = [e for c in calls for e in (*find(ast.expr, called_object(c)), *arguments(c))]
    met = {value for part in parts for value in flow.values(part)}
    for initialize in context.setup.initializes:
        for model in initialize.models if len(initialize.models) > 1 else ():
            values = set(filter(v.has_identity, flow.values(model)))
            own = {x for x in values if not isinstance(x, v.Initialized)}
            if met.isdisjoint(own) and not initialize.never_casts:
                yield model, f"no pass of `{text_of(model)}` was found, so it now runs in fp32"


def _wraps(context: Context, call: ast.Call) -> bool:
    return context.passes.kind(call) is not None and not context.passes.is_model(call.func)


def _never_seen_called(context: Context) -> _Found:
    project = context.project
    reached = project.import_closure(context.setup.modules if context.events.scale_losses else ())
    paths = sorted(reached.intersection(project.files_with("no_grad")))
    scopes = (s for module in filter(None, map(project.module, paths)) for s in module.scopes)
    for scope in (each for each in scopes if each not in context.activity):
        if _evaluates(context, scope) and _is_hook(context, scope):
            unseen = f"we cannot see training call `{scope.name}`"
            yield scope.node, f"{unseen}; if it does, this pass now runs in fp32"


def _is_hook(context: Context, function: Scope) -> bool:
    """It is handed on, or is a method of a class that is, and nothing calls it by name."""
    calls, owner = context.flow.calls, function.owner_class
    if owner is None:
        return calls.escapes(function) and _may_be_made(context, function)
    if context.passes.is_module_class(owner) or calls.callers(function):
        return False
    is_registered = bool(owner.decorator_list)
    return is_registered or any(map(context.activity.covers, context.project.mentions(owner.name)))


def _may_be_made(context: Context, function: Scope) -> bool:
    """An inner function exists only if this program can run the one around it."""
    makers = [function.outer or function]
    for maker in makers:
        if maker.outer is None or maker in context.activity:
            return True
        if not isinstance(maker.outer.node, Function) and _is_hook(context, maker):
            return True
        callers = (scope_of(site.call) for site in context.flow.calls.callers(maker))
        makers += [caller for caller in unique(callers) if caller not in makers]
    return False


def _evaluates(context: Context, function: Scope) -> bool:
    node = function.node
    if not isinstance(node, Function):
        return False
    names = {*decorator_names(node), *(last_name(call.func) for call in function.calls)}
    kinds = map(context.passes.kind, function.calls if "no_grad" in names else ())
    return any(kind in (Kind.MODEL, Kind.NETWORK) for kind in kinds)
