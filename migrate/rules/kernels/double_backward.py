"""Batchnorm that `create_graph=True` differentiates twice computes in fp32."""

import ast

from ... import codes
from ...analysis.forward.passes import Passes
from ...analysis.kernels.batchnorm import Networks, is_on_request, may_build_graphs, uncured
from ...analysis.kernels.layers import Seen
from ...analysis.python.modules import module_of, text_of
from ...analysis.python.syntax import dotted
from ..autocast.registration import register_for_setup
from ..outcome import Fate
from .network_edits import Hazards

_CONVERT = "ampmigrate.compat.ops.convert_batchnorm"
_DANGER = "a second derivative through batchnorm or instance norm can overflow in half precision"


def run_batchnorm_in_fp32(hazards: Hazards, fate: Fate) -> None:
    if not may_build_graphs(hazards.project) or not uncured(fate.setup):
        return
    networks = Networks(Passes(fate.setup), hazards.layers)
    seen = {call: networks.differentiated(call) for call in networks.graph_builders()}
    certain = [c for c in seen if seen[c] is Seen.BATCHNORM and not is_on_request(c)]
    if certain and (
        _register(hazards, fate, certain[0])
        if fate.outcome == "native"
        else _convert(hazards, fate, certain[0])
    ):
        return
    for call in (call for call in seen if seen[call] is not Seen.NONE):
        if seen[call] is Seen.UNKNOWN:
            why = "this network's layers were not found, so check whether it has any"
        elif is_on_request(call):
            why = "that matters once `create_graph` is true here"
        else:
            why = f"this network has such layers: call `{_CONVERT}` on it"
        hazards.note(codes.BATCHNORM_UNSEEN, call, f"{_DANGER}; {why}")


def _register(hazards: Hazards, fate: Fate, call: ast.Call) -> bool:
    """It does nothing while autocast is off."""
    starts = uncured(fate.setup)
    if not all(hazards.is_editable(module_of(start)) for start in starts):
        return False
    why = "Batchnorm's second derivative is unsafe in half precision."
    register_for_setup(hazards.spell, starts, why, "batch_norm", "float32")
    message = (
        f"{_DANGER}, so batchnorm now runs in fp32 under autocast, through"
        " `torch.library.register_autocast`, which needs torch 2.7 or later"
    )
    hazards.report(codes.BATCHNORM_IN_FP32, "native", call, message)
    return True


def _convert(hazards: Hazards, fate: Fate, call: ast.Call) -> bool:
    """The shim's O2 and O3 run without autocast, where only the modules themselves can cast."""
    models = [
        (initialize.statement, model)
        for initialize in fate.setup.initializes
        for model in initialize.models
        if hazards.layers.built(model) is Seen.BATCHNORM
    ]
    if not models or not all(
        dotted(model)
        and hazards.layers.is_one_module(model)
        and hazards.is_editable(module_of(model))
        for _, model in models
    ):
        return False
    for statement, model in models:
        name = hazards.from_compat(model, _CONVERT)
        hazards.edits.before(statement, f"{name}({text_of(model)})")
    message = f"{_DANGER}, so the initialized models' batchnorm layers now compute in fp32"
    hazards.report(codes.BATCHNORM_IN_FP32, "shim", call, message)
    return True
