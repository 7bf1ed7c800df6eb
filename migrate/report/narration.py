"""Says what the rewrite of a setup did and why, from the lines that really changed."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .. import codes
from ..results import Result, SetupResult
from .comparison import NewLine
from .display import clipped, listing
from .markup import code
from .places import Places
from .totals import COMPAT_IMPORT, is_edit

_MOST_PLACES = 6
_LONGEST_QUOTE = 120
_BRACKETS = r"\((?:[^()]|\([^()]*\))*\)"
_RECEIVER = r"\b[\w.]+(?:\[\w+\])?"


@dataclass(frozen=True)
class _Kind:
    """A line is of this kind if it gained a match of `pattern`, or with `lost`, lost one."""

    title: str
    pattern: str
    what: str
    """`{}` stands for the matches and their places."""
    why: str
    lost: bool = False

    def found_in(self, line: NewLine) -> str | None:
        new, old = (re.findall(self.pattern, text) for text in (line.text, line.old_text))
        more, fewer = (old, new) if self.lost else (new, old)
        return more[-1] if len(more) > len(fewer) else None


_KINDS = (
    _Kind(
        "Scaler",
        r"^(?:[^=]+= *)?[^=]*\bGradScaler\(.*",
        "{}",
        "It holds the loss scale, which `amp.initialize` kept in global state.",
    ),
    _Kind(
        "Autocast",
        rf"\btorch\.autocast(?![^:]*enabled=False){_BRACKETS}",
        "{}",
        "Apex cast the whole process; autocast casts only what runs inside it.",
    ),
    _Kind(
        "Kept in fp32",
        rf"\btorch\.autocast(?=[^:]*enabled=False){_BRACKETS}",
        "{}",
        "Autocast would otherwise lower this code's precision.",
    ),
    _Kind(
        "Backward pass",
        rf"{_RECEIVER}\.scale{_BRACKETS}",
        "{}",
        "As under `scale_loss`, scaling keeps small gradients from vanishing.",
    ),
    _Kind(
        "Unscale",
        rf"{_RECEIVER}\.unscale_{_BRACKETS}",
        "{}",
        "The code that follows needs true gradients. Apex unscaled them after each backward pass.",
    ),
    _Kind(
        "Current scale",
        rf"{_RECEIVER}\.get_scale\(\)",
        "{}",
        "The code there needs the loss scale, or works on gradients that are still scaled.",
    ),
    _Kind(
        "Parameters",
        r"\bmaster_params\b",
        "the parameters themselves replace {}",
        "The weights are fp32, so there are no master copies.",
        lost=True,
    ),
    _Kind(
        "Optimizer step",
        rf"{_RECEIVER}\.step(?!\(\)){_BRACKETS}",
        "{}",
        "It skips a step whose gradients overflowed, and `update()` then adjusts the scale.",
    ),
    _Kind(
        "Guard",
        r"\bp\.grad is not None",
        "a test for {}",
        "There may be no gradients here, and then the scaler would raise an error.",
    ),
    _Kind(
        "Saved state",
        # Not where a state is read to be edited and loaded again.
        r"^(?!\w+ = [\w.]+\.state_dict\(\)$|.*\.load_state_dict\().*?"
        r"([\w.]*scaler\w*\.state_dict\(\))",
        "checkpoints hold {}",
        "It takes the place of Apex's entry, so that a resumed run keeps its scale.",
    ),
    _Kind(
        "Old checkpoints",
        r"\bloss_scaler0(?=['\"] in )",
        "loading converts Apex's entry {}",
        "They still resume, without Apex.",
    ),
    _Kind(
        "Cast to fp32",
        r"\.float\(\)",
        "{}",
        "Results of autocast can be in half precision, and this code got fp32 under Apex.",
    ),
)


def narrate(setup: SetupResult, result: Result, places: Places) -> Iterator[str]:
    """Sentences in Markdown. Edits that have a finding of their own are left to it."""
    if setup.outcome == "shim":
        yield from _shim_imports(setup, places)
    if setup.outcome != "native":
        return
    lines = list(_own_lines(setup, result, places))
    for kind in _KINDS:
        found = [(match, path, line) for path, line in lines if (match := kind.found_in(line))]
        if found:
            yield f"**{kind.title}:** {kind.what.format(_quoted(found, places))}. {kind.why}"
    signatures = [
        f"{code(name)} takes {listing(list(map(code, added)))} ({places.of_new(path, line)})"
        for path in setup.files
        if path in places.comparisons
        for line, name, added in places.comparisons[path].new_parameters()
        if (path, line) in lines
    ]
    if signatures:
        yield (
            f"**Signatures:** {_some(signatures)}. What Apex kept global is now passed along;"
            " check any callers outside this project."
        )


def _own_lines(
    setup: SetupResult, result: Result, places: Places
) -> Iterator[tuple[Path, NewLine]]:
    explained = {
        (each.path, each.line)
        for each in result.findings
        if is_edit(each) and each.code != codes.SETUP_MIGRATED.id
    }
    for path in sorted({path for path, _ in setup.edited_lines} & set(places.comparisons)):
        comparison = places.comparisons[path]
        edits = [(n, each) for each in result.setups for at, n in each.edited_lines if at == path]
        for line in comparison.new_lines:
            on_disk = comparison.change.source.place(line.old_number, 1).line
            is_cast = ".float()" in line.text or "enabled=False" in line.text
            distances = [(abs(number - line.old_number), each) for number, each in edits]
            nearest = min(distance for distance, _ in distances)
            if (nearest, setup) in distances and not (is_cast and (path, on_disk) in explained):
                yield path, line


def _shim_imports(setup: SetupResult, places: Places) -> Iterator[str]:
    imports = [
        (line.text, path, line)
        for path in setup.files
        if path in places.comparisons
        for line in places.comparisons[path].new_lines
        if COMPAT_IMPORT.search(line.text)
    ]
    if imports:
        yield (
            f"**Imports:** {_quoted(imports, places)}. The calls stay as they are: that package"
            " provides Apex's API on top of `torch.amp`."
        )


def _quoted(found: list[tuple[str, Path, NewLine]], places: Places) -> str:
    by_quote: dict[str, dict[str | None, list[str]]] = {}
    for quote, path, line in found:
        by_function = by_quote.setdefault(clipped(quote, _LONGEST_QUOTE), {})
        function = places.comparisons[path].function_at(line.number)
        by_function.setdefault(function, []).append(places.of_new(path, line))
    quotes = [
        f"{code(quote)} {_some([_where(*each) for each in by_function.items()])}"
        for quote, by_function in by_quote.items()
    ]
    more = [f"and {len(quotes) - _MOST_PLACES} more"] * (len(quotes) > _MOST_PLACES)
    return "; ".join(quotes[:_MOST_PLACES] + more)


def _where(function: str | None, lines: list[str]) -> str:
    return f"in {code(function)} ({_some(lines)})" if function else f"at {_some(lines)}"


def _some(items: list[str]) -> str:
    items = list(dict.fromkeys(items))
    more = [f"{len(items) - _MOST_PLACES} more"] * (len(items) > _MOST_PLACES)
    return listing(items[:_MOST_PLACES] + more)
