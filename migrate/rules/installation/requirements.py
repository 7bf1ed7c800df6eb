"""Takes a package out of a list of dependencies, where it has a line to itself."""

import ast
import re
from collections.abc import Iterator
from pathlib import Path

from ...sources.lexing import LINE
from ...sources.parsing import parsed

_LISTS = re.compile(
    r".*(requirement|constraints).*\.(txt|in)|.*(env|conda|meta).*\.ya?ml"
    r"|setup\.(py|cfg)|pyproject\.toml|Pipfile",
    re.I,
)
_REQUIREMENT = (
    r"([\w-]+::)?{0}(\[[\w, ]*\])?( *[@=<>~!;].*| +--.*| +\d[\w.*]*)?"
    r"|(-e +)?(git\+|https?:)\S*(/{0}(\.git)?/?([@#]\S*)?|/{0}/archive/\S*|#egg={0})( +--.*)?"
)
_CONDA = re.compile(r"^dependencies:", re.M)
_SCRIPTS = re.compile(
    r".*(docker|container)file.*|Makefile|.*\.(sh|bash|bat|slurm|sbatch|def|docker|ya?ml)", re.I
)
_TRAILING_COMMENT = re.compile(r"\s+#.*")


def lists_dependencies(path: Path, text: str = "") -> bool:
    """By its name or, for a conda environment, by its text."""
    is_environment = path.suffix in (".yml", ".yaml") and _CONDA.search(text)
    is_in_folder = path.parent.name == "requirements" and path.suffix == ".txt"
    return bool(_LISTS.fullmatch(path.name) or is_environment or is_in_folder)


def may_install(path: Path) -> bool:
    return lists_dependencies(path) or (
        path.suffix != ".py" and bool(_SCRIPTS.fullmatch(path.name))
    )


def lines_requiring(package: str, path: Path, text: str) -> list[int]:
    """`package` is a pattern. A line that is continued, as by a hash, does not count."""
    requirement = re.compile(_REQUIREMENT.format(package), re.I)
    lines = [_TRAILING_COMMENT.sub("", line).rstrip() for line in LINE.findall(text)]
    return [
        number
        for number, item in _items(path, text, lines)
        if requirement.fullmatch(item) and not item.endswith("\\")
    ]


def without_lines(text: str, numbers: list[int]) -> str:
    """conda refuses a `pip:` with nothing under it, so that goes too."""
    lines = dict(enumerate(LINE.findall(text), 1))
    kept = [number for number in lines if number not in numbers]
    content = [lines[number].strip()[:1] not in ("", "#") for number in lines]
    for header in (number for number in list(kept) if lines[number].strip() == "- pip:"):
        below = next((lines[n] for n in kept if n > header and content[n - 1]), "")
        if _indent(below) <= _indent(lines[header]) and max(numbers, default=0) > header:
            kept.remove(header)
    return "".join(lines[number] for number in kept)


def _items(path: Path, text: str, lines: list[str]) -> Iterator[tuple[int, str]]:
    """The lines that are one entry of a list of dependencies, without quotes or dashes."""
    in_lists = _lines_in_python_lists(text) if path.suffix == ".py" else None
    section = ""
    for number, line in enumerate(lines, 1):
        if path.suffix in (".txt", ".in"):
            item = re.fullmatch(r"\s*(.+)", line)
        elif path.suffix in (".yml", ".yaml"):
            section = line.partition(":")[0] if line[:1].isalpha() else section
            is_listed = section in ("dependencies", "requirements")
            item = re.fullmatch(r"""\s*- +["']?(.+?)["']?""", line) if is_listed else None
        elif path.suffix == ".cfg":
            section = line if line[:1].strip() and "extras_require" not in section else section
            section = line if line.startswith("[") else section
            item = re.fullmatch(r"\s+(.+)", line) if "require" in section else None
        elif in_lists is not None:
            item = re.fullmatch(r"""\s*["']([^"']+)["'],?""", line) if number in in_lists else None
        else:
            section = line if line.startswith("[") or line.endswith("[") else section
            is_listed = bool(re.search("dependencies|packages]|requires", section))
            entry = r"""\s*["']([^"']+)["'],?|([\w-]+) *= *(?:["'].*["']|\{.*\})"""
            item = re.fullmatch(entry, line) if is_listed else None
        if item:
            yield number, item[item.lastindex or 0]


def _lines_in_python_lists(text: str) -> set[int]:
    """Of the strings in lists, less those that name the packages to be installed."""
    nodes = list(ast.walk(tree)) if (tree := parsed(text)) else []
    keywords = (node for node in nodes if isinstance(node, ast.keyword))
    others = [each.value for each in keywords if "require" not in (each.arg or "")]
    lists = (node for node in nodes if isinstance(node, ast.List) and node not in others)
    return {item.lineno for each in lists for item in each.elts if isinstance(item, ast.Constant)}


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())
