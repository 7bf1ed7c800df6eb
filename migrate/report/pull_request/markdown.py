"""A pull-request description: for each setup what changed, what differs, and what is left."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ... import codes
from ...results import Finding, Result, SetupResult
from ..context import Context
from ..display import clipped, count, listing
from ..totals import adds_compat, is_edit, setups_by_outcome, torch_needed
from .fitting import Entry, Rank, Section, fit
from .markup import code, prose
from .narration import Narrator
from .places import Places
from .verify_command import how_to_verify

# In the order of the description: what needs the reviewer most comes first.
_VERDICTS = {
    "manual": "still needs Apex",
    "shim": "runs on `ampmigrate.compat`",
    "native": "runs on `torch.amp`",
}
_VERDICT_IN_MESSAGE = re.compile(
    r" \((this setup|the setup at .*) (now runs on [^ ]+|was left as it is)\)$"
)
_MOST_SETUPS_UNFOLDED = 3
_PLACES_PER_ENTRY = 8
_LONGEST_MESSAGE = 600
_LONGEST_EXCERPT = 120


def render_markdown(result: Result, context: Context) -> str:
    title = "## Migrate from `apex.amp` to `torch.amp`"
    if not (result.setups or result.findings or result.changes or result.ignored):
        return f"{title}\n\nNo `apex.amp` code found.\n"
    places = Places(result, context)
    setups = sorted(result.setups, key=lambda each: (list(_VERDICTS).index(each.outcome), each))
    narrator, is_folded = Narrator(result, places), len(setups) > _MOST_SETUPS_UNFOLDED
    shared = _shared_differences(setups)
    heading = "### What behaves differently in several setups"
    sections = [Section(heading, [*_entries(shared, Rank.DIFFERENCE, places)])]
    sections += [_setup(setup, narrator, places, is_folded, shared) for setup in setups]
    sections += [_outside_setups(result, places), _files(result, places), _glossary(result)]
    return fit("\n\n".join([title, *_overview(result, context)]), sections)


def _shared_differences(setups: list[SetupResult]) -> set[Finding]:
    """Notes that hold for more than one setup are said once, above them all."""
    differences = [list(filter(_is_difference, setup.findings)) for setup in setups]
    counts = Counter(text for own in differences for text in set(map(_message, own)))
    return {each for own in differences for each in own if counts[_message(each)] > 1}


def _overview(result: Result, context: Context) -> Iterator[str]:
    files = count(len(result.changes), "file")
    changed = f"{files} changed" if context.written else f"{files} would change"
    preview = "" if context.written else " This is a preview: nothing was written."
    yield f"**{setups_by_outcome(result)}. {changed}.**{preview}"
    if facts := list(_facts(result, context)):
        yield "\n".join(f"- {fact}" for fact in facts)
    if result.setups:
        yield (
            "A setup is one `amp.initialize` with all that depends on it. The rewrite ran none of"
            " this code. Each `verify` command trains a few steps before and after, and compares"
            " them: run it at the top of the repository, with or without a GPU. The script must"
            " find its data, and get the flag that turns mixed precision on."
        )


def _facts(result: Result, context: Context) -> Iterator[str]:
    if manual := sum(finding.outcome == "manual" for finding in result.findings):
        yield f"**{count(manual, 'finding')} left to do by hand.** Keep Apex installed until then."
    if torch := torch_needed(result):
        yield f"The code now needs torch {torch} or later."
    if adds_compat(result):
        yield "It imports `ampmigrate.compat`: **add ampmigrate to the dependencies.**"
    outcomes = {setup.outcome for setup in result.setups}
    if "native" in outcomes and context.options.dtype != "float16":
        yield f"**Autocast computes in {context.options.dtype}**, where Apex used float16."
    elif outcomes - {"manual"}:
        yield "Autocast and Apex cast slightly different operations, so rounding will differ."
    if result.ignored:
        hidden = listing(sorted({finding.code for finding in result.ignored}))
        yield f"`select` or `ignore` hides {count(len(result.ignored), 'finding')}: {hidden}."


def _setup(
    setup: SetupResult, narrator: Narrator, places: Places, is_folded: bool, shared: set[Finding]
) -> Section:
    findings = [
        replace(each, message=_VERDICT_IN_MESSAGE.sub("", each.message))  # The heading has it.
        for each in setup.findings
        if each.code != codes.SETUP_MIGRATED.id
    ]
    # The finding of a setup on the shim is the obstacle to a native rewrite, and so is left to do.
    edits = [each for each in findings if setup.outcome == "native" and is_edit(each)]
    differences = list(filter(_is_difference, findings))
    left = [each for each in findings if each not in edits + differences]

    changes = [Entry(Rank.CHANGE, f"- {sentence}") for sentence in narrator.narrate(setup)]
    changes += _entries(edits, Rank.CHANGE, places)
    if setup.outcome == "native" and not changes:
        changes = [Entry(Rank.CHANGE, "- Apex's calls were removed, and nothing replaces them.")]
    differing = list(_entries(set(differences) - shared, Rank.DIFFERENCE, places))
    if above := sorted({each.code for each in differences if each in shared}):
        differing.append(Entry(Rank.ALL_CLEAR, f"- See {listing(above)} above."))
    parts: list[Entry | Section] = [
        Section("What changed" if is_folded else "**What changed**", [*changes], is_folded),
        Section("**What behaves differently**", [*differing]),
        Section("**What is left**", [*_tasks(left, places)]),
        *_all_clear(setup, bool(differences), bool(left)),
        Section("**Verify**", [Entry(Rank.VERIFY, how_to_verify(setup, places))]),
    ]
    place = places.of_old(setup.path, setup.line, setup.cell)
    return Section(f"### {place} {_VERDICTS[setup.outcome]}", parts)


def _all_clear(setup: SetupResult, differs: bool, has_tasks: bool) -> Iterator[Entry]:
    if setup.outcome == "manual":
        yield Entry(Rank.ALL_CLEAR, "A setup is migrated whole, so none of this one changed.\n")
        return
    absent = []
    if not differs:
        absent.append("No difference in behaviour is reported.")
    if setup.is_clear and not has_tasks:
        absent.append("Nothing of this setup is left to migrate by hand.")
    if absent:
        yield Entry(Rank.ALL_CLEAR, " ".join(absent) + "\n")


def _outside_setups(result: Result, places: Places) -> Section:
    of_setups = {finding for setup in result.setups for finding in setup.findings}
    findings = [each for each in result.findings if each not in of_setups]
    differences = filter(_is_difference, findings)
    left = [each for each in findings if not is_edit(each) and not _is_difference(each)]
    parts: list[Entry | Section] = [
        Section("**What changed**", [*_entries(filter(is_edit, findings), Rank.CHANGE, places)]),
        Section("**What behaves differently**", [*_entries(differences, Rank.DIFFERENCE, places)]),
        Section("**What is left**", [*_tasks(left, places)]),
    ]
    return Section("### Elsewhere in the project" if result.setups else "### In the project", parts)


def _files(result: Result, places: Places) -> Section:
    names = [Entry(Rank.FILE, f"- {places.file(path)}") for path in sorted(places.comparisons)]
    return Section(f"Files ({len(result.changes)})", [*names], folded=True)


def _glossary(result: Result) -> Section:
    used = sorted({finding.code for finding in result.findings} - {codes.SETUP_MIGRATED.id})
    texts = [f"- **{id}** {prose(codes.CODES[id].explanation)}" for id in used]
    return Section("What the codes mean", [Entry(Rank.GLOSSARY, t) for t in texts], folded=True)


def _tasks(findings: list[Finding], places: Places) -> Iterator[Entry]:
    """What blocks a migration comes first, with its line of source and the advice for it."""
    blocking = [each for each in findings if each.outcome != "note"]
    advised = set()
    for finding in sorted(blocking):
        where = places.of_old(finding.path, finding.line, finding.cell)
        lines = [f"- [ ] {where}: {_message(finding)}"]
        if excerpt := finding.excerpt.strip():
            lines.append(f"  - Source: {code(clipped(excerpt, _LONGEST_EXCERPT))}")
        if finding.code not in advised:
            advised.add(finding.code)
            lines.append(f"  - {prose(codes.CODES[finding.code].explanation)}")
        rank = Rank.MANUAL if finding.outcome == "manual" else Rank.DIFFERENCE
        yield Entry(rank, "\n".join(lines))
    notes = (each for each in findings if each.outcome == "note")
    yield from _entries(notes, Rank.FOLLOW_UP, places, bullet="- [ ]")


def _entries(
    findings: Iterable[Finding], rank: Rank, places: Places, bullet: str = "-"
) -> Iterator[Entry]:
    """Findings that say the same thing share an entry."""
    by_message: dict[str, dict[str, None]] = {}
    for finding in sorted(findings):
        where = places.of_old(finding.path, finding.line, finding.cell)
        by_message.setdefault(_message(finding), {})[where] = None
    for message, wheres in by_message.items():
        for start in range(0, len(wheres), _PLACES_PER_ENTRY):
            some = list(wheres)[start : start + _PLACES_PER_ENTRY]
            yield Entry(rank, f"{bullet} {', '.join(some)}: {message}")


def _message(finding: Finding) -> str:
    return f"{prose(clipped(finding.message, _LONGEST_MESSAGE))} ({finding.code})"


def _is_difference(finding: Finding) -> bool:
    """Other notes ask for a check or a clean-up."""
    is_about_behaviour = finding.code.startswith(
        ("AMP2", codes.SYNC_BN_PARAMETERS.id, codes.LOADS_ANY_OBJECT.id, codes.DEFAULT_CHANGED.id)
    )
    return finding.outcome == "note" and is_about_behaviour
