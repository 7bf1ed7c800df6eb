"""Finds, decodes and writes the files of a project."""

from .decoding import SourceFile, UnreadableSource
from .finding import find_trees
from .tree import Tree
from .writing import WriteError, write_changes

__all__ = ["SourceFile", "Tree", "UnreadableSource", "WriteError", "find_trees", "write_changes"]
