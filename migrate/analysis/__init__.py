"""Facts about the user's project, read from the stdlib ast. Nothing here edits or runs it."""
