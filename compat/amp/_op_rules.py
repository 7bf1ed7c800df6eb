"""The casts in Apex's O1 lists that autocast does not make.

They are autocast kernels where possible. Replacing the Python functions, as Apex did, would break
TorchScript and the pickling of modules that hold one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import torch
import torch.jit._builtins
from torch import Tensor

from .._patching import wrap
from . import _casting
from ._masters import HALF_DTYPES

_FLOAT_OPS = (
    *("acos", "asin", "cosh", "sinh", "tan", "erfinv", "reciprocal", "rsqrt", "pow"),
    *("exp", "expm1", "log", "log2", "log10", "softplus", "gelu", "softmax", "log_softmax"),
    *("sum", "prod", "cumsum", "cumprod", "std", "var"),
    *("norm", "linalg_vector_norm", "dist", "renorm", "cosine_similarity"),
    *("layer_norm", "group_norm"),
    *("upsample_nearest1d", "upsample_nearest2d", "upsample_nearest3d", "upsample_linear1d"),
    *("upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"),
)
_HALF_OPS = ("mv", "addmv", "addr", "rnn_tanh_cell", "rnn_relu_cell", "gru_cell", "lstm_cell")
# On CUDA, autocast casts these inside cuDNN's entry point, where the weights stay in one buffer.
_CPU_HALF_OPS = ("rnn_tanh", "rnn_relu", "gru", "lstm")
# Apex promoted more, but the others now accept mixed dtypes.
_PROMOTED_OPS = ("dot", "cross", "bilinear")

# Given a call's arguments and autocast's dtype, returns the dtype to run in.
_Rule = Callable[[tuple[Any, ...], torch.dtype], torch.dtype]

allow_half_bce = False


def register_kernels(undo: ExitStack, device: str) -> None:
    """Add a rule for each listed op that has none on `device`, from torch or from the user."""
    key = "Autocast" + torch._C._dispatch_key_for_device(device)
    rules: dict[str, _Rule] = {
        **dict.fromkeys(_FLOAT_OPS, _in_float),
        **dict.fromkeys(_HALF_OPS + (_CPU_HALF_OPS if device == "cpu" else ()), _in_half),
        **dict.fromkeys(_PROMOTED_OPS, _in_widest),
    }
    # torch.library.Library would make a later `register_autocast` for the same op raise.
    library: Any = torch._C._dispatch_library("IMPL", "aten", "")
    undo.callback(library.reset)
    for name, rule in rules.items():
        for op in _functional_overloads(name):
            if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
                library.impl(op.name(), key, functools.partial(_run, op, device, rule))


def patch_functions(undo: ExitStack) -> None:
    """Add the rules that a kernel cannot express."""
    # Below torch.einsum, so that a registration, which casts the operands first, still counts.
    wrap(undo, torch._VF, "einsum", _einsum)
    wrap(undo, Tensor, "cpu", _cpu)
    # Below F.binary_cross_entropy, so that names imported earlier are covered.
    functions: Any = torch._C._nn
    wrap(undo, functions, "binary_cross_entropy", _binary_cross_entropy)
    scripting: Any = torch.jit._builtins
    scripting._register_builtin(functions.binary_cross_entropy, "aten::binary_cross_entropy")
    # TorchScript keys its table by id, which a later object could take over.
    undo.callback(scripting._get_builtin_table().pop, id(functions.binary_cross_entropy))


def _functional_overloads(name: str) -> Iterator[Any]:
    packet = getattr(torch.ops.aten, name)
    for overload in packet.overloads():
        op = getattr(packet, overload)
        if torch._C._dispatch_has_kernel(op.name()) and not op._schema.is_mutable:
            yield op


def _run(op: Any, device: str, rule: _Rule, /, *args: Any, **kwargs: Any) -> Any:
    dtype = rule(args, torch.get_autocast_dtype(device))
    torch.set_autocast_enabled(device, False)
    try:
        return op(*[_converted(arg, device, dtype) for arg in args], **kwargs)
    finally:
        torch.set_autocast_enabled(device, True)


def _converted(value: Any, device: str, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_converted(item, device, dtype) for item in value]
    castable = isinstance(value, Tensor) and value.dtype in (torch.float32, *HALF_DTYPES)
    if castable and value.dtype != dtype and value.device.type == device:
        return value.to(dtype)
    return value


def _in_float(args: tuple[Any, ...], half: torch.dtype) -> torch.dtype:
    return torch.float32


def _in_half(args: tuple[Any, ...], half: torch.dtype) -> torch.dtype:
    return half


def _in_widest(args: tuple[Any, ...], half: torch.dtype) -> torch.dtype:
    all_half = all(arg.dtype == half for arg in args if isinstance(arg, Tensor))
    return half if all_half else torch.float32


def _cpu(original: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    moved = original(tensor, *args, **kwargs)
    return moved.float() if tensor.dtype == torch.float16 and _casting.applies_to(tensor) else moved


def _einsum(original: Callable[..., Tensor], equation: str, operands: Any, **kwargs: Any) -> Tensor:
    """Apex left float32 operands alone, and attention code relies on that for masks of -1e9."""
    if not all(getattr(operand, "dtype", None) == torch.float32 for operand in operands):
        return original(equation, operands, **kwargs)
    with _casting.paused():
        return original(equation, operands, **kwargs)


def _binary_cross_entropy(original: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """CUDA autocast refuses this loss altogether. Apex refused only half operands."""
    operands = [arg for arg in args if isinstance(arg, Tensor) and _casting.applies_to(arg)]
    if not operands:
        return original(*args, **kwargs)
    if not allow_half_bce and any(each.dtype == torch.float16 for each in operands):
        raise NotImplementedError(
            "binary_cross_entropy and BCELoss need float32 operands under O1, since their "
            "gradients overflow float16. Use BCEWithLogitsLoss, or call "
            "amp.register_float_function(torch, 'sigmoid') before amp.initialize."
        )
    device = operands[0].device.type
    with _casting.paused():
        return original(*[_converted(arg, device, torch.float32) for arg in args], **kwargs)
