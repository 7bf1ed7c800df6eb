"""Casts a model's weights, and what enters and leaves its `forward`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from ._masters import HALF_DTYPES


def cast_weights(model: nn.Module, dtype: torch.dtype, keep_batchnorm_fp32: bool) -> None:
    convert = functools.partial(_cast, dtype=dtype)
    module: Any
    for module in model.modules():
        if not (keep_batchnorm_fp32 and isinstance(module, _BatchNorm) and module.affine):
            module._apply(convert, recurse=False)
        if dtype in HALF_DTYPES:
            # Through the base class, since scripted modules hide this method.
            nn.Module._register_state_dict_hook(module, _save_as_float32)  # type: ignore[no-untyped-call]


def cast_forward(model: nn.Module, inputs: torch.dtype | None, outputs: torch.dtype) -> None:
    # Hooks would miss a direct call of `model.forward`.
    current = model.forward
    own = current.own_forward if isinstance(current, CastForward) else vars(model).get("forward")
    CastForward(model, own, inputs, outputs).install()


class CastForward:
    """A model's `forward`. It is an object, not a closure, so that it follows copies of the model.

    Pickles of whole models refer to this class by name.
    """

    def __init__(
        self,
        model: nn.Module,
        own_forward: Callable[..., Any] | None,
        inputs: torch.dtype | None,
        outputs: torch.dtype,
    ) -> None:
        self.model = model
        self.own_forward = own_forward
        self.inputs = inputs
        self.outputs = outputs

    def install(self) -> None:
        # DataParallel copies a model's __dict__, which would leave replicas running the original.
        replicate = functools.partial(CastForward.replicate, self)
        vars(self.model).update(forward=self, _replicate_for_data_parallel=replicate)

    def replicate(self) -> nn.Module:
        model_class: Any = type(self.model)
        replica: nn.Module = model_class._replicate_for_data_parallel(self.model)
        CastForward(replica, self.own_forward, self.inputs, self.outputs).install()
        return replica

    @property
    def __wrapped__(self) -> Any:
        """Under this name, so that `inspect.signature` shows the model's parameters."""
        return self.own_forward or type(self.model).forward.__get__(self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.inputs is not None:
            args, kwargs = _cast((args, kwargs), self.inputs)
        return _cast(self.__wrapped__(*args, **kwargs), self.outputs)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    """Cast the floating-point tensors in `value`. Containers keep their types."""
    if isinstance(value, Tensor):
        return value.to(dtype) if value.is_floating_point() else value
    if isinstance(value, nn.Module):
        return value  # Its `to` works in place.
    if isinstance(value, Mapping):
        return _cast_mapping(value, dtype)
    if isinstance(value, list | tuple):
        items = [_cast(item, dtype) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return getattr(value, "_make", type(value))(items)
    # Batch classes such as ImageList take part by having `to`.
    return value.to(dtype) if callable(getattr(value, "to", None)) else value


def _cast_mapping(mapping: Mapping[Any, Any], dtype: torch.dtype) -> Mapping[Any, Any]:
    changed = {key: new for key, old in mapping.items() if (new := _cast(old, dtype)) is not old}
    if not changed:
        return mapping
    # A shallow copy of any other mapping may share its storage with the original.
    rebuilt: MutableMapping[Any, Any] = (
        copy.copy(mapping) if isinstance(mapping, dict) else dict(mapping)
    )
    for key, value in changed.items():
        rebuilt[key] = value
    return rebuilt


def _save_as_float32(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: object
) -> None:
    for name in (*module._parameters.keys(), *module._buffers.keys()):
        value = state.get(prefix + name)
        if isinstance(value, Tensor) and value.dtype in HALF_DTYPES:
            state[prefix + name] = value.float()
