"""Runs a script before and after its migration, and compares how the two train."""
