"""Notes the dtype that matrix products, losses and range-sensitive ops compute in."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..isolation import journal

HALF_DTYPES = (torch.float16, torch.bfloat16)

_PRODUCTS = {
    *("linear", "bilinear", "matmul", "rmatmul", "mm", "bmm", "addmm", "baddbmm", "einsum"),
    *(f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)),
    *("scaled_dot_product_attention", "multi_head_attention_forward"),
    *("lstm", "gru", "rnn_tanh", "rnn_relu", "lstm_cell", "gru_cell"),
}
# What Apex and CUDA autocast both run in float32, apart from the losses.
_SENSITIVE = {
    *("softmax", "log_softmax", "softplus", "exp", "expm1", "log", "log2", "log10", "pow"),
    *("cosh", "sinh", "rsqrt", "reciprocal", "sum", "prod", "cumsum", "norm", "dist"),
    *("normalize", "cosine_similarity", "layer_norm", "group_norm"),
}
_LOSSES = ("_loss", "cross_entropy", "cross_entropy_with_logits", "kl_div")
# Their random numbers depend on the dtype, which a migration from O2 changes.
_RANDOM = {"randn_like", "rand_like", "dropout"}
_TAG = "ampmigrate.operations"


class Operations(TorchFunctionMode):
    """An op is known by its name and shapes, since a migration moves lines."""

    def __init__(self, jitter: Callable[[Tensor], None] | None) -> None:
        super().__init__()
        self.paused = False
        self._jitter = jitter
        self._seen: dict[tuple[Any, ...], dict[str, Any]] = {}

    def take(self) -> list[dict[str, Any]]:
        seen, self._seen = self._seen, {}
        return list(seen.values())

    def keep_those_behind(self, losses: Iterable[Tensor]) -> None:
        """An op with a graph counts once a loss depends on it, so that logging code does not."""
        for node in graph_nodes(losses):
            for operation in node.metadata.get(_TAG, ()):
                self._keep(operation)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "").strip("_")
        if name in _RANDOM and args and _draws_in_half(args[0], kwargs):
            return func(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        result = func(*args, **kwargs)
        if not self.paused and (kind := _kind_of(name)):
            output = result[0] if isinstance(result, tuple) else result
            if isinstance(output, Tensor) and output.is_floating_point():
                self._note(name, kind, [*args, *kwargs.values()], output)
        return result

    def _note(self, name: str, kind: str, arguments: list[Any], output: Tensor) -> None:
        if kind == "product" and self._jitter and output.dtype in HALF_DTYPES:
            self._jitter(output)
        node: Any = output.grad_fn
        if (node is None and kind != "product") or output.is_nested or output.is_meta:
            return
        operands = [
            each
            for argument in arguments
            for each in (argument if isinstance(argument, list | tuple) else [argument])
            if isinstance(each, Tensor) and not each.is_nested
        ]
        casts = _state_of_casts(output.device.type)
        dtype = output.dtype
        if kind == "loss" and casts != "on":
            # Type promotion can give a float32 result from a loss that worked in half.
            dtype = next((each.dtype for each in operands if each.dtype in HALF_DTYPES), dtype)
        has_weights = any(isinstance(each, nn.Parameter) for each in operands)
        operation = {
            "name": name,
            "kind": kind,
            "shapes": str([list(each.shape) for each in operands]),
            "training": _is_training(),
            "dtype": str(dtype).removeprefix("torch."),
            "casts": casts,
            "in_model": has_weights or node is not None,
            "where": journal.project_line(),
        }
        if node is None or has_weights:
            self._keep(operation)
        else:
            node.metadata.setdefault(_TAG, []).append(operation)

    def _keep(self, operation: dict[str, Any]) -> None:
        self._seen.setdefault(tuple(operation.values()), operation)


def graph_nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    """Nearest first."""
    nodes: list[Any] = [each.grad_fn for each in outputs if each.grad_fn is not None]
    seen = set(nodes)
    for node in nodes:
        yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)


def _kind_of(name: str) -> str | None:
    if name in _PRODUCTS:
        return "product"
    if name in _SENSITIVE:
        return "sensitive"
    return "loss" if name.endswith(_LOSSES) else None


def _draws_in_half(tensor: Any, kwargs: dict[str, Any]) -> bool:
    is_half = isinstance(tensor, Tensor) and tensor.dtype in HALF_DTYPES
    return is_half and not any(map(kwargs.get, ("dtype", "inplace", "requires_grad")))


def _is_training() -> bool:
    # A custom Function's forward runs with both kinds of gradient off; no_grad leaves one on.
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return torch.is_grad_enabled() or in_function


def _state_of_casts(device: str) -> str:
    """`on`, `disabled` inside a `torch.autocast` block that does not cast here, or `off`."""
    if torch.amp.autocast_mode.is_autocast_available(device) and torch.is_autocast_enabled(device):
        return "on"
    torch.autocast_increment_nesting()
    return "disabled" if torch.autocast_decrement_nesting() else "off"
