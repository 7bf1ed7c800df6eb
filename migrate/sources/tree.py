"""A project's files, read on demand."""

from __future__ import annotations

import bisect
import copy
import os
from collections.abc import Callable, Container, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from .contents import NotAFile, is_source, read_file, searchable_code
from .decoding import SourceFile, UnreadableSource, decode_source
from .limits import MAX_CODE_BYTES, over
from .notebooks.notebook import decode_notebook
from .notebooks.notebook_json import is_notebook


def is_under(path: Path, tops: Container[Path], set_apart: Container[Path]) -> bool:
    """Naming a folder does not name what is set apart in it."""
    for each in (path, *path.parents):
        if each in tops or each in set_apart:
            return each in tops
    return False


def under(folder: Path, in_order: tuple[Path, ...]) -> tuple[Path, ...]:
    """Those of the sorted paths that lie in the folder, however deep."""
    first = last = bisect.bisect_left(in_order, folder)
    while last < len(in_order) and holds(folder, in_order[last]):
        last += 1
    return in_order[first:last]


def holds(folder: Path, path: Path) -> bool:
    """As `is_relative_to`, which is slow."""
    return path.parts[: len(folder.parts)] == folder.parts


class Tree:
    """Every file may be analysed, but only targets may be changed."""

    def __init__(
        self,
        root: Path,
        files: Iterable[Path],
        *,
        targets: Iterable[Path],
        other_files: Iterable[str] = (),
        set_apart: Mapping[Path, str] | None = None,
        targets_of_other_trees: Iterable[Path] = (),
    ) -> None:
        self.root = root
        self.files = tuple(sorted(files))
        self.set_apart = dict(set_apart or {})
        """What the project may import but does not own, each with the reason."""
        self.plain_texts: dict[bytes, str] = {}
        """What the analysis made of each `searchable`. Copies of the tree share it."""
        self._targets = frozenset(targets)
        self._other_files = tuple(other_files)
        self._targets_of_other_trees = frozenset(targets_of_other_trees)
        self._is_excluded: Callable[[Path], bool] = lambda path: False
        self._contents: dict[Path, bytes | OSError] = {}
        self._code: dict[Path, bytes] = {}
        self._unseen: set[Path] = set()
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
            (path for path in contents if is_source(path.name)),
            targets=[root],
            other_files=(str(path) for path in contents if not is_source(path.name)),
        )
        tree._contents.update(contents)
        return tree

    @cached_property
    def other_files(self) -> tuple[Path, ...]:
        # Built on demand: a project can hold a data set of a million images.
        return tuple(sorted(map(Path, self._other_files)))

    def __contains__(self, path: Path) -> bool:
        index = bisect.bisect_left(self.files, path)
        return self.files[index : index + 1] == (path,)

    def is_target(self, path: Path) -> bool:
        if path in self._targets_of_other_trees or self._is_excluded(path):
            return False
        return is_under(path, self._targets, self.set_apart)

    def place_apart(self, path: Path) -> Path | None:
        """The submodule, link or ignored place that holds the file."""
        return next((each for each in (path, *path.parents) if each in self.set_apart), None)

    def with_files(self, files: Iterable[Path]) -> Tree:
        larger = copy.copy(self)
        larger.files = tuple(sorted(files))
        return larger

    def searchable(self, path: Path) -> bytes:
        """What a search by text should see of the file. Of a notebook, that is its code."""
        if path not in self._code:
            content = self._content(path)
            self._code[path] = searchable_code(path, content) if isinstance(content, bytes) else b""
            if isinstance(content, OSError) and not isinstance(content, NotAFile):
                self._unseen.add(path)
        return self._code[path]

    def is_unseen(self, path: Path) -> bool:
        """Whether it may hold code of which `searchable` shows nothing."""
        return not self.searchable(path) and path in self._unseen

    def is_out_of_reach(self, path: Path) -> bool:
        """Whether it is refused whatever it says."""
        if is_notebook(path):
            return self.is_unseen(path)
        content = self._content(path)
        return isinstance(content, OSError) or len(content) > MAX_CODE_BYTES

    def read(self, path: Path) -> SourceFile:
        if path not in self._sources:
            content = self._content(path)
            if isinstance(content, OSError):
                raise UnreadableSource(path, 1, content.strerror or str(content))
            if is_notebook(path):
                self._sources[path] = decode_notebook(decode_source(path, content, "utf-8"))
            elif len(content) > MAX_CODE_BYTES:
                raise UnreadableSource(path, 1, over(MAX_CODE_BYTES))
            else:
                self._sources[path] = decode_source(path, content)
        return self._sources[path]

    def with_texts(self, texts: Mapping[Path, str]) -> Tree:
        """This tree as it would be after writing `texts`. Nothing on disk changes."""
        replaced = {path: self.read(path).encode(text) for path, text in texts.items()}
        overlay = copy.copy(self)
        overlay._contents = self._contents | replaced
        overlay._code, overlay._sources = self._code.copy(), self._sources.copy()
        for path in replaced:
            overlay._code.pop(path, None)
            del overlay._sources[path]
        return overlay

    def with_only_target(self, path: Path, content: bytes) -> Tree:
        """This tree with `content` at `path`, whatever is on disk, and nothing else to change."""
        overlay = self.excluding(lambda other: other != path)
        overlay.files = tuple(sorted({*self.files, path}))
        overlay._targets = frozenset([path])
        overlay._contents = self._contents | {path: content}
        overlay._code, overlay._unseen, overlay._sources = {}, set(), {}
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
        content = self._contents.get(path)
        if content is None:
            try:
                content = read_file(path)
            except OSError as error:
                content = error
            if not is_notebook(path):  # Most are never needed again, and their outputs are big.
                self._contents[path] = content
        return content
