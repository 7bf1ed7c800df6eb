import pytest

from ampmigrate.sources import find_trees
from tests.support.projects import git, write_files

AMP_HANDLE = "class AmpHandle(object):\n    pass\n"


def touch(folder, *names):
    return write_files(folder, dict.fromkeys(names, ""))


def files(tree):
    return [path.relative_to(tree.root).as_posix() for path in tree.files]


def targets(tree):
    return [name for name in files(tree) if tree.is_target(tree.root / name)]


@pytest.mark.parametrize("marker", [".git/HEAD", ".git", "pyproject.toml", "setup.cfg"])
def test_whole_project_is_read_but_only_given_paths_are_targets(marker, tmp_path):
    touch(tmp_path, marker, "train.py", "tools/a.py", "tools_old/b.py")
    (tree,) = find_trees([tmp_path / "tools", tmp_path / "train.py"])
    assert tree.root == tmp_path
    assert files(tree) == ["tools/a.py", "tools_old/b.py", "train.py"]
    assert targets(tree) == ["tools/a.py", "train.py"]


ROOTS = {
    "git beats a nearer setup.py": ([".git/HEAD", "sub/setup.py", "sub/a.py"], "sub/a.py", "."),
    "nearest repository": ([".git/HEAD", "sub/.git", "sub/a.py"], "sub/a.py", "sub"),
    "plain folder": (["p/a.py"], "p", "p"),
    "plain file": (["p/a.py"], "p/a.py", "p"),
    "out of packages": (["p/k/__init__.py", "p/k/s/__init__.py"], "p/k/s", "p"),
    "stray __init__.py in a checkout": (["p/__init__.py", "p/README.md"], "p", "p"),
    "in a virtual environment": ([".git/HEAD", "e/pyvenv.cfg", "e/src/a.py"], "e/src", "e/src"),
    "installed package": (
        ["site-packages/k/__init__.py", "site-packages/k/s/__init__.py"],
        "site-packages/k/s/__init__.py",
        "site-packages/k",
    ),
}


@pytest.mark.parametrize(("names", "given", "root"), ROOTS.values(), ids=ROOTS)
def test_project_root(names, given, root, tmp_path):
    (tree,) = find_trees([touch(tmp_path, *names) / given])
    assert tree.root == tmp_path / root


def test_relative_paths_become_absolute(tmp_path, monkeypatch):
    monkeypatch.chdir(touch(tmp_path, "p/a.py", "q/b.py") / "q")
    assert find_trees(["../p", "../p/a.py"])[0].files == (tmp_path / "p/a.py",)


def test_missing_path_raises(tmp_path):
    with pytest.raises(FileNotFoundError):
        find_trees([tmp_path / "missing.py"])


