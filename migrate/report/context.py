"""What a report needs to know about the run, besides its result."""

from dataclasses import dataclass, field
from pathlib import Path

from ..options import Options


@dataclass(frozen=True)
class Context:
    cwd: Path
    options: Options = field(default_factory=Options)
    written: bool = False
    """Whether the changes reach the disk, rather than being a preview."""
    colour: bool = False
