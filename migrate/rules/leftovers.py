"""Apex outside the Python code: in requirements, build files, scripts and notebooks."""

import re
from collections.abc import Iterator
from pathlib import Path

from .. import codes
from ..results import Finding
from ..sources import Tree

_DEPENDENCIES = re.compile(
    r"(.*(requirements|constraints).*\.(txt|in)|.*(env|conda|meta).*\.ya?ml|setup\.(py|cfg)|pyproject\.toml|Pipfile)$",
    re.I,
)
_SCRIPTS = re.compile(r"(.*dockerfile.*|Makefile|.*\.(sh|bash|bat|slurm|sbatch|def|ya?ml))$", re.I)
_REQUIRES = re.compile(
    rb"""(^[\s-]*|[\["',]\s*["']?)(nvidia[-_])?apex(["']|\s*([@=<>~#\[]|$))""", re.I
)
_INSTALLS = re.compile(rb"nvidia/apex|\b(install|clone|cd|WORKDIR)\s([^#&;|]*[\s/-])?apex\b", re.I)
_IMPORTS = re.compile(rb"""^\s*"\s*(from|import) apex\b""")
_MAX_BYTES = 50_000_000


def find_leftovers(tree: Tree) -> list[Finding]:
    paths = [*tree.other_files, *(path for path in tree.files if path.name == "setup.py")]
    return [finding for path in paths if tree.is_target(path) for finding in _in_file(tree, path)]


def _in_file(tree: Tree, path: Path) -> Iterator[Finding]:
    lists = _DEPENDENCIES.match(path.name) or (
        path.parent.name == "requirements" and path.suffix == ".txt"
    )
    if not (lists or _SCRIPTS.match(path.name) or path.suffix == ".ipynb"):
        return
    raw = tree.raw(path)[:_MAX_BYTES]
    for number, line in enumerate(raw.splitlines() if b"apex" in raw.lower() else (), 1):
        column = line.lower().find(b"apex") + 1
        if not column or line.lstrip().startswith((b"#", b"keywords")):
            continue
        column = len(line[:column].decode("utf-8", "replace"))
        if path.suffix == ".ipynb":
            if _IMPORTS.search(line):
                yield Finding(
                    path,
                    number,
                    column,
                    codes.NOTEBOOK.id,
                    "manual",
                    "this notebook imports Apex, and was left as it is",
                )
        elif _INSTALLS.search(line) or (lists and _REQUIRES.search(line)):
            yield Finding(
                path,
                number,
                column,
                codes.INSTALLS_APEX.id,
                "note",
                "this installs Apex; remove it once nothing imports Apex",
            )
