"""Requirements that hold torch at a release which has no `torch.amp`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ...sources.lexing import LINE
from .requirements import lines_requiring, lists_dependencies

# The other two each require one release of torch.
_OLDEST = {"torch": (2, 4), "pytorch": (2, 4), "torchvision": (0, 19), "torchaudio": (2, 4)}
_BOUND = r"(?:===?|~=|<=?|>=?|!=|=)\s*[\w.*+]+"
_PIN = re.compile(rf"""(?<![\w-])({"|".join(_OLDEST)})\s*({_BOUND}(?:\s*,\s*{_BOUND})*)""", re.I)
_IMAGE = re.compile(r"\b(?:pytorch|nvidia)/pytorch:(\d+)\.(\d+)[\w.-]*")
_UPPER_BOUND = re.compile(r"(?<![>!])(==|~=|<=|<|=)\s*(\d+)(?:\.(\d+))?(\.\d*[1-9])?")


@dataclass(frozen=True)
class Pin:
    line: int
    written: str
    wanted: str


def old_pins(path: Path, text: str) -> Iterator[Pin]:
    lines = LINE.findall(text)
    if lists_dependencies(path, text):
        numbers = lines_requiring(f"({'|'.join(_OLDEST)})", path, text)
    else:
        numbers = list(_installing_lines(lines))
    for number in numbers:
        line = lines[number - 1]
        if (image := _IMAGE.search(line)) and _is_old_image(int(image[1]), int(image[2])):
            yield Pin(number, image[0], "torch>=2.4")
        for pin in _PIN.finditer(line.partition(" #")[0]):
            oldest = _OLDEST[pin[1].lower()]
            if any(_excludes(bound, oldest) for bound in _UPPER_BOUND.finditer(pin[2])):
                yield Pin(number, pin[0], f"{pin[1]}>={oldest[0]}.{oldest[1]}")


def _installing_lines(lines: list[str]) -> Iterator[int]:
    """Of a Dockerfile or a script: those that name an image, or belong to an install command."""
    command = ""
    for number, line in enumerate(lines, 1):
        if not line.lstrip().startswith("#"):
            command = (command if command.rstrip().endswith("\\") else "") + line
            if _IMAGE.search(line) or re.search(r"\b(install|create)\b", command):
                yield number


def _is_old_image(major: int, minor: int) -> bool:
    """PyTorch's images have torch's number, and NVIDIA's the year and the month."""
    return (major, minor) < ((24, 5) if major >= 17 else _OLDEST["torch"])


def _excludes(bound: re.Match[str], oldest: tuple[int, int]) -> bool:
    """Whether it allows neither that release nor a later one."""
    operator, major, minor, patch = bound.groups()
    if minor is None or (operator == "~=" and bound.string[bound.end(3) :][:1] != "."):
        return int(major) < oldest[0] + (operator == "<" and minor is None)
    release = int(major), int(minor)
    return release < oldest or (release == oldest and operator == "<" and not patch)


def can_raise_pins(path: Path) -> bool:
    """A conda environment or an image also pins the Python and the CUDA that its torch needs."""
    return lists_dependencies(path) and path.suffix not in (".yml", ".yaml")


def with_pins_raised(path: Path, text: str) -> str:
    lines = LINE.findall(text)
    for pin in old_pins(path, text):
        lines[pin.line - 1] = lines[pin.line - 1].replace(pin.written, pin.wanted, 1)
    return "".join(lines)