def test_home_is_not_adopted(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    touch(tmp_path, ".git/HEAD", "work/a.py", "other/b.py", "loose.py", "beside.py")
    assert find_trees([tmp_path / "work/a.py"])[0].root == tmp_path / "work"
    assert files(find_trees([tmp_path / "loose.py"])[0]) == ["beside.py", "loose.py"]
    assert len(find_trees([tmp_path])[0].files) == 4


def test_separate_projects_get_separate_trees(tmp_path):
    touch(tmp_path, "p/a.py", "q/b.py")
    assert [files(tree) for tree in find_trees([tmp_path / "q", tmp_path / "p"])] == [
        ["a.py"],
        ["b.py"],
    ]


def test_path_under_a_given_folder_joins_its_tree(tmp_path):
    touch(tmp_path, "a.py", "sub/.git", "sub/b.py")
    (tree,) = find_trees([tmp_path, tmp_path / "sub/b.py"])
    assert targets(tree) == ["a.py", "sub/b.py"]


def test_ignored_paths_are_used_when_named(tmp_path):
    touch(tmp_path, ".git/HEAD", "a.py", "local.py", "runs/x/b.py", "script", "demo.ipynb")
    write_files(tmp_path, {".gitignore": "runs/\nlocal.py\n"})
    given = [".", "runs/x", "local.py", "script", "demo.ipynb"]
    project, ignored = find_trees(tmp_path / name for name in given)
    assert targets(project) == ["a.py", "demo.ipynb", "local.py", "script"]
    assert [path.name for path in project.other_files] == [".gitignore"]
    assert (ignored.root, targets(ignored)) == (tmp_path / "runs/x", ["b.py"])


def test_ignored_file_that_git_tracks_is_read(tmp_path):
    touch(tmp_path, "demo/shown.ipynb", "demo/scratch.ipynb", "shown.ipynb")
    write_files(tmp_path, {".gitignore": "*.ipynb\n"})
    git(tmp_path, "init")
    git(tmp_path, "add", "--force", "demo/shown.ipynb")
    (tree,) = find_trees([tmp_path])
    assert targets(tree) == ["demo/shown.ipynb"]


IGNORE_FILES = {
    "names and folders": {".gitignore": "# note\nb.py\ndeep/\n"},
    "anchored": {".gitignore": "/a.py\n/data/deep\n"},
    "negated": {".gitignore": "data/*\n!data/a.py\n"},
    "negated after double star": {".gitignore": "data/**\n!data/a.py\n"},
    "excluded parent wins": {".gitignore": "data/\n!data/a.py\n"},
    "allow list": {".gitignore": "*\n!*/\n!a.py\n"},
    "folder allowed, file still ignored": {".gitignore": "b.py\n!data/\n"},
    "nested overrides": {".gitignore": "a.py\n", "data/.gitignore": "!a.py\n/b.py\n"},
    "nested allows only a folder": {".gitignore": "b.py\n", "data/.gitignore": "!deep/\n"},
    "crlf and bom": {".gitignore": b"\xef\xbb\xbfa.py\r\ndeep/\r\n"},
    "malformed": {".gitignore": b"!\nx\\\n[z-a]\n\xff\nb.py\n"},
    "runs of stars": {".gitignore": "*" * 40 + " logs " + "*" * 40 + "\n***/deep/b***\n"},
    "info/exclude": {".git/info/exclude": "data\n"},
}


@pytest.mark.parametrize("ignore_files", IGNORE_FILES.values(), ids=IGNORE_FILES)
def test_ignores_what_git_ignores(ignore_files, tmp_path):
    git(tmp_path, "init")
    for folder in ("", "data", "data/deep"):
        touch(tmp_path / folder, "a.py", "b.py")
    write_files(tmp_path, ignore_files)
    listed = git(tmp_path, "ls-files", "--others", "--exclude-standard", "*.py").decode().split()
    assert sorted(files(find_trees([tmp_path])[0])) == sorted(listed)


FOREIGN = {
    "venv": {"any/pyvenv.cfg": "", "any/bin/x.py": ""},
    "old virtualenv": {"any/bin/activate_this.py": ""},
    "conda": {"any/conda-meta/history": "", "any/lib/x.py": ""},
    "site-packages": {"lib/site-packages/x.py": ""},
    "node_modules": {"node_modules/x.py": ""},
    "mercurial": {".hg/x.py": ""},
    "apex package": {"apex/amp/handle.py": AMP_HANDLE, "apex/parallel/x.py": ""},
    "renamed amp": {"mixed/handle.py": AMP_HANDLE, "mixed/frontend.py": ""},
    "apex checkout": {
        "vendor/setup.py": "setup(name='apex')",
        "vendor/apex/amp/handle.py": AMP_HANDLE,
        "vendor/examples/x.py": "",
    },
}


@pytest.mark.parametrize("foreign", FOREIGN.values(), ids=FOREIGN)
def test_other_peoples_code_is_skipped(foreign, tmp_path):
    write_files(tmp_path, {"train.py": "", **foreign})
    assert files(find_trees([tmp_path])[0]) == ["train.py"]


def test_a_name_alone_does_not_make_a_folder_foreign(tmp_path):
    names = ["apex/amp/handle.py", "apex/train.py", "env/maze.py", "venv/notes.py"]
    assert files(find_trees([touch(tmp_path, *names)])[0]) == names


def test_links_cause_no_loops_and_no_duplicates(tmp_path):
    touch(tmp_path, ".git/HEAD", "lib/real.py", "tools/a.py")
    (tmp_path / "tools/loop").symlink_to(tmp_path)
    (tmp_path / "tools/alias.py").symlink_to("../lib/real.py")
    (tmp_path / "tools/itself.py").symlink_to("itself.py")
    (tmp_path / "tools/broken.py").symlink_to("missing.py")
    (tree,) = find_trees([tmp_path / "tools"])
    assert files(tree) == targets(tree) == ["lib/real.py", "tools/a.py"]


def test_file_linked_into_two_projects_is_a_target_once(tmp_path):
    touch(tmp_path, "p/real.py", "q/b.py")
    (tmp_path / "q/alias.py").symlink_to("../p/real.py")
    first, second = find_trees([tmp_path / "p", tmp_path / "q"])
    assert (targets(first), targets(second)) == (["real.py"], ["b.py"])
    assert "alias.py" in files(second)
