"""The switch for O1's casts, which is autocast's own flag for each device type.

Having no second flag is what lets `torch.autocast(enabled=False)`, `custom_fwd` and gradient
checkpointing act on these casts as they do on any region.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import torch

# The device types that O1 casts on, process-wide.
devices: tuple[str, ...] = ()


def enable_in_this_thread() -> None:
    for device in devices:
        torch.set_autocast_enabled(device, True)
        torch.set_autocast_dtype(device, torch.float16)
    # The region never ends, so cached half weights would outlive every update.
    torch.set_autocast_cache_enabled(False)


def active_devices() -> list[str]:
    return [device for device in devices if torch.is_autocast_enabled(device)]


def applies_to(tensor: torch.Tensor) -> bool:
    return tensor.device.type in devices and torch.is_autocast_enabled(tensor.device.type)


def paused() -> AbstractContextManager[None]:
    return switched(devices, False)


@contextmanager
def switched(device_types: Iterable[str], enabled: bool) -> Iterator[None]:
    changed = [each for each in device_types if torch.is_autocast_enabled(each) != enabled]
    for device in changed:
        torch.set_autocast_enabled(device, enabled)
    try:
        yield
    finally:
        for device in changed:
            torch.set_autocast_enabled(device, not enabled)
