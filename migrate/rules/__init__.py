"""One module per Apex construct: facts in, edits and findings out."""
