"""Ends a watched process early, and hears of its end however that comes."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from .._patching import wrap


def stop_now() -> NoReturn:
    """Exit with 0, past the script's handlers: one could save this short run over a checkpoint."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()
    for child in multiprocessing.active_children():
        if child.daemon:
            child.terminate()
    os._exit(0)


def on_exit(callback: Callable[[BaseException | None], None]) -> None:
    """Call back once in each process, forked ones too, with the exception that ends it."""
    finished: set[int] = set()

    def finish(error: BaseException | None) -> None:
        if os.getpid() not in finished:
            finished.add(os.getpid())
            callback(error)

    def bootstrap(original: Callable[..., Any], process: Any, *args: Any, **kwargs: Any) -> Any:
        # A worker of multiprocessing runs neither sys.excepthook nor atexit.
        run = process.run

        def watched_run() -> None:
            try:
                run()
            except BaseException as error:
                finish(error)
                raise
            finish(None)

        process.run = watched_run
        return original(process, *args, **kwargs)

    wrap(contextlib.ExitStack(), BaseProcess, "_bootstrap", bootstrap)
    # Python keeps an uncaught exception here, whoever replaces sys.excepthook.
    atexit.register(lambda: finish(getattr(sys, "last_value", None)))
