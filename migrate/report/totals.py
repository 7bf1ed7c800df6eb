"""Facts about a result that several reports need."""

import re
from collections import Counter
from typing import get_args

from ..results import Finding, Outcome, Result
from .display import count

COMPAT_IMPORT = re.compile(r"(?:from|import) +ampmigrate(?:\.compat| +import +compat)\b")


def setups_by_outcome(result: Result) -> str:
    counts = Counter(setup.outcome for setup in result.setups)
    parts = [f"{counts[outcome]} {outcome}" for outcome in get_args(Outcome) if counts[outcome]]
    total = count(len(result.setups), "setup")
    return f"{total}: {', '.join(parts)}" if parts else total


def is_edit(finding: Finding) -> bool:
    return finding.outcome in ("native", "shim")


def adds_compat(result: Result) -> bool:
    return any(
        COMPAT_IMPORT.search(change.text) and not COMPAT_IMPORT.search(change.source.text)
        for change in result.changes
    )


def torch_needed(result: Result) -> str | None:
    def is_added(text: str) -> bool:
        return any(each.text.count(text) > each.source.text.count(text) for each in result.changes)

    if is_added("torch.library.register_autocast"):
        return "2.7"
    return "2.4" if any(map(is_added, ("torch.amp.", "torch.autocast", "ampmigrate"))) else None
