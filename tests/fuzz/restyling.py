"""One trial: a fixture must be rewritten alike however it is saved, and keep its form."""

import ast
import codecs
import difflib
import itertools
import random
import re
from collections import Counter
from dataclasses import dataclass

from tests.fuzz import styles
from tests.fuzz.logical_lines import logical_lines, physical_lines
from tests.fuzz.projects import fixtures, migrated, parse

# Python reads the micro sign as a Greek mu, which latin-1 lacks. In GBK, 乗 ends in a backslash.
ENCODINGS = {"bom": ("utf-8-sig", "é数"), "latin-1": ("latin-1", "éµ"), "gbk": ("gbk", "数乗")}
STYLES = [
    *(layout.__name__ for layout in styles.LAYOUTS),
    *ENCODINGS,
    *("long_strings", "non_ascii_names", "odd_paths"),
]
_INDENT_UNITS = {"tabs": "\t", "two_spaces": "  ", "uneven_indents": None}
_ASCII = "zq"
"""Stands in the clean files where the restyled ones have other letters."""


@dataclass
class Trial:
    fixture: object
    chosen: set[str]
    clean: dict[str, bytes]
    restyled: dict[str, bytes]
    codec: str
    letters: str
    paths: dict[str, str]
    """The restyled name of each Python file that was restyled."""


def make_trial(seed, chosen=None):
    rng = random.Random(seed)
    fixture = rng.choice(fixtures())
    chosen = set(chosen or rng.sample(STYLES, rng.choice([1, 2, 3, 5, 9])))
    codec, letters = next((ENCODINGS[e] for e in ENCODINGS if e in chosen), ("utf-8", "é数"))
    texts = {name: data.decode() for name, data in fixture.files.items() if _is_clean(name, data)}
    renamed = _some_variables(texts.values(), rng) if "non_ascii_names" in chosen else set()
    trial = Trial(fixture, chosen, {}, {}, codec, letters, {})
    for name, data in fixture.files.items():
        clean_name, odd_name = name, name
        if "odd_paths" in chosen:
            clean_name, odd_name = (f"my {each}/{name}" for each in (_ASCII, "é 数"))
        if name not in texts:
            trial.clean[clean_name] = trial.restyled[odd_name] = data
            continue
        text = styles.with_suffix(texts[name], renamed, f"_{_ASCII}")
        if "long_strings" in chosen:
            text = styles.with_long_strings(text, rng)
        if not codec.startswith("utf"):
            text = "# coding: utf-8\n# {letters}\n" + text
        trial.clean[clean_name] = text.encode()
        *header, text = text.split("\n", 0 if codec.startswith("utf") else 1)
        for layout in styles.LAYOUTS:
            text = layout(text, rng) if layout.__name__ in chosen else text
        if header:
            newline = re.search(r"\r\n|\r|\n|$", text)[0] or "\n"
            text = f"# coding: {codec}{newline}{text}"
        text = text.replace("{letters}", letters).replace(_ASCII, letters)
        trial.restyled[odd_name] = text.encode(codec)
        trial.paths[clean_name] = odd_name
    return trial


def _is_clean(name, data):
    try:
        parse(data)
    except SyntaxError:
        return False
    is_plain = data.isascii() and data.endswith(b"\n") and not re.search(rb"[\r\t]|coding", data)
    return name.endswith(".py") and is_plain and not re.search(rb"(; |: \w+\.\w+\(.*\)\n)", data)


def _some_variables(texts, rng):
    nodes = [node for text in texts for node in ast.walk(parse(text))]
    names = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    names |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    return {name for name in sorted(names - {"self", "amp", "apex"}) if rng.random() < 0.5}


