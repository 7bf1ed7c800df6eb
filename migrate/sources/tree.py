"""A project's files, read on demand."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from .decoding import SourceFile, UnreadableSource, decode_source


class Tree:
    """Every file may be analysed, but only targets may be changed."""

    def __init__(
        self,
        root: Path,
        files: Iterable[Path],
        *,
        targets: Iterable[Path],
        other_files: Iterable[str] = (),
        targets_of_other_trees: Iterable[Path] = (),
    ) -> None:
        self.root = root
        self.files = tuple(sorted(files))
        self._targets = frozenset(targets)
        self._other_files = tuple(other_files)
        self._targets_of_other_trees = frozenset(targets_of_other_trees)
        self._is_excluded: Callable[[Path], bool] = lambda path: False
        self._contents: dict[Path, bytes | OSError] = {}
        self._sources: dict[Path, SourceFile] = {}

    @classmethod
    def from_texts(cls, texts: Mapping[str, str | bytes]) -> Tree:
        """A project that exists only in memory, with every file a target."""
        root = Path(os.path.abspath("/project"))
        contents = {
            root / name: text.encode() if isinstance(text, str) else text
            for name, text in texts.items()
        }
        tree = cls(
            root,
            (path for path in contents if path.suffix == ".py"),
            targets=[root],
            other_files=(str(path) for path in contents if path.suffix != ".py"),
        )
        tree._contents.update(contents)
        return tree

    @cached_property
    def other_files(self) -> tuple[Path, ...]:
        # Built on demand: a project can hold a data set of a million images.
        return tuple(sorted(map(Path, self._other_files)))

    def is_target(self, path: Path) -> bool:
        if path in self._targets_of_other_trees or self._is_excluded(path):
            return False
        return path in self._targets or not self._targets.isdisjoint(path.parents)

    def raw(self, path: Path) -> bytes:
        """The file's bytes, or none if it cannot be read."""
        content = self._content(path)
        return content if isinstance(content, bytes) else b""

    def read(self, path: Path) -> SourceFile:
        if path not in self._sources:
            content = self._content(path)
            if isinstance(content, OSError):
                raise UnreadableSource(path, 1, content.strerror or str(content))
            self._sources[path] = decode_source(path, content)
        return self._sources[path]

    def with_texts(self, texts: Mapping[Path, str]) -> Tree:
        """This tree as it would be after writing `texts`. Nothing on disk changes."""
        replaced = {path: self.read(path).encode(text) for path, text in texts.items()}
        overlay = copy.copy(self)
        overlay._contents = self._contents | replaced
        overlay._sources = {p: source for p, source in self._sources.items() if p not in replaced}
        return overlay

    def with_only_target(self, path: Path, content: bytes) -> Tree:
        """This tree with `content` at `path`, whatever is on disk, and nothing else to change."""
        overlay = self.excluding(lambda other: other != path)
        overlay.files = tuple(sorted({*self.files, path}))
        overlay._targets = frozenset([path])
        overlay._contents = self._contents | {path: content}
        overlay._sources = {}
        return overlay

    def excluding(self, is_excluded: Callable[[Path], bool]) -> Tree:
        """The same tree, in which those files are still read but are not targets."""
        narrowed = copy.copy(self)
        narrowed._is_excluded = lambda path: self._is_excluded(path) or is_excluded(path)
        return narrowed

    def part(self, paths: Iterable[Path]) -> Tree:
        """The same tree with only these files in it."""
        wanted, part = set(paths), copy.copy(self)
        part.files = tuple(path for path in self.files if path in wanted)
        part.other_files = tuple(path for path in self.other_files if path in wanted)
        part._sources = {}
        return part

    def _content(self, path: Path) -> bytes | OSError:
        if path not in self._contents:
            try:
                self._contents[path] = path.read_bytes()
            except OSError as error:
                self._contents[path] = error
        return self._contents[path]
