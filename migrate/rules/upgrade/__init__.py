"""`--upgrade`: edits what torch, torchvision, NumPy and Python have removed."""

from ...analysis.python.flow import Flow
from . import arguments, calls, tensors
from .autograd_functions import mend_old_functions
from .checkpoints import allow_saved_classes
from .imports import mend_imports
from .local_rank import accept_local_rank
from .names import replace_methods, replace_names
from .upgrade import Upgrade

__all__ = ["Upgrade", "plan_upgrade"]

_RULES = (
    replace_names,
    replace_methods,
    accept_local_rank,
    arguments.drop_and_rename_arguments,
    arguments.rename_async,
    calls.mend_library_calls,
    calls.mend_version_tests,
    mend_imports,  # after the rules that leave an import unused
)
_RULES_THAT_FOLLOW_VALUES = (
    allow_saved_classes,
    mend_old_functions,
    calls.call_next,
    tensors.reshape_transposed,
    tensors.make_masks_bool,
    tensors.negate_masks,
    tensors.divide_indices,
    tensors.clamp_to_integers,
    tensors.fill_labels_with_floats,
    tensors.read_scalars,
)


def plan_upgrade(flow: Flow, *, follow_values: bool = True) -> Upgrade:
    upgrade = Upgrade(flow)
    for rule in _RULES + (_RULES_THAT_FOLLOW_VALUES if follow_values else ()):
        rule(upgrade)
    return upgrade
