"""Names the op, line and value behind a dtype error, a NaN or a misuse of mixed precision."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from .process import start
from .report import Report
from .session import Session

__all__ = ["doctor", "start"]


@contextmanager
def doctor() -> Iterator[Report]:
    """Watch the torch code of this block, and print what was found to stderr when it ends.

    An exception passes through unchanged. The report is complete after the block.
    """
    if Session.active is not None:  # As under `ampmigrate doctor`, which reports for itself.
        yield Session.active.report
        return
    session = Session()
    error: BaseException | None = None
    try:
        with ExitStack() as undo:
            if hasattr(torch.compiler, "set_stance"):
                undo.enter_context(torch.compiler.set_stance("force_eager"))
            else:  # before torch 2.6
                undo.enter_context(torch._dynamo.config.patch(disable=True))
            session.watch(undo)
            yield session.report
    except BaseException as raised:
        error = raised
        raise
    finally:
        session.finish(error)
        print(session.report, file=sys.stderr)
