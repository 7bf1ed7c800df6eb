"""Runs a user's program, unchanged, on the shim."""
