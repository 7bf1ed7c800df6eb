import pytest

from tests.support.programs import IN_TWO_FILES, TRAIN
from tests.support.projects import ampmigrate, rewrite, snapshot, write_files


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    return write_files(tmp_path, {"train.py": TRAIN, "old/deep/train.py": TRAIN})


def configure(folder, text):
    write_files(folder, {"pyproject.toml": f"[tool.ampmigrate]\n{text}\n"})


def codes(*flags):
    return sorted({each["code"] for each in rewrite("--check", *flags, ".")["findings"]})


def test_the_file_gives_defaults_and_flags_override_them(project):
    configure(project, 'device = "cpu"\ndtype = "bfloat16"')
    rewrite("--dtype=float16", "old")
    rewritten = (project / "old/deep/train.py").read_text()
    assert 'torch.autocast("cpu", dtype=torch.float16)' in rewritten


def test_the_nearest_table_counts_up_to_the_top_of_the_repository(project):
    configure(project, 'strategy = "shim"')
    write_files(project, {"old/deep/pyproject.toml": "[tool.other\n"})
    assert rewrite("--check", "old/deep")["setups"][0]["outcome"] == "shim"
    (project / "old/.git").mkdir()
    assert rewrite("--check", "old/deep")["setups"][0]["outcome"] == "native"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('devise = "cpu"', "has no key 'devise'. Did you mean 'device'?"),
        ("zzz = 1", "The keys are device, dtype, strategy"),
        ('dtype = "float61"', "Did you mean 'float16'?"),
        ("device = [1]", "`device` must be one of cuda, cpu, auto, not [1]"),
        ('extensions = "yes"', "`extensions` must be true or false"),
        ('exclude = "old"', "`exclude` must be a list of strings"),
        ('exclude = ["a\\\\"]', "malformed pattern"),
        ('ignore = ["AMP3055"]', "No code 'AMP3055'. Did you mean 'AMP305'?"),
        ("device = ", "not valid TOML"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file_and_nothing_changes(project, text, message):
    configure(project, text)
    before = snapshot(project)
    done = ampmigrate("rewrite", ".")
    assert done.exit_code == 2
    assert f"{project / 'pyproject.toml'}: " in done.stderr and message in done.stderr
    assert snapshot(project) == before


@pytest.mark.parametrize(
    "pattern", ["old", "old/", "./old", "deep", "old/**/*.py", "x.py,old", None]
)
def test_excluded_files_are_neither_changed_nor_reported(project, pattern):
    report = rewrite("--exclude", pattern or project / "old", ".", "old/deep/train.py")
    assert report["changed"] == ["train.py"]
    assert {each["path"] for each in report["setups"] + report["findings"]} == {"train.py"}
    assert (project / "old/deep/train.py").read_text() == TRAIN


def test_patterns_of_the_file_and_the_flag_add_up_from_any_folder(project, monkeypatch):
    configure(project, 'exclude = ["old/deep"]')
    monkeypatch.chdir(project.parent)
    assert len(rewrite("--check", project)["changed"]) == 1
    assert rewrite("--check", "--exclude=/train.py", project)["changed"] == []


def test_a_setup_that_needs_an_excluded_file_is_left_whole(tmp_path):
    before = snapshot(write_files(tmp_path, IN_TWO_FILES))
    report = rewrite("--exclude=loop.py", tmp_path)
    assert [setup["outcome"] for setup in report["setups"]] == ["manual"]
    assert snapshot(tmp_path) == before


def test_select_and_ignore_choose_what_is_reported(project):
    write_files(project, {"requirements.txt": "apex\n"})
    assert codes() == ["AMP001", "AMP201", "AMP305"]
    assert codes("--select=amp2,installs-apex") == ["AMP201", "AMP305"]
    assert codes("--ignore=AMP2", "--ignore=AMP001") == ["AMP305"]
    configure(project, 'select = ["AMP0", "AMP3"]\nignore = ["AMP305"]')
    assert codes() == ["AMP001"]
    assert codes("--select=AMP305") == ["AMP305"]
    assert len(rewrite("--ignore=AMP", ".")["changed"]) == 2


def test_an_ignored_manual_finding_does_not_fail_the_run(tmp_path):
    write_files(tmp_path, {"prune.py": "from apex.contrib.sparsity import ASP\nASP()\n"})
    (finding,) = rewrite(tmp_path)["findings"]
    assert ampmigrate("rewrite", tmp_path).exit_code == 1
    assert ampmigrate("rewrite", "--ignore", finding["code"], tmp_path).exit_code == 0
    assert ampmigrate("rewrite", "--ignore", "E501", tmp_path).exit_code == 2
