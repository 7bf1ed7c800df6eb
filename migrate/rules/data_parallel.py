"""Where torch's DistributedDataParallel can take the place of Apex's.

Apex's reduces whatever gradients a backward pass produces. torch's prepares each reduction in its
own `forward`, so it needs exactly that: one call of the wrapper for each backward pass.
"""

import ast
from collections import Counter

from ..analysis.apex_names import SCALE_LOSS
from ..analysis.modules import module_of
from ..analysis.passes import Kind, Passes
from ..analysis.project import Project
from ..analysis.references import Reference
from ..analysis.setups import Setup
from ..analysis.slices import slice_of
from ..analysis.syntax import argument, call_of, constant, exclusive, unparse

_APEX_ONLY = ("disable_allreduce", "enable_allreduce", "allreduce_params", "needs_refresh")


def reentrant_checkpoint(project: Project) -> ast.Call | None:
    """A call of torch's activation checkpointing that does not opt out of its re-entrant form."""
    for module in project.search("checkpoint", r"utils\.{}|utils import {}"):
        names = ["checkpoint", "checkpoint_sequential"]
        names += [alias for name in names for alias in module.renamed.get(name, ())]
        for call in (call_of(mention) for name in names for mention in module.mentions(name)):
            if call and constant(argument(call, None, "use_reentrant")) is not False:
                return call
    return None


def why_not_torch_ddp(project: Project, use: Reference, setups: list[Setup]) -> str | None:
    for method in _APEX_ONLY:
        if project.search(method, r"\.{}\b"):
            return f"the project uses its `{method}`"
    if use.call is None:
        return None
    related = [
        s
        for s in setups
        if s.initializes and module_of(use.node) in {scope.module for scope in s.activity.scopes}
    ]
    for setup in related:
        passes, seen = Passes(setup), Counter[object]()
        for backward in setup.calls(SCALE_LOSS):
            sliced = slice_of(
                passes, argument(backward, 0, "loss") or backward, through_detach=False
            )
            calls = [call for call in sliced.calls if passes.kind(call) is Kind.MODEL]
            if not calls:
                return "we cannot see that every backward pass follows a call of the wrapper"
            if any(
                ".module" in unparse(call.func) or not passes.is_model_call(call) for call in calls
            ):
                return "training bypasses the wrapper, so torch's would not synchronise"
            if any(
                a is not b and unparse(a.func) == unparse(b.func) and not exclusive(a, b)
                for a in calls
                for b in calls
            ):
                return "the model is called several times for one backward pass"
            seen.update(
                call
                for call in calls
                if not any(exclusive(backward, other) for other in setup.calls(SCALE_LOSS))
            )
        if (
            any(count > 1 for count in seen.values())
            and "retain_graph" in module_of(use.node).source.text
        ):
            return "several backward passes follow one call, and torch's reduces only the first"
    return None
