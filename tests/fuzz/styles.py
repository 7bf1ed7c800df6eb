"""The ways in which people save a file. None changes its syntax tree."""

import itertools
import re

from tests.fuzz.logical_lines import logical_lines

_COMPOUND = {"if", "elif", "else", "for", "while", "with", "try", "except", "finally", "def"}
_COMPOUND |= {"class", "async", "match", "case", "@"}
_COMMENTS = [
    "# it's (x: [",
    '# """ else: if y; @z',
    "# ends in \\",
    "#",
    "## a, b) \f\v\x1c c",
    "# {letters}",
]


def _spliced(text, splices):
    for start, end, new in sorted(splices, reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _some(rng, items):
    share = rng.choice([0.2, 0.5, 1])
    return [item for item in items if rng.random() < share]


def _is_simple(line):
    return line.tokens[0].text not in _COMPOUND


def _joined(text, first, second, glue):
    """The splice that makes one line of two, unless a comment is in between."""
    start, end = first.tokens[-1].end, second.tokens[0].start
    return [] if "#" in text[start:end] else [(start, end, glue)]


def _gaps(text, bracketed):
    return [
        (left.end, right.start)
        for line in logical_lines(text)
        for left, right in itertools.pairwise(line.tokens)
        if left.bracketed == bracketed and not text[left.end : right.start].strip(" ")
    ]


def semicolons(text, rng):
    lines = logical_lines(text)
    splices = [
        splice
        for first, second in _some(rng, itertools.pairwise(lines))
        if _is_simple(first) and _is_simple(second) and first.depth == second.depth
        for splice in _joined(text, first, second, rng.choice(["; ", ";", " ; "]))
    ]
    text = _spliced(text, splices)
    ends = [line.tokens[-1].end for line in logical_lines(text) if _is_simple(line)]
    return _spliced(text, [(end, end, ";") for end in ends if rng.random() < 0.2])


def one_line_bodies(text, rng):
    lines = logical_lines(text)
    depths = [line.depth for line in lines[2:]] + [0]
    splices = [
        splice
        for (header, body), after in _some(
            rng, zip(itertools.pairwise(lines), depths, strict=False)
        )
        if header.opens_block and _is_simple(body) and after < body.depth
        for splice in _joined(text, header, body, rng.choice([" ", " ", ""]))
    ]
    return _spliced(text, splices)


def backslashes(text, rng):
    gaps = _some(rng, _some(rng, _gaps(text, bracketed=False)))
    return _spliced(text, [(*gap, " \\\n" + " " * rng.choice([0, 2, 4, 8, 12])) for gap in gaps])


def broken_brackets(text, rng):
    gaps = _some(rng, _some(rng, _gaps(text, bracketed=True)))
    ends = ["\n", "\n", "\n\n", "  # a, b) ':\n"]
    return _spliced(text, [(*gap, rng.choice(ends) + " " * rng.choice([0, 4, 9])) for gap in gaps])


def loose_spacing(text, rng):
    gaps = _gaps(text, bracketed=False) + _gaps(text, bracketed=True)
    ends = [(line.tokens[-1].end,) * 2 for line in logical_lines(text)]
    return _spliced(
        text, [(*gap, rng.choice([" ", "  ", "\t"])) for gap in _some(rng, gaps + ends)]
    )


def odd_comments(text, rng):
    splices = []
    for line in _some(rng, logical_lines(text)):
        comment, end = rng.choice(_COMMENTS), line.tokens[-1].end
        if rng.random() < 0.5:
            splices.append(
                (line.start, line.start, f"{' ' * rng.choice([0, 4, 7, 16])}{comment}\n")
            )
        elif "#" not in text[end : line.end]:
            splices.append((end, end, "  " + comment))
    return _spliced(text, splices)


def _indented(text, unit_of_next_block):
    splices, indents = [], [""]
    for line in logical_lines(text):
        if line.depth == len(indents):
            indents.append(indents[-1] + unit_of_next_block())
        del indents[line.depth + 1 :]
        splices.append((line.start, line.tokens[0].start, indents[-1]))
    return _spliced(text, splices)


def tabs(text, rng):
    return _indented(text, lambda: "\t")


def two_spaces(text, rng):
    return _indented(text, lambda: "  ")


def uneven_indents(text, rng):
    return _indented(text, lambda: " " * rng.choice([1, 2, 3, 4, 8]))


def form_feeds(text, rng):
    starts = [line.start for line in _some(rng, _some(rng, logical_lines(text)))]
    return _spliced(text, [(start, start, rng.choice(["\f\n", "\f"])) for start in starts])


def no_final_newline(text, rng):
    return text.rstrip("\n")


def crlf(text, rng):
    return text.replace("\n", "\r\n")


def cr(text, rng):
    return re.sub(r"\r?\n", "\r", text)


def mixed_line_ends(text, rng):
    # A CR before the LF of an empty line would make one line of two.
    return re.sub(
        r"(?:\r\n|\r|\n)(?=([\r\n]?))",
        lambda end: rng.choice(["\n", "\r\n"] if end[1] else ["\n", "\r\n", "\r"]),
        text,
    )


LAYOUTS = [
    semicolons,
    one_line_bodies,
    backslashes,
    broken_brackets,
    loose_spacing,
    odd_comments,
    tabs,
    two_spaces,
    uneven_indents,
    form_feeds,
    no_final_newline,
    crlf,
    cr,
    mixed_line_ends,
]
"""In the order in which they can be combined."""


def with_long_strings(text, rng):
    """Adds statements whose value would change if their lines were indented."""
    strings = [
        '"""a\n    b # c\nelse:\n\n        \'d\n"""',
        "'a\\\n    b'",
        "r'''\n\t\\'''\n            x'''",
        'f"""{1}\n        y"""',
    ]
    lines = _some(rng, [line for line in logical_lines(text) if line.depth and _is_simple(line)])
    return _spliced(
        text,
        [
            (line.end, line.end, f"{text[line.start : line.tokens[0].start]}note = {string}\n")
            for line, string in zip(lines, rng.choices(strings, k=len(lines)), strict=True)
            if line.tokens[0].text not in ("return", "raise", "from", "import")
        ],
    )


def with_suffix(text, names, suffix):
    tokens = [token for line in logical_lines(text) for token in line.tokens]
    return _spliced(text, [(each.end, each.end, suffix) for each in tokens if each.text in names])
