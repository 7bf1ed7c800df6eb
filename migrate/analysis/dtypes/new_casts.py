"""Values that have their dtype from an op that Apex and autocast treat differently."""

import ast

from ..python.bindings import assigned_value, reaching
from ..python.memo import Worklist
from ..python.syntax import last_name
from .callees import Callees
from .torch_ops import KEEPS_THE_TENSOR, LOWERED_ONLY_BY_AUTOCAST, WIDENED_ON_CUDA

_NEWLY_CAST = LOWERED_ONLY_BY_AUTOCAST | {"softmax", "log_softmax", "logsumexp", "gelu"}


def follows_a_new_cast(callees: Callees, value: ast.expr) -> bool:
    flow, pending = callees.flow, Worklist([value])
    for node in pending:
        found: list[ast.expr | None] = []
        if isinstance(node, ast.Name):
            found += map(assigned_value, reaching(node))
        elif isinstance(node, ast.BinOp):
            found += [node.left, node.right]
        elif isinstance(node, ast.Subscript):
            found.append(node.value)
        elif isinstance(node, ast.Call):
            name = last_name(node.func)
            # `F.softmax(x)` ran in fp32 under Apex too, unlike `x.softmax()`.
            is_same = "softmax" in name and any(
                ".nn." in each for each in flow.externals(node.func)
            )
            if (name in _NEWLY_CAST and not is_same) or "torch.nn.GELU" in flow.makers(
                flow.values(node.func)
            ):
                return True
            is_kept = name in KEEPS_THE_TENSOR - WIDENED_ON_CUDA
            found += [callees.operand_of(node)] if is_kept else []
        pending.add(filter(None, found))
    return False
