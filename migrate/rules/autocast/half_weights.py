"""O2 and O3 kept weights in half precision. They still are, if the model is only for inference."""

import ast

from ... import codes
from ...analysis.apex.initialize import Initialize
from ...analysis.forward.coverage import Coverage
from ...analysis.forward.outside_networks import outside_passes
from ...analysis.forward.passes import Kind
from ...analysis.python.modules import Scope, text_of
from ...analysis.python.syntax import arguments, dotted, find, last_name, receiver, unparse
from ..context import Context
from ..shared_functions import define

# Autocast casts the weights of these on each pass, so storing them cast changes no result.
_FUNCTION = '''\
def halve_weights(model):
    """Stores the large layers in half precision, to save memory. Run the model under autocast."""
    nn = torch.nn
    for layer in model.modules():
        if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.Embedding):
            layer.to(torch.{dtype})'''

# What O3 did. Unlike a block, it leaves alone any other network that the model's methods run.
_ALL_IN_HALF = '''\
def run_in_half(model):
    """Halves the weights. Inputs are cast to match, and outputs are cast back to float32."""
    def cast(value, dtype):
        if hasattr(value, "to") and not isinstance(value, torch.nn.Module):
            is_integer = isinstance(value, torch.Tensor) and not value.is_floating_point()
            return value if is_integer else value.to(dtype)
        if isinstance(value, dict):
            return {{key: cast(item, dtype) for key, item in value.items()}}
        if isinstance(value, (list, tuple)):
            return getattr(value, "_make", type(value))(cast(item, dtype) for item in value)
        return value

    model.to(torch.{dtype})
    model.register_forward_pre_hook(lambda _, *given: cast(given, torch.{dtype}), with_kwargs=True)
    model.register_forward_hook(lambda _, given, output: cast(output, torch.float32))'''

_PLAIN_OPTIONS = frozenset({"models", "opt_level", "enabled", "verbosity"})
_RUNS_NO_PASS = frozenset(
    {"eval", "train", "to", "cuda", "load_state_dict", "parameters", "named_parameters", "print"}
    | {"DataParallel", "DistributedDataParallel", "isinstance", "hasattr", "initialize"}
)


def halve_without_blocks(context: Context) -> bool:
    """For inference at O3, where a block would also cast another network. Whether it applied."""
    passes, activity = context.passes, context.activity
    if not all(
        _is_for_inference(each) and each.levels == {"O3"} and set(each.options) <= _PLAIN_OPTIONS
        for each in context.setup.initializes
    ):
        return False
    calls = [call for scope in activity.scopes for call in scope.calls if activity.covers(call)]
    skips_hooks = any(receiver(call, "forward") and passes.is_model_call(call) for call in calls)
    own = (call for call in calls if passes.is_part_of_model(call.func) and passes.is_pass(call))
    if skips_hooks or not outside_passes(passes, own):
        return False
    _halve(context, _ALL_IN_HALF)
    return True


def plan_weights(context: Context, coverage: Coverage) -> None:
    if _may_stay_half(context, coverage):
        _halve(context, _FUNCTION)
        return
    for initialize in (each for each in context.setup.initializes if not each.never_casts):
        usual = initialize.usual_levels & {"O2", "O3"}
        if halving := sorted(usual or initialize.levels & {"O2", "O3"}):
            message = (
                f"{' and '.join(halving)} kept the weights in half precision, and they now stay in"
                " fp32 as at O1: check speed and memory"
            ) + ("" if usual else ", if you use such a level")
            context.plan.note(codes.FP32_WEIGHTS, initialize.call, message)


def _may_stay_half(context: Context, coverage: Coverage) -> bool:
    """Only if every pass gets autocast: any other would raise on its fp32 input."""
    is_told = context.plan.has(codes.PASS_STAYS_FP32)
    is_covered = bool(coverage.regions) and not (is_told or coverage.exempt)
    if not (is_covered and all(map(_is_for_inference, context.setup.initializes))):
        return False
    # The CPU's autocast does not see into the fused layers of torch's Transformer.
    is_refused = context.options.device != "cuda" and context.program.modules_with(
        "TransformerEncoderLayer", "Transformer"
    )
    return not (is_refused or _escapes(context, coverage))


def _halve(context: Context, function: str) -> None:
    for initialize in context.setup.initializes:
        call, models = initialize.call, _named_models(initialize)
        name = define(context.edits, call, function.format(dtype=context.options.dtype))
        lines = [f"{name}({text_of(model)})" for model in models]
        known = set(map(unparse, context.guards.around(call)))
        terms = [
            term for term in context.guards.own_terms(initialize) if unparse(term) not in known
        ]
        if condition := context.spell.either(call, [[(term, True) for term in terms]]):
            lines = [f"if {condition}:", *(f"\t{line}" for line in lines)]
        insert = context.edits.before if models == initialize.models else context.edits.after
        insert(initialize.statement, *lines)


def _is_for_inference(initialize: Initialize) -> bool:
    return (
        not initialize.optimizers
        and initialize.halves_weights
        and "O1" not in initialize.levels
        and all(map(dotted, _named_models(initialize)))
    )


def _named_models(initialize: Initialize) -> list[ast.expr]:
    """`net` in `net = amp.initialize(Net().cuda())`."""
    statement, models = initialize.statement, initialize.models
    if len(models) == 1 and not dotted(models[0]) and isinstance(statement, ast.Assign):
        return statement.targets[:1] if statement.value is initialize.call else models
    return models


def _escapes(context: Context, coverage: Coverage) -> bool:
    """Whether the model may run, or be handed to other code, without autocast."""
    passes, activity = context.passes, context.activity

    def is_unsafe(call: ast.Call) -> bool:
        if not activity.covers(call) or coverage.may_be_cast(call):
            return False
        if passes.kind(call) is Kind.MODEL:
            return True
        given = filter(None, [receiver(call), *arguments(call)])
        is_known = passes.callees.in_project(call) or last_name(call.func) in _RUNS_NO_PASS
        return not is_known and any(map(passes.is_part_of_model, given))

    # A model that is returned or stored may run in code that nothing here calls.
    outlives = any(scope.outer and not _ends_with_it(context, scope) for scope in activity.after)
    return outlives or any(is_unsafe(call) for scope in activity.scopes for call in scope.calls)


def _ends_with_it(context: Context, function: Scope) -> bool:
    is_returned = any(map(context.passes.is_model, find(ast.expr, *function.results)))
    return not (function.owner_class or is_returned) or context.project.is_script(function.module)
