"""The finding codes. A released code keeps its meaning for good."""

from dataclasses import dataclass

CODES: dict[str, "Code"] = {}


@dataclass(frozen=True)
class Code:
    id: str
    name: str
    explanation: str


def _code(id: str, name: str, explanation: str) -> Code:
    CODES[id] = Code(id, name, " ".join(explanation.split()))
    return CODES[id]


UNREADABLE_FILE = _code(
    "AMP901",
    "unreadable-file",
    """The file could not be read, decoded or parsed, so it was left as it was.""",
)
