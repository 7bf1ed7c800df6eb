"""The part of `ampmigrate doctor` that runs in each of the script's processes."""

from __future__ import annotations

import json
import os
from contextlib import ExitStack
from pathlib import Path

from .. import events, exiting
from .report import Report
from .session import Session

_undo = ExitStack()


def start() -> None:
    session = Session()
    supervisor = _Supervisor(session)
    session.on_finding = supervisor.save
    session.watch(_undo)
    _undo.enter_context(events.listening(supervisor))
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=session.reset)
    exiting.on_exit(supervisor.finish)


class _Supervisor(events.Listener):
    """Stops the run when doctor has its answer, and leaves the report for the command."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._folder = Path(os.environ["AMPMIGRATE_REPORTS"])
        self._limit = int(os.environ.get("AMPMIGRATE_STEPS") or 0)

    def before_step(self, step: events.Step) -> None:
        # Before the next step and not after the last, so that the last iteration ends as usual.
        # A run of overflows is followed to its end, as it may be a collapse.
        session = self._session
        if 0 < self._limit <= session.steps_of(step.optimizer) and not session.overflows.streak:
            self._stop()

    def after_step(self, step: events.Step) -> None:
        if self._session.report.is_ruined():
            self._stop()
        self.save()

    def finish(self, error: BaseException | None) -> None:
        self._session.finish(error)
        self.save()

    def save(self) -> None:
        session = self._session
        if not session.tracer.saw_an_op:
            return
        content = {"report": session.report.as_json(), "text": str(session.report)}
        if caught := session.dtype_errors.last:
            # Only the command sees the exit status, which tells whether the script recovered.
            fatal = Report(**{**vars(session.report), "findings": [caught]})
            content["if_failed"] = {"report": fatal.as_json(), "text": str(fatal)}
        draft = self._folder / f"{os.getpid()}.draft"
        draft.write_text(json.dumps(content))
        draft.replace(draft.with_suffix(".json"))

    def _stop(self) -> None:
        self._session.finish(None, stopped=True)
        self.save()
        exiting.stop_now()
