"""Small random damage to bytes, to JSON values and to Python that still has to parse."""

import ast
import copy

from tests.fuzz.projects import parse

_AWKWARD = [b"\0", b"\r", b"\n", b"\r\n", b"\f", b"\t", b"\\", b"\\\n", b"\xef\xbb\xbf", b"\xff"]
_AWKWARD += [b"\xe2\x80\xa8", b"\xed\xa0\x80", b"\xc3\xa9", b"\x1b", b'"""', b"9" * 5000]
_AWKWARD += [bytes([byte]) for byte in b"\"'()[]{}#;:,.*/=%!`|<> "]
_VALUES = [None, True, 0, -1, 1.5, 1e999, "", "x", "\ud800", "\0", "..", [], [[]], [1], {}, ["a"]]


def damaged(data, rng, words=()):
    for _ in range(rng.choice([1, 1, 2, 4, 8])):
        at = rng.randrange(len(data) + 1)
        if rng.random() < 0.4:
            at = data.rfind(b"\n", 0, at) + 1
        end = at + rng.choice([1, 1, 3, 10, 60])
        piece = rng.choice(words if words and rng.random() < 0.6 else _AWKWARD)
        data = rng.choice(
            [
                *[data[:at] + piece + data[at:]] * 4,
                data[:at] + piece + data[end:],
                data[:at] + data[end:],
                data[:at] + data[at:end] * rng.choice([2, 300]) + data[end:],
                data[:at] + piece * rng.choice([2, 300]) + data[at:] if len(piece) < 99 else data,
                data[:at] if rng.random() < 0.3 else data,
            ]
        )
    return data


def with_other_value(value, rng, extra=()):
    """A JSON value with one part replaced or dropped."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice([*_VALUES, *extra])
    value = copy.copy(value)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if rng.random() < 0.15:
        del value[key]
    else:
        value[key] = with_other_value(value[key], rng, extra)
    return value


_WRAPPERS = [
    "if flag: BODY",
    "if flag: pass\nelse: BODY",
    "if flag: pass\nelif other: BODY",
    "for item in items: BODY",
    "while flag: pass\nelse: BODY",
    "with context() as entered: BODY",
    "try: BODY\nexcept Exception: pass",
    "try: pass\nfinally: BODY",
    "def inner(): BODY",
    "async def inner(): BODY",
    "class Inner: BODY",
    "match flag:\n case 1: BODY",
]
_EXPRESSIONS = ["None", "[]", "()", "{}", "X, X", "[X]", "X if a else X", "lambda: X", "(y := X)"]
_EXPRESSIONS += ["f(*X, **X)", "X[0]", "X.y", "X()", "not X", "f'{X}'", "[X for y in X]", "amp"]


def mutated_program(source, donor, rng):
    """Statements and expressions dropped, repeated, nested, or taken from `donor`."""
    tree, others = parse(source), list(ast.walk(parse(donor)))
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        mutate = rng.choice([_mutate_statement, _mutate_expression])
        mutate(tree, rng.choice([others, list(ast.walk(tree))]), rng)
    try:
        text = ast.unparse(ast.fix_missing_locations(tree))
        parse(text)
    except (SyntaxError, ValueError):  # such as a call that became the target of an assignment
        return mutated_program(source, donor, rng)
    return text.encode(errors="replace") + b"\n"


def _slots(tree, kind):
    """Each child of that kind, as a container and a key. The parts of Apex's calls count more."""
    found = []
    for node in ast.walk(tree):
        near = isinstance(node, ast.Call) and _receiver(node) == "amp"
        for field, value in ast.iter_fields(node):
            is_list = isinstance(value, list)
            for key, child in enumerate(value) if is_list else [(field, value)]:
                if isinstance(child, kind):
                    found += [(value if is_list else vars(node), key)] * (8 if near else 1)
    return found


def _receiver(call):
    return getattr(getattr(call.func, "value", None), "id", "")


def _mutate_statement(tree, others, rng):
    donors = [node for node in others if isinstance(node, ast.stmt)]
    if not (slots := _slots(tree, ast.stmt)) or not donors:
        return
    block, index = rng.choice(slots)
    run = block[index : index + rng.choice([1, 1, 2, 4])]
    wrapper = parse(rng.choice(_WRAPPERS))
    for holder, key in _slots(wrapper, ast.Expr):
        holder[key : key + 1] = run
    taken = copy.deepcopy(rng.choice(donors))
    choices = [[ast.Pass()], run + copy.deepcopy(run), run[::-1], wrapper.body, [taken, *run]]
    block[index : index + len(run)] = rng.choice(choices)


def _mutate_expression(tree, others, rng):
    donors = [node for node in others if isinstance(node, ast.expr)]
    if not (slots := _slots(tree, ast.expr)) or not donors:
        return
    holder, key = rng.choice(slots)
    template = parse(rng.choice(_EXPRESSIONS)).body[0]
    for inner, name in _slots(template, ast.Name):
        if inner[name].id == "X":
            inner[name] = copy.deepcopy(holder[key])
    if isinstance(holder, list) and len(holder) > 1 and rng.random() < 0.2:
        del holder[key]
    else:
        holder[key] = rng.choice([template.value, copy.deepcopy(rng.choice(donors))])
