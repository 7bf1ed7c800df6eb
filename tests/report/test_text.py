import pytest

from ampmigrate.engine.locations import placed
from ampmigrate.report import Context, render_report
from ampmigrate.results import Cell, Change, Finding, Result, SetupResult
from ampmigrate.sources import Tree


def render_text(result, tree, written):
    return render_report("text", placed(result, tree), Context(tree.root, written=written))


def report_on(text, line, column, message="Do this.", name="a.py"):
    tree = Tree.from_texts({name: text})
    result = Result(findings=[Finding(tree.files[0], line, column, "AMP901", "note", message)])
    return render_text(result, tree, written=True)


def test_findings_then_a_summary():
    tree = Tree.from_texts({"a.py": "if x:\n    m = amp.initialize(m)\n", "b.py": "old\n"})
    a, b = tree.files
    result = Result(
        [Change(tree.read(b), "from ampmigrate.compat import float_function\n")],
        [SetupResult(a, 2, "manual"), SetupResult(b, 1, "native")],
        [Finding(a, 2, 9, "AMP901", "manual", "Do this.")],
    )
    assert render_text(result, tree, written=True).splitlines() == [
        "a.py:2:9: AMP901 [manual] Do this.",
        "     2 | m = amp.initialize(m)",
        "       |     ^",
        "",
        "Rewrote b.py",
        "2 setups: 1 native, 1 manual. 1 file changed.",
        "The rewritten code needs torch 2.4 or later.",
        "The rewritten code imports ampmigrate.compat: "
        "add ampmigrate to your project's dependencies.",
        "1 finding left to do by hand. For details on a code: ampmigrate explain AMP901",
    ]


def test_dry_run_does_not_claim_to_have_written():
    tree = Tree.from_texts({"a.py": "old\n"})
    result = Result([Change(tree.read(tree.files[0]), "new\n")])
    text = render_text(result, tree, written=False)
    assert text == "Would rewrite a.py\n0 setups. 1 file would change.\n"


@pytest.mark.parametrize(
    ("text", "line", "column", "excerpt", "indent"),
    [
        pytest.param("\x0c\na\rb\r\nhere\n", 4, 1, "here", 0, id="lines as Python counts them"),
        pytest.param("\tx =\there\n", 1, 6, "x = here", 4, id="tabs"),
        pytest.param("模型 = here\n", 1, 6, "模型 = here", 7, id="wide characters"),
        pytest.param("x" * 999 + "here", 1, 1000, "..." + "x" * 80 + "here", 83, id="long line"),
    ],
)
def test_caret_points_at_the_column(text, line, column, excerpt, indent):
    shown = [row[9:] for row in report_on(text, line, column).splitlines()[1:3]]
    assert shown == [excerpt, " " * indent + "^"]


@pytest.mark.parametrize("content", [b"\xff", b""], ids=["undecodable", "past the end"])
def test_finding_without_a_line_to_show(content):
    assert report_on(content, 2, 1).startswith("a.py:2:1: AMP901 [note] Do this.\n\n")


def test_a_notebook_names_the_cell_and_counts_lines_in_it():
    root = Tree.from_texts({}).root
    finding = Finding(root / "a.ipynb", 30, 9, "AMP901", "note", "Do.", Cell(4, 2), "x = here", 5)
    assert render_report("text", Result(findings=[finding]), Context(root)).splitlines()[:3] == [
        "a.ipynb:30:9: cell 4: AMP901 [note] Do.",
        "     2 | x = here",
        "       |     ^",
    ]


def test_control_characters_are_escaped():
    text = report_on("x = '\x1b[2J\u202e'\n", 1, 1, message="bell\x07\n", name="\x9b\udcff.py")
    assert text.splitlines()[:2] == [
        r"\x9b\udcff.py:1:1: AMP901 [note] bell\x07\n",
        r"     1 | x = '\x1b[2J\u202e'",
    ]


def test_a_note_is_said_once_with_all_its_places():
    tree = Tree.from_texts({"a.py": "one\n", "b.py": "two\n"})
    kinds = [("AMP201", "note"), ("AMP901", "manual")]
    findings = [Finding(path, 1, 1, *kind, "Look.") for path in tree.files for kind in kinds]
    text = render_text(Result(findings=findings), tree, written=True)
    assert (text.count("[note]"), text.count("[manual]")) == (1, 2)
    assert "    also at b.py:1:1\n" in text


def test_many_removed_imports_are_counted():
    tree = Tree.from_texts({"a.py": "x\n" * 3, "b.py": "x\n" * 3})
    places = [(path, line) for path in tree.files for line in (1, 2, 3)]
    findings = [Finding(*place, 1, "AMP004", "native", "Gone.") for place in places]
    text = render_text(Result(findings=findings), tree, written=True)
    assert text.count("AMP004") == 1
    assert "    also at 5 more places in 2 files\n" in text
