"""One request to migrate: its projects, each with its configuration."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from .configuration import Configuration, Settings, configuration_for
from .options import Options
from .results import Progress, Result
from .sources import Tree, find_trees


@dataclass(frozen=True)
class Job:
    projects: list[tuple[Tree, Configuration]]

    @classmethod
    def for_paths(cls, paths: Iterable[str | os.PathLike[str]], given: Settings) -> Job:
        named = [Path(path) for path in paths]
        folders = [path.resolve() if path.is_dir() else path.parent.resolve() for path in named]
        projects = []
        for tree in find_trees(named):
            inside = [folder for folder in folders if folder.is_relative_to(tree.root)]
            start = Path(os.path.commonpath(inside)) if inside else tree.root
            projects.append((tree, configuration_for(start, tree.root, given)))
        return cls(projects)

    @classmethod
    def for_content(cls, content: bytes, path: Path, given: Settings, *, alone: bool) -> Job:
        """`content` stands for the file at `path`, in the project around it unless `alone`."""
        path = path.parent.resolve() / path.name
        if alone or not path.parent.is_dir():
            tree = Tree(path.parent, [], targets=[])
        else:
            (tree,) = find_trees([path if path.is_file() else path.parent])
        configuration = configuration_for(path.parent, tree.root, given)
        return cls([(tree.with_only_target(path, content), configuration)])

    @property
    def trees(self) -> list[Tree]:
        return [tree for tree, _ in self.projects]

    @property
    def roots(self) -> list[Path]:
        return [tree.root for tree in self.trees]

    @property
    def options(self) -> Options:
        """Those of the first project."""
        return self.projects[0][1].options

    def run(self, progress: Progress = lambda done: None, *, may_fork: bool = False) -> Result:
        from . import engine  # Imported late, so that Ctrl-C during it is handled too.

        merged = Result()
        with warnings.catch_warnings():
            # Parsing old code warns about its escape sequences, which is not our news to give.
            warnings.simplefilter("ignore", SyntaxWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            for index, (tree, configuration) in enumerate(self.projects):

                def own_progress(done: float, finished: int = index) -> None:
                    progress((finished + done) / len(self.projects))

                narrowed = tree.excluding(configuration.is_excluded)
                result = engine.migrate(narrowed, configuration.options, own_progress, may_fork)
                merged.include(_selected(result, configuration.reported_codes))
        return merged


def _selected(result: Result, codes: set[str]) -> Result:
    setups = [
        replace(setup, findings=tuple(each for each in setup.findings if each.code in codes))
        for setup in result.setups
    ]
    reported = [each for each in result.findings if each.code in codes]
    ignored = [each for each in result.findings if each.code not in codes]
    return Result(result.changes, setups, reported, ignored)
