"""Migrates the independent parts of a large tree side by side."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_MOST_WORKERS = 8  # A large project's syntax trees take some hundred megabytes.


def can_fork() -> bool:
    return sys.platform == "linux" and threading.active_count() == 1


def forked_map(
    work: Callable[[Item], Answer], items: Sequence[Item]
) -> Iterator[tuple[int, Answer]]:
    """Each item's index and answer, as they are ready. The last item starts first.

    A process for each item, and not a pool: ending it is much faster than freeing its trees.
    """
    # Slow to import, and most trees are one project.
    from multiprocessing import get_context
    from multiprocessing.connection import wait

    context = get_context("fork")
    limit = min(len(os.sched_getaffinity(0)), _MOST_WORKERS)
    waiting = list(enumerate(items))
    running: dict[Any, tuple[int, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < limit:
                index, item = waiting.pop()
                reader, writer = context.Pipe(duplex=False)
                process = context.Process(
                    target=_answer, args=(work, item, writer, [reader, *running])
                )
                process.start()
                writer.close()
                running[reader] = index, process
            for ready in wait(list(running)):
                index, worker = running[ready]
                yield index, _received(ready, partial(work, items[index]))
                worker.join()
                del running[ready]
    finally:
        for _, worker in running.values():
            worker.kill()
            worker.join()


def _answer(
    work: Callable[[Item], Answer], item: Item, writer: Connection, readers: list[Any]
) -> None:
    try:
        for reader in readers:  # Held open, they would block an orphan's write for ever.
            reader.close()
        writer.send(work(item))
    finally:
        os._exit(0)  # After a failure too: the parent then does the work, and sees the error.


def _received(reader: Any, redo: Callable[[], Answer]) -> Answer:
    try:
        with reader:
            answer: Answer = reader.recv()
            return answer
    except (EOFError, OSError):
        pass
    return redo()
