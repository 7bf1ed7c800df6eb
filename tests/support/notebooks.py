"""Builds notebooks from the text of their cells, and reads that text back."""

import json


def notebook(*cells, language="python", **layout):
    """A cell that starts with `md:` is Markdown. `layout` goes to `json.dumps`."""
    document = {
        "cells": [_cell(text) for text in cells],
        "metadata": {"kernelspec": {"display_name": "k", "language": language, "name": "k"}},
        "nbformat": 4,
        "nbformat_minor": 4,
    }
    return json.dumps(document, **({"indent": 1, "ensure_ascii": False} | layout)) + "\n"


def cell_texts(document):
    return ["".join(cell["source"]) for cell in json.loads(document)["cells"]]


def _cell(text):
    source = text.removeprefix("md:").splitlines(keepends=True)
    if text.startswith("md:"):
        return {"cell_type": "markdown", "metadata": {}, "source": source}
    output = {"name": "stdout", "output_type": "stream", "text": ['"source": é from apex\n']}
    return {
        "cell_type": "code",
        "execution_count": 1,
        "metadata": {},
        "outputs": [output],
        "source": source,
    }
