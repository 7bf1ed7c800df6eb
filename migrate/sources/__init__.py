"""Finds, decodes and writes the files of a project."""

from .decoding import SourceFile, UnreadableSource
from .finding import find_trees
from .journal import WriteError
from .notebook_json import is_notebook
from .notebooks import Notebook
from .recovery import settled
from .tree import Tree
from .writing import write_changes

__all__ = [
    "Notebook",
    "SourceFile",
    "Tree",
    "UnreadableSource",
    "WriteError",
    "find_trees",
    "is_notebook",
    "settled",
    "write_changes",
]
