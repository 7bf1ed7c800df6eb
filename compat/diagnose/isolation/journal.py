"""What `verify` tells a run, and what the run tells it: a file of JSON lines per process."""

from __future__ import annotations

import functools
import json
import os
import sys
from types import FrameType
from typing import Any


@functools.cache
def settings() -> dict[str, Any]:
    """`ampmigrate.verification.running` writes these."""
    return dict(json.loads(os.environ["AMPMIGRATE_VERIFY"]))


def write(event: str, **fields: object) -> None:
    path = os.path.join(settings()["records"], f"{os.getpid()}.jsonl")
    with open(path, "a", encoding="utf-8") as file:
        file.write(json.dumps({"event": event, **fields}) + "\n")


def process_name() -> str:
    """The same in every run, which a process id is not."""
    module = sys.modules.get("multiprocessing.process")
    name = module.current_process().name if module else "MainProcess"
    return f"{name}/{os.environ.get('RANK', 0)}"


def project_path(filename: str) -> str | None:
    """The name of a file of the project's copy, from the project's root."""
    root = os.path.join(settings()["sandbox"] + settings()["project"], "")
    path = os.path.abspath(filename)
    return path[len(root) :] if path.startswith(root) and not filename.startswith("<") else None


def project_line() -> str:
    """`file:line` of the project's code that is running, or nothing."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if path := project_path(frame.f_code.co_filename):
            return f"{path}:{frame.f_lineno}"
        frame = frame.f_back
    return ""
