"""Small Apex projects, and readers that take our reports the way their real consumers do."""

import json
import re
from dataclasses import dataclass, field
from html.parser import HTMLParser

import cmarkgfm
from cmarkgfm.cmark import Options

from tests.support.projects import ampmigrate, git, write_files

TRAIN = """\
import torch
from apex import amp

model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
for x in torch.ones(3, 2, 4):
    optimizer.zero_grad()
    loss = model(x).sum()
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
"""
# GradScaler takes no closure: this goes to the shim, or with --strategy native stays as it is.
CLOSURE = TRAIN.replace("optimizer.step()", "optimizer.step(lambda: loss)")
SPREAD = {
    "main.py": """\
import torch
from apex import amp

from engine import train_epoch


def main():
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer = amp.initialize(model, optimizer, opt_level="O2")
    train_epoch(model, optimizer, torch.ones(3, 2, 4))


if __name__ == "__main__":
    main()
""",
    "engine.py": """\
import torch
from apex import amp


def train_epoch(model, optimizer, batches):
    for x in batches:
        optimizer.zero_grad()
        loss = model(x).sum()
        with amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        torch.nn.utils.clip_grad_norm_(amp.master_params(optimizer), 1.0)
        optimizer.step()
""",
}


def notebook(source=TRAIN, **layout):
    """A text cell, then the code in two cells, with the loop in the second."""
    start, loop = source.split("for x in", 1)
    cells = [{"cell_type": "markdown", "metadata": {}, "source": ["# Training \U0001f40d"]}]
    for text in ("%matplotlib inline\n" + start.rstrip(), "for x in" + loop.rstrip()):
        cell = {"cell_type": "code", "execution_count": None, "metadata": {}, "outputs": []}
        cells.append({**cell, "source": text.splitlines(keepends=True)})
    document = {"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}
    return json.dumps(document, **{"indent": 1, "ensure_ascii": False, **layout}) + "\n"


def commit(folder, files):
    write_files(folder, files)
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--message=Snapshot")
    return folder


def report(report_format, *args):
    done = ampmigrate("rewrite", f"--format={report_format}", *args)
    assert done.exit_code in (0, 1), done.stderr
    return done.stdout


@dataclass
class Page(HTMLParser):
    """Markdown as GitHub's own parser renders it, with raw HTML let through."""

    tags: set = field(default_factory=set)
    text: str = ""
    outside_code: str = ""
    spans: list = field(default_factory=list)
    commands: list = field(default_factory=list)
    open_tags: list = field(default_factory=list)

    @classmethod
    def of(cls, markdown):
        page = cls()
        HTMLParser.__init__(page)
        page.feed(cmarkgfm.github_flavored_markdown_to_html(markdown, Options.CMARK_OPT_UNSAFE))
        return page

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.open_tags.append(tag)

    def handle_endtag(self, tag):
        assert self.open_tags.pop() == tag

    def handle_comment(self, data):
        self.tags.add("comment")

    def handle_data(self, data):
        self.text += data
        if "pre" in self.open_tags:
            self.commands += data.splitlines()
        elif "code" in self.open_tags:
            self.spans.append(data)
        else:
            self.outside_code += data


def annotations(log):
    """Each line of a log, which must be a workflow command, as GitHub's runner reads it."""

    def unescaped(text, characters):
        for character in characters:
            text = text.replace(f"%{ord(character):02X}", character)
        return text

    found = []
    for line in re.split(r"\r\n|\r|\n", log)[:-1]:
        before, head, message = line.split("::", 2)
        level, _, pairs = head.partition(" ")
        assert not before and level in ("error", "warning", "notice"), line
        properties = (pair.split("=", 1) for pair in pairs.strip().split(","))
        found.append(
            {"level": level, "message": unescaped(message, "\r\n%")}
            | {key: unescaped(value, "\r\n:,%") for key, value in properties}
        )
    return found
