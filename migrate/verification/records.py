"""What a run recorded. `ampmigrate.compat.diagnose.recording` is the writer."""

from __future__ import annotations

import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

HALF_DTYPES = ("float16", "bfloat16")


@dataclass(frozen=True)
class Operation:
    name: str
    kind: Literal["product", "loss", "sensitive"]
    shapes: str
    training: bool
    dtype: str
    casts: Literal["on", "disabled", "off"]
    in_model: bool
    where: str

    @property
    def is_half(self) -> bool:
        return self.dtype in HALF_DTYPES

    @property
    def phase(self) -> str:
        if not self.training:
            return "evaluation"
        return "forward" if self.kind == "product" else "loss"


@dataclass(frozen=True)
class Step:
    """`weights`, `gradient` and `change` are sketches: short vectors that keep distances."""

    optimizer: int
    optimizer_type: str
    shapes: list[list[int]]
    device: str
    half_weights: bool
    hyperparameters: list[dict[str, list[float]]]
    uses_grad_scaler: bool
    through_scaler: bool
    backward_after_unscale: bool
    skipped: bool
    losses: list[float]
    scales: list[float | None]
    weights: list[float]
    gradient: list[float]
    gradient_norms: list[float]
    change: list[float]
    operations: list[Operation]
    where: str

    @property
    def loss(self) -> float | None:
        """The sum over the backward passes since the previous step."""
        return sum(self.losses) if self.losses else None

    @property
    def scale(self) -> float | None:
        return next(filter(None, self.scales), None)

    @property
    def gradient_norm(self) -> float:
        return math.hypot(*self.gradient_norms)

    @property
    def change_norm(self) -> float:
        return math.hypot(*self.change)

    def dtypes(self, phase: str) -> list[str]:
        kept = (each for each in self.operations if each.kind != "sensitive")
        return sorted({each.dtype for each in kept if each.phase == phase})


@dataclass
class Trainer:
    """A process that steps an optimizer."""

    name: str = ""
    world_size: int = 1
    redirected: bool = False
    steps: list[Step] = field(default_factory=list)
    last_operations: list[Operation] = field(default_factory=list)
    stopped: bool = False


class Run:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.status: int | None = None
        self.output = ""
        self.events: dict[str, list[dict[str, Any]]] = defaultdict(list)
        self._processes: dict[Path, Trainer] = defaultdict(Trainer)
        self._offsets: dict[Path, int] = defaultdict(int)

    @property
    def trainers(self) -> dict[str, Trainer]:
        found: dict[str, Trainer] = {}
        for trainer in sorted(
            self._processes.values(), key=lambda each: (len(each.name), each.name)
        ):
            if trainer.name:
                # Programs that a shell script starts one after another share a name.
                copies = sum(each.name == trainer.name for each in found.values())
                found[f"{trainer.name} ({copies + 1})" if copies else trainer.name] = trainer
        return found

    @property
    def steps(self) -> list[Step]:
        return [step for trainer in self.trainers.values() for step in trainer.steps]

    @property
    def progress(self) -> int:
        return min((len(each.steps) for each in self.trainers.values()), default=0)

    @property
    def reached_limit(self) -> bool:
        trainers = self.trainers.values()
        complete = all(each.stopped and each.world_size <= len(trainers) for each in trainers)
        return bool(trainers) and complete

    @property
    def crashed(self) -> bool:
        return self.status != 0 and not self.reached_limit

    def read_more(self) -> None:
        for path in sorted(self.folder.glob("*.jsonl")):
            with path.open("rb") as file:
                file.seek(self._offsets[path])
                # What follows the last line end is still being written.
                *lines, _ = file.read().split(b"\n")
            for line in lines:
                self._offsets[path] += len(line) + 1
                self._add(self._processes[path], json.loads(line))

    def _add(self, trainer: Trainer, fields: dict[str, Any]) -> None:
        event = fields.pop("event")
        operations = [Operation(**each) for each in fields.pop("operations", ())]
        if event == "step":
            trainer.steps.append(Step(**fields, operations=operations))
        elif event == "trainer":
            vars(trainer).update(fields)
        elif event == "end":
            trainer.stopped, trainer.last_operations = fields["stopped"], operations
        else:
            self.events[event].append(fields)
