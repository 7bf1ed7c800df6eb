"""Libraries that open files in compiled code, where no audit hook hears of it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

# The module, the function, and the position and name of its path.
_WRITERS = (
    ("torch.serialization", "_open_zipfile_writer", 0, "name_or_buffer"),
    ("safetensors.torch", "save_file", 1, "filename"),
    ("safetensors.numpy", "save_file", 1, "filename"),
    ("cv2", "imwrite", 0, "filename"),
)


def announce(after_import: Callable[[str, Callable[[], object]], None]) -> None:
    for writer in _WRITERS:
        after_import(writer[0], functools.partial(_announce_calls, *writer))


def _announce_calls(module: str, name: str, position: int, keyword: str) -> None:
    original = getattr(sys.modules[module], name, None)
    if original is None:
        return

    @functools.wraps(original)
    def write(*args: Any, **kwargs: Any) -> Any:
        path = args[position] if len(args) > position else kwargs.get(keyword)
        sys.audit("open", path, "w", os.O_WRONLY | os.O_TRUNC)
        return original(*args, **kwargs)

    setattr(sys.modules[module], name, write)
