import pytest

from ampmigrate.report import patch_base, render_diff, style_diff
from ampmigrate.results import Change
from ampmigrate.sources import find_trees
from tests.support.projects import ampmigrate, git, rewrite, snapshot, write_files
from tests.support.reports import notebook

CONTENTS = {
    "lf": b"a\nold\nb\n",
    "crlf": b"a\r\nold\r\nb\r\n",
    "cr": b"a\rold\rb\r",
    "mixed line ends": b"a\r\nold\nb\rc\n",
    "bom": b"\xef\xbb\xbfold\n",
    "latin-1": b"# coding: latin-1\nold = '\xe9'\n",
    "no final newline": b"a\nold",
    "no final newline in context": b"old\nb",
    "form feed": "a\x0cb\n'\u2028'\nold\n".encode(),
    "two hunks": b"old\n" + b"x\n" * 20 + b"old\n",
}
NAMES = ["my scripts/a b.py", "模型/é.py", 'say "hi".py', "back\\slash.py", "tab\tand\nbreak.py"]


def renaming(folder):
    (tree,) = find_trees([folder])
    sources = map(tree.read, tree.files)
    return [Change(source, source.text.replace("old", "new")) for source in sources]


def assert_applies(folder, files):
    write_files(folder, files)
    git(folder, "apply", stdin=render_diff(renaming(folder), folder))
    assert snapshot(folder) == {name: old.replace(b"old", b"new") for name, old in files.items()}


@pytest.mark.parametrize("content", CONTENTS.values(), ids=CONTENTS)
def test_git_applies_any_content(content, tmp_path):
    assert_applies(tmp_path, {"a.py": content, "b.py": content})


@pytest.mark.parametrize("name", NAMES)
def test_git_applies_any_name(name, tmp_path):
    assert_applies(tmp_path, {name: b"old\n"})


def test_git_applies_it_in_a_subfolder_and_keeps_the_mode(tmp_path):
    git(tmp_path, "init")
    script = write_files(tmp_path, {"tools/a.py": ""}) / "tools/a.py"
    script.chmod(0o755)
    assert_applies(tmp_path / "tools", {"a.py": b"old\n"})
    assert script.stat().st_mode & 0o100


def test_paths_start_at_the_project_when_it_is_outside_the_working_directory(tmp_path):
    project = write_files(tmp_path / "project", {"tools/a.py": "old\n"})
    changes, roots = renaming(project), [project, tmp_path / "unchanged"]
    assert patch_base(changes, tmp_path, roots) == tmp_path
    assert patch_base(changes, tmp_path / "elsewhere", roots) == project


def test_terminal_form_escapes_control_characters():
    patch = b"-a\r\n+\x1b[2J\xe9\n"
    assert style_diff(patch, colour=False) == "-a\n+\\x1b[2J\\xe9\n"
    assert style_diff(patch, colour=True).startswith("\x1b[31m-a")


@pytest.mark.parametrize("layout", [{}, {"indent": None}], ids=["indented", "one line"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_git_applies_a_notebook(layout, line_end, repository):
    files = {"a.ipynb": notebook(**layout).replace("\n", line_end)}
    patch = ampmigrate("rewrite", "--diff", write_files(repository, files)).stdout_bytes
    git(repository, "apply", stdin=patch)
    patched = snapshot(repository)
    assert rewrite(write_files(repository, files))["changed"] == ["a.ipynb"]
    assert patched == snapshot(repository)
