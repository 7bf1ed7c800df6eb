"""Edits of `amp.lists`, which told Apex in which precision to run an operation."""

import ast
import re

from ... import codes
from ...analysis.apex.references import Reference
from ...analysis.dtypes.torch_ops import WIDENED_ON_CUDA
from ...analysis.python.syntax import constant, parent
from ..context import Context

_EDIT = re.compile(r"apex\.amp\.lists\.\w+_overrides\.FP(16|32)_FUNCS\.(append|remove)")


def drop_list_edit(context: Context, use: Reference) -> bool:
    """Removes it if autocast runs the operation in fp32, so that no precision can be lost."""
    statement = parent(use.call) if use.call else None
    if not (use.call and isinstance(statement, ast.Expr) and _EDIT.fullmatch(use.name)):
        return False
    operation = constant(use.call.args[0]) if use.call.args else None
    if operation not in WIDENED_ON_CUDA:
        return False
    context.edits.remove(statement)
    if use.name.endswith(("FP16_FUNCS.append", "FP32_FUNCS.remove")):
        message = f"this line let `{operation}` run in fp16; autocast runs it in fp32"
        context.plan.note(codes.CAST_LIST_EDIT, statement, message)
    return True
