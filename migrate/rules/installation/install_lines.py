"""Apex outside the Python code: in requirements, build files, scripts, notebooks and READMEs."""

import re
from collections.abc import Iterator
from pathlib import Path

from ... import codes
from ...results import Finding
from ...sources import Notebook, Tree, UnreadableSource, is_notebook
from .requirements import lists_dependencies, may_install

_REQUIRES = re.compile(
    rb"""(^[\s-]*|[\["',]\s*["']?)(nvidia[-_])?apex(["']|\s*([@=<>~#\[]|$))""", re.I
)
_INSTALLS = re.compile(rb"nvidia/apex|\b(install|clone|cd|WORKDIR)\s([^#&;|]*[\s/-])?apex\b", re.I)
_NAMES_A_CLASS = re.compile(rb"""[\w\s-]+:\s*["']?(apex(\.\w+)+\.[A-Z]\w+)["']?\s*(#|$)""")
_IN_MESSAGE = re.compile(r"(Error|Exception|print|warn\w*)\(")
_RUNS_COMMAND = re.compile(r"\b(system|subprocess|run_line_magic)\b")
_READMES = re.compile(r"(read_?me|install\w*)([._-].*)?|.*\.(md|rst)", re.I)
_ASKS_TO_INSTALL = re.compile(
    r"\b(install\w*|clone|requir\w+|needs?|depend\w*)\b.*\bapex\b|\bapex\b.*\b(install|requir)"
    r"|安装.*apex|apex.*インストール"
    r"|^[\s\d.*+\[`-]*(optional[\]\s\[`]*)?(nvidia[ -])?apex[\]`\s]*($|[(=>\[\d])",
    re.I | re.A,
)


def instructions_in_readmes(tree: Tree) -> Iterator[Finding]:
    """One finding for each file."""
    for path in (p for p in tree.other_files if _READMES.fullmatch(p.name) and tree.is_target(p)):
        if path.suffix.lower() not in ("", ".md", ".rst", ".txt") or "change" in path.name.lower():
            continue
        lines = enumerate(tree.searchable(path).splitlines(), 1)
        texts = ((n, line.decode(errors="replace")) for n, line in lines if b"apex" in line.lower())
        if numbers := [number for number, text in texts if _ASKS_TO_INSTALL.search(text[:500])]:
            more = f" (also line {', '.join(map(str, numbers[1:]))})" if numbers[1:] else ""
            message = (
                f"this tells readers to install Apex{more}; remove it once nothing imports Apex"
            )
            yield Finding(path, numbers[0], 1, codes.README_INSTALLS_APEX.id, "note", message)


def find_leftovers(tree: Tree) -> list[Finding]:
    paths = [
        path for path in (*tree.other_files, *tree.files) if is_notebook(path) or may_install(path)
    ]
    return [finding for path in paths if tree.is_target(path) for finding in _in_file(tree, path)]


def _in_file(tree: Tree, path: Path) -> Iterator[Finding]:
    if b"apex" not in tree.searchable(path).lower():
        return
    lists = lists_dependencies(path, tree.searchable(path).decode(errors="replace"))
    lines = (
        _commands(tree, path)
        if is_notebook(path)
        else enumerate(tree.searchable(path).splitlines(), 1)
    )
    for number, line in lines:
        if path.suffix in (".yaml", ".yml") and (named := _NAMES_A_CLASS.match(line)):
            message = f"this names `{named[1].decode()}`, so it still needs Apex"
            yield Finding(
                path, number, named.start(1) + 1, codes.APEX_BY_NAME.id, "manual", message
            )
        column = line.lower().find(b"apex") + 1
        if not column or line.lstrip().startswith((b"#", b"keywords")):
            continue
        if _INSTALLS.search(line) or (lists and _REQUIRES.search(line)):
            yield Finding(
                path,
                number,
                len(line[:column].decode("utf-8", "replace")),
                codes.INSTALLS_APEX.id,
                "note",
                "this installs Apex; remove it once nothing imports Apex",
            )


def _commands(tree: Tree, path: Path) -> Iterator[tuple[int, bytes]]:
    """The lines of a notebook that a shell may run."""
    try:
        notebook = tree.read(path)
    except UnreadableSource:
        return
    assert isinstance(notebook, Notebook)
    for number, line, is_python in notebook.written_lines():
        if _RUNS_COMMAND.search(line) or not (is_python or _IN_MESSAGE.search(line)):
            yield number, line.encode(errors="replace")
