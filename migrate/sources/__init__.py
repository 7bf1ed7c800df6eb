"""Finds, decodes and writes the files of a project."""

from .decoding import SourceFile, UnreadableSource
from .finding import find_trees
from .journal import WriteError
from .recovery import settled
from .tree import Tree
from .writing import write_changes

__all__ = [
    "SourceFile",
    "Tree",
    "UnreadableSource",
    "WriteError",
    "find_trees",
    "settled",
    "write_changes",
]
