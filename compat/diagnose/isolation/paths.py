"""Compares paths as text, which is cheap enough for an audit hook."""

import os


def is_under(path: str, folder: str) -> bool:
    """A folder is under itself."""
    return os.path.join(path, "").startswith(os.path.join(folder, ""))
