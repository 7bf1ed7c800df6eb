"""Apex's cast decorators, driven by autocast.

Unlike `torch.amp.custom_fwd`, these take any callable, leave autocast on in its body, and cast
where autograd can see it, so second derivatives stay right.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch

_Function = TypeVar("_Function", bound=Callable[..., Any])
# Given the tensors of one call that autocast applies to, returns the cast for each of them.
_Policy = Callable[[list[torch.Tensor]], Callable[[torch.Tensor], torch.Tensor]]

_registered: WeakKeyDictionary[Callable[..., Any], _Policy] = WeakKeyDictionary()


def float_function(function: _Function) -> _Function:
    """Under autocast, cast the floating-point arguments of `function` to float32."""
    return cast(_Function, _wrap(function, _to_float))


def half_function(function: _Function) -> _Function:
    """Under autocast, cast the floating-point arguments of `function` to autocast's dtype."""
    return cast(_Function, _wrap(function, _to_half))


def promote_function(function: _Function) -> _Function:
    """Under autocast, cast a mix of half and float32 arguments of `function` to float32."""
    return cast(_Function, _wrap(function, _to_widest))


def register_float_function(module: object, name: str) -> None:
    """Replace `module.name` with its `float_function`."""
    _register(module, name, _to_float)


def register_half_function(module: object, name: str) -> None:
    """Replace `module.name` with its `half_function`."""
    _register(module, name, _to_half)


def register_promote_function(module: object, name: str) -> None:
    """Replace `module.name` with its `promote_function`."""
    _register(module, name, _to_widest)


def _to_float(tensors: list[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.float()


def _to_half(tensors: list[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.to(_half_dtype(tensor))


def _to_widest(tensors: list[torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    dtypes = {tensor.dtype for tensor in tensors}
    if len(dtypes) == 1:
        return lambda tensor: tensor
    if all(tensor.dtype in (torch.float32, _half_dtype(tensor)) for tensor in tensors):
        return _to_float(tensors)
    names = ", ".join(sorted(map(str, dtypes)))
    raise NotImplementedError(
        f"promote_function takes a mix of float32 and autocast's dtype, but got {names}"
    )


def _half_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(tensor.device.type)


def _is_autocast(tensor: torch.Tensor) -> bool:
    device = tensor.device.type
    return torch.amp.autocast_mode.is_autocast_available(device) and torch.is_autocast_enabled(
        device
    )


def _wrap(function: Any, policy: _Policy, final: bool = False) -> Any:
    """With `final`, autocast is off in the body, so that it cannot cast the arguments back."""
    if isinstance(function, staticmethod | classmethod):
        return type(function)(_wrap(function.__func__, policy))

    # The __dict__ of a module or a class is its state, not a function's metadata.
    @functools.wraps(function, updated=["__dict__"] if inspect.isfunction(function) else [])
    def with_casts(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values())
        tensors = [each for value in values for each in _tensors_in(value) if _is_autocast(each)]
        if not tensors:
            return function(*args, **kwargs)
        convert = policy(tensors)
        args = tuple(_converted(value, convert) for value in args)
        kwargs = {name: _converted(value, convert) for name, value in kwargs.items()}
        with torch.autocast(tensors[0].device.type, enabled=False) if final else nullcontext():
            return function(*args, **kwargs)

    return with_casts


def _is_castable(value: object) -> bool:
    """Apex's rule: a floating-point tensor, or nested lists and tuples of nothing else."""
    if isinstance(value, torch.Tensor):
        return value.is_floating_point()
    if not isinstance(value, list | tuple):
        return False
    # Other subclasses have constructors that we cannot know how to call.
    rebuildable = type(value) in (list, tuple) or hasattr(value, "_make")
    return rebuildable and all(map(_is_castable, value))


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if not _is_castable(value):
        return
    if isinstance(value, torch.Tensor):
        yield value
    else:
        for item in value:
            yield from _tensors_in(item)


def _converted(value: Any, convert: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if not _is_castable(value):
        return value
    if isinstance(value, torch.Tensor):
        return convert(value) if _is_autocast(value) else value
    items = [_converted(item, convert) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value  # The callee may append to it.
    return getattr(value, "_make", type(value))(items)


def _register(owner: object, name: str, policy: _Policy) -> None:
    if not hasattr(owner, name):
        raise ValueError(f"{owner!r} has no function named {name!r}")
    function, binding = _unbound(owner, name)
    if inspect.isfunction(function) and function in _registered:
        if _registered[function] is policy:
            return
        function = vars(function)["__wrapped__"]
    # In Apex the user's cast of one of torch's own functions won over the built-in one.
    final = any(owner is each for each in (torch, torch.Tensor, torch.nn.functional))
    wrapper = _wrap(function, policy, final)
    _registered[wrapper] = policy
    setattr(owner, name, binding(wrapper) if binding else wrapper)


def _unbound(owner: object, name: str) -> tuple[Any, type | None]:
    """The callable behind `owner.name`, and what makes a wrapper of it bind the same way."""
    function = getattr(owner, name)
    if not isinstance(owner, type):
        return function, None
    stored = inspect.getattr_static(owner, name, None)
    if isinstance(stored, staticmethod | classmethod):
        return stored.__func__, type(stored)
    takes_self = stored is function and hasattr(stored, "__get__")
    return function, None if takes_self else staticmethod
