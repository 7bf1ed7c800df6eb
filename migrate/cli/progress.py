"""A progress bar on stderr, for runs at a terminal that last more than a moment."""

from __future__ import annotations

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ..results import Progress

_DELAY = 1.0  # seconds
_INTERVAL = 0.25
_WIDTH = 20


@contextmanager
def progress_bar() -> Iterator[Progress]:
    if not sys.stderr.isatty() or os.environ.get("TERM") == "dumb":
        yield lambda done: None
        return
    bar = _Bar()
    # A timer signal and not a thread, which would not survive the engine's forks.
    ticks = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if ticks:
        previous = signal.signal(signal.SIGALRM, lambda *_: bar.draw())
        signal.setitimer(signal.ITIMER_REAL, _INTERVAL, _INTERVAL)
    try:
        yield bar.advance
    finally:
        if ticks:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, previous)
        bar.erase()


class _Bar:
    def __init__(self) -> None:
        self._started = time.monotonic()
        self._done = 0.0
        self._shown = ""

    def advance(self, done: float) -> None:
        self._done = done
        self.draw()

    def draw(self) -> None:
        seconds = time.monotonic() - self._started
        if seconds >= _DELAY:
            filled = "#" * int(self._done * _WIDTH)
            self._shown = f"Analysing [{filled:-<{_WIDTH}}] {self._done:4.0%} {seconds:.0f} s"
            _write(f"\r{self._shown}")

    def erase(self) -> None:
        if self._shown:
            _write(f"\r{' ' * len(self._shown)}\r")


def _write(text: str) -> None:
    with suppress(OSError):  # Unbuffered, as a signal handler may not re-enter a buffered stream.
        os.write(sys.stderr.fileno(), text.encode())
