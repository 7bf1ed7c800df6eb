import json

from ampmigrate.report import Context, render_report
from ampmigrate.results import Cell, Change, Finding, Result, SetupResult
from ampmigrate.sources import Tree

TREE = Tree.from_texts({"a.py": "", "sub/é.py": ""})


def render_json(result, cwd):
    return render_report("json", result, Context(cwd))


def result_for(paths):
    return Result(
        [Change(TREE.read(path), "new") for path in paths],
        [SetupResult(path, 3, "native") for path in paths],
        [Finding(path, 3, 5, "AMP901", "note", "Know this.") for path in paths],
    )


def test_fields_follow_the_contract():
    assert json.loads(render_json(result_for(TREE.files[1:]), TREE.root)) == {
        "version": 1,
        "changed": ["sub/é.py"],
        "setups": [{"path": "sub/é.py", "line": 3, "outcome": "native"}],
        "findings": [
            {
                "code": "AMP901",
                "path": "sub/é.py",
                "line": 3,
                "column": 5,
                "outcome": "note",
                "message": "Know this.",
            }
        ],
    }


def test_bytes_depend_on_neither_order_nor_locale():
    text = render_json(result_for(TREE.files), TREE.root)
    assert text == render_json(result_for(TREE.files[::-1]), TREE.root)
    assert text.isascii()


def test_paths_outside_the_working_directory_are_absolute():
    report = json.loads(render_json(result_for(TREE.files), TREE.root / "sub"))
    assert report["changed"] == [TREE.files[0].as_posix(), "é.py"]


def test_only_a_notebook_has_cell_fields():
    path, cell = TREE.root / "a.ipynb", Cell(4, 2)
    result = Result(
        setups=[SetupResult(path, 30, "native", cell)],
        findings=[Finding(path, 30, 5, "AMP901", "note", "Know this.", cell)],
    )
    report = json.loads(render_json(result, TREE.root))
    for entry in (*report["setups"], *report["findings"]):
        assert (entry["line"], entry["cell"], entry["cell_line"]) == (30, 4, 2)
