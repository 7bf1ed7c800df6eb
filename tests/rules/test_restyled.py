"""How a file is laid out must not change what it is rewritten to."""

import ast
import re

import pytest

from ampmigrate import engine
from ampmigrate.options import Options
from ampmigrate.sources import Tree
from tests.support.projects import FIXTURES

PROGRAMS = [
    path.read_text()
    for rule in ("scale_loss", "scaffolding", "steps", "state")
    for path in sorted(FIXTURES.glob(f"rules/{rule}/*/before/train.py"))
] + [path.read_text() for path in sorted(FIXTURES.glob("oracle/programs/[l-m]*/train.py"))]
ONE_STATEMENT_BODY = re.compile(
    r"^( *)((?:if|with|else)\b[^\n#]*:)\n\1    ([\w.]+\([^\n]*\))\n(?!\s*\1    |\s*#)", re.M
)
TWO_CALLS = re.compile(r"^( *)([\w.]+\(\w*\))\n\1([\w.]+\(\w*\))\n", re.M)


def indented(unit):
    return lambda text: re.sub(r"^(    )+", lambda m: unit * (len(m[0]) // 4), text, flags=re.M)


STYLES = {
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "tabs": indented("\t"),
    "two spaces": indented("  "),
    "no final newline": lambda text: text.rstrip("\n"),
    "form feeds": lambda text: text.replace("\n\n\ndef", "\n\f\ndef"),
    "one-line bodies": lambda text: ONE_STATEMENT_BODY.sub(r"\1\2 \3\n", text),
    "semicolons": lambda text: TWO_CALLS.sub(r"\1\2; \3\n", text),
    "awkward comments": lambda text: re.sub(r"([):])\n", '\\1  # é, (x: "\n', text),
    "backslashes": lambda text: text.replace(" = amp.", " = \\\n        amp."),
}


def syntax(text):
    return ast.dump(ast.parse(re.sub(r"\r\n?", "\n", text)))


def rewritten(text):
    result = engine.migrate(Tree.from_texts({"train.py": text}), Options())
    text = result.changes[0].text if result.changes else text
    return syntax(text), [finding.code for finding in result.findings]


@pytest.mark.parametrize("style", STYLES)
def test_same_program_comes_out(style):
    pairs = [(text, STYLES[style](text)) for text in PROGRAMS]
    pairs = [(a, b) for a, b in pairs if a != b and syntax(a) == syntax(b)]

    assert len(pairs) > 5
    for original, restyled in pairs:
        assert rewritten(restyled) == rewritten(original), restyled