def check(trial):
    """Return whether the fixture was changed at all."""
    expected, clean_after = migrated(trial.clean, trial.fixture.options)
    result, after = migrated(trial.restyled, trial.fixture.options)
    assert _outcomes(result) == _outcomes(expected), "other outcomes"
    for name, odd_name in trial.paths.items():
        clean_old, clean_new = trial.clean[name].decode(), clean_after[name].decode()
        old, new = (files[odd_name].decode(trial.codec) for files in (trial.restyled, after))
        assert _syntax(old) == _syntax(clean_old, trial.letters), "the restyling is at fault"
        assert _syntax(new) == _syntax(clean_new, trial.letters), "another syntax tree"
        assert after[odd_name].startswith(codecs.BOM_UTF8) == (trial.codec == "utf-8-sig")
        if clean_old == clean_new:
            assert new == old, "a needless change"
            continue
        if not trial.codec.startswith("utf"):
            assert new.startswith(physical_lines(old)[0]), "the coding line moved"
        _check_style(old, new, trial.chosen)
        _check_kept(clean_old, clean_new, old, new, is_exact=True)
        _check_kept(clean_old, clean_new, old, new, is_exact=False)
    return bool(result.changes)


def _outcomes(result):
    findings = sorted((each.path.name, each.code, each.outcome) for each in result.findings)
    return [setup.outcome for setup in result.setups], findings


def _syntax(text, letters=_ASCII):
    return ast.dump(parse(re.sub(r"\r\n?", "\n", text.replace(_ASCII, letters))))


def _check_style(old, new, chosen):
    old_ends, new_ends = (set(re.findall(r"\r\n|\r|\n", text)) for text in (old, new))
    assert len(old_ends) != 1 or new_ends <= old_ends, "other line ends"
    if new.strip():
        assert new.endswith(("\r", "\n")) == old.endswith(("\r", "\n")), "the final newline"
    unit = [unit for style, unit in _INDENT_UNITS.items() if style in chosen][-1:]
    if unit and unit[0] and any(line.depth for line in logical_lines(old)):
        for line in logical_lines(new):
            indent = new[line.start : line.tokens[0].start].rpartition("\f")[2]
            assert indent == unit[0] * line.depth, f"the indent of {new[line.start : line.end]!r}"


def _check_kept(clean_old, clean_new, old, new, is_exact):
    """Each stretch that the rewrite of the clean file keeps is kept in the restyled one too.

    Unless `is_exact`, that includes stretches whose indent changes.
    """

    def normalised(text):
        return [line if is_exact else line.lstrip(" \t\f") for line in physical_lines(text)]

    matcher = difflib.SequenceMatcher(None, normalised(clean_old), normalised(clean_new), False)
    # Of equal lines of which one goes, the texts cannot tell which.
    dropped = Counter(map(str.strip, matcher.a)) - Counter(map(str.strip, matcher.b))
    if "else:" in dropped:  # What is left of the `if` may now read just as its `else` did.
        dropped.update(b.strip() for a, b in itertools.pairwise(matcher.a) if a.strip() == "else:")
    kept = [range(first, first + size) for first, _, size in matcher.get_matching_blocks()]
    # Restyling adds no token but semicolons, so the others say which lines correspond.
    homes = iter(
        next((rows for rows in kept if line.rows[0] in rows and line.rows[-1] in rows), None)
        if matcher.a[line.rows[0]].strip() not in dropped
        else None
        for line in logical_lines(clean_old)
        for token in line.tokens
        if token.text != ";"
    )

    def home(line):
        own = {next(homes) for token in line.tokens if token.text != ";"}
        # Statements that share a line part if only some of them get indented.
        may_part = not is_exact and any(token.text == ";" for token in line.tokens[:-1])
        return own.pop() if len(own) == 1 and not may_part else None

    whole = "".join(normalised(new))
    for rows, group in itertools.groupby(logical_lines(old), home):
        lines = list(group)
        if any(token.text == ":" and not token.bracketed for token in lines[-1].tokens[:-1]):
            lines.pop()  # A one-line body has to move down if it gains a statement.
        if rows and lines:
            stretch = "".join(normalised(old[lines[0].start : lines[-1].end]))
            is_last = whole.endswith(stretch.rstrip("\r\n"))
            assert stretch in whole or is_last, f"changed outside the edits: {stretch!r}"
