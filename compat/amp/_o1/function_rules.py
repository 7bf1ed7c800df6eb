"""Replaces the functions whose operands Apex's O1 cast otherwise than autocast's own rule does.

Overriding that rule with a Python kernel would cost tens of microseconds for every product. Where
torch has a builtin below a Python function, the builtin is replaced, which covers names imported
earlier and leaves modules that hold the function fit for pickling.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..._patching import keep_scriptable, preserve
from . import casting
from .operands import converted, floating_dtypes

_Function = Callable[..., Any]
_Rule = Callable[[_Function, tuple[Any, ...], dict[str, Any]], Any]

_CONVOLUTIONS = (
    *("conv1d", "conv2d", "conv3d", "conv_tbc"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
)
_PRODUCTS = ("matmul", "mm", "mv", "bmm", "addmm", "addmv", "addr", "addbmm", "baddbmm")
_RECURRENT = (
    *("rnn_tanh", "rnn_relu", "gru", "lstm"),
    *("rnn_tanh_cell", "rnn_relu_cell", "gru_cell", "lstm_cell"),
)
_LOSSES_IN_TORCH = (
    *("binary_cross_entropy_with_logits", "cosine_embedding_loss", "hinge_embedding_loss"),
    *("kl_div", "margin_ranking_loss", "poisson_nll_loss", "triplet_margin_loss"),
)
_LOSSES_IN_NN = (
    *("cross_entropy_loss", "l1_loss", "mse_loss", "multi_margin_loss", "nll_loss_nd"),
    *("smooth_l1_loss", "soft_margin_loss"),
)
_ARITHMETIC = ("add", "mul", "div")
_OPERATORS = (
    *("__add__", "__radd__", "__sub__", "__rsub__"),
    *("__mul__", "__rmul__", "__truediv__", "__rtruediv__"),
)

allow_half_bce = False


def install(undo: ExitStack) -> None:
    builtins = torch._C._nn
    rules: list[tuple[_Rule, object, tuple[str, ...]]] = [
        (_without_float64, torch, (*_CONVOLUTIONS, *_PRODUCTS, *_LOSSES_IN_TORCH)),
        (_without_float64, torch, ("prelu", "pow", "dist", "layer_norm", "group_norm")),
        (_without_float64, Tensor, (*_PRODUCTS, "__matmul__", "pow", "__pow__", "dist")),
        (_without_float64, functional, (*_CONVOLUTIONS, "linear", "cosine_similarity")),
        (_without_float64, torch._VF, _RECURRENT),
        (_without_float64, builtins, _LOSSES_IN_NN),
        (_promoted, torch, _ARITHMETIC),
        (_promoted, Tensor, (*_ARITHMETIC, *_OPERATORS)),
        (_promoted_target, Tensor, ("__iadd__", "__isub__", "__imul__", "__itruediv__")),
        (_in_float, Tensor, ("__ipow__",)),
        (_in_float, torch, ("grid_sampler",)),
        (_in_float, functional, ("local_response_norm", "multilabel_soft_margin_loss")),
        (_float32_stays, torch, ("spmm", "dsmm")),
        (_float32_stays, torch.linalg, ("vecdot", "multi_dot")),
        (_float32_stays, functional, ("scaled_dot_product_attention", "prelu")),
        # Below torch.einsum, so that a registration, which casts the operands first, still counts.
        (_float32_stays, torch._VF, ("einsum", "tensordot", "chain_matmul")),
        (_cpu, Tensor, ("cpu",)),
        (_binary_cross_entropy, builtins, ("binary_cross_entropy",)),
    ]
    for rule, owner, names in rules:
        for name in names:
            _replace(undo, owner, name, rule)


def _replace(undo: ExitStack, owner: Any, name: str, rule: _Rule) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        return rule(original, args, kwargs)

    if inspect.ismodule(owner):  # It is pickled by this name, and so loads without the shim.
        with_casts.__module__, with_casts.__qualname__ = owner.__name__, name
    keep_scriptable(undo, original, with_casts)
    preserve(undo, owner, name)
    setattr(owner, name, with_casts)


def _in_float(original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    operands = [*args, *kwargs.values()]
    for device in casting.active_devices():
        operands = converted(operands, device, torch.float32)
    return original(*operands[: len(args)], **dict(zip(kwargs, operands[len(args) :], strict=True)))


def _without_float64(original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Autocast leaves a float64 operand, as from NumPy, to clash with the others."""
    dtypes = floating_dtypes((*args, *kwargs.values()))
    # With `out`, the kernel casts to its dtype.
    if torch.float64 in dtypes and len(dtypes) > 1 and "out" not in kwargs:
        return _in_float(original, args, kwargs)
    return original(*args, **kwargs)


def _promoted(original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """torch would round a float32 tensor of no dimensions, such as a sum, to the other's dtype."""
    if len(args) > 1 and isinstance(args[1], Tensor) and isinstance(args[0], Tensor):
        first, second = args[:2]
        is_mixed = {first.dtype, second.dtype} == {torch.float16, torch.float32}
        if is_mixed and not (first.dim() and second.dim()) and "out" not in kwargs:
            return _in_float(original, args, kwargs)
    return original(*args, **kwargs)


def _promoted_target(original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """`half += fp32` works on a float32 copy, to which Python then binds the name."""
    if args[0].dtype == torch.float16 and getattr(args[1], "dtype", None) == torch.float32:
        return _in_float(original, args, kwargs)
    return original(*args, **kwargs)


def _float32_stays(original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Apex did not list these, and attention code relies on that for masks of -1e9."""
    if floating_dtypes((*args, *kwargs.values())) != {torch.float32}:
        return original(*args, **kwargs)
    with casting.paused():
        return original(*args, **kwargs)


def _cpu(original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    moved, tensor = original(*args, **kwargs), args[0]
    return moved.float() if tensor.dtype == torch.float16 and casting.applies_to(tensor) else moved


def _binary_cross_entropy(
    original: _Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """CUDA autocast refuses this loss altogether. Apex refused only half operands."""
    operands = [arg for arg in args if isinstance(arg, Tensor) and casting.applies_to(arg)]
    if not operands:
        return original(*args, **kwargs)
    if not allow_half_bce and any(each.dtype == torch.float16 for each in operands):
        raise NotImplementedError(
            "binary_cross_entropy and BCELoss need float32 operands under O1, since their "
            "gradients overflow float16. Use BCEWithLogitsLoss, or call "
            "amp.register_float_function(torch, 'sigmoid') before amp.initialize."
        )
    with casting.paused():
        return original(*converted(args, operands[0].device.type, torch.float32), **kwargs)
