"""What people expect of a command: pipes, completion and a progress bar."""

import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from ampmigrate import engine, rewrite_source, rewrite_tree
from ampmigrate.cli import main
from ampmigrate.options import Options
from ampmigrate.sources import find_trees
from tests.support.programs import IN_TWO_FILES, TRAIN
from tests.support.projects import ampmigrate, snapshot, write_files

COMMAND = [sys.executable, "-m", "ampmigrate"]


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def piped(content, *flags):
    return CliRunner().invoke(main, ["rewrite", *flags, "-"], content, catch_exceptions=False)


def test_stdin_goes_to_stdout_in_its_own_encoding_and_line_ends(tmp_path):
    source = f"# coding: latin-1\n# café\n{TRAIN}".replace("\n", "\r\n")
    done = piped(source.encode("latin-1"))
    assert done.exit_code == 0
    assert done.stdout_bytes == rewrite_source(source).source.encode("latin-1")
    assert b"caf\xe9\r\n" in done.stdout_bytes and b"GradScaler" in done.stdout_bytes
    assert "-:8:20: AMP001" in done.stderr
    assert snapshot(tmp_path) == {}


@pytest.mark.parametrize(("content", "status"), [(b"", 0), (b"x = 1", 0), (b"import apex(\xff", 1)])
def test_stdin_that_does_not_change_comes_back_whole(content, status):
    done = piped(content)
    assert (done.exit_code, done.stdout_bytes) == (status, content)


def test_stdin_with_check_and_diff():
    done = piped(TRAIN, "--check", "--format=json", "--stdin-filename=new/fit.py")
    assert (done.exit_code, json.loads(done.stdout)["changed"]) == (1, ["new/fit.py"])
    assert "\n-from apex import amp\n" in piped(TRAIN, "--diff").stdout
    assert ampmigrate("rewrite", "-", ".").exit_code == 2


def test_stdin_that_is_part_of_a_project_is_not_half_migrated(tmp_path):
    write_files(tmp_path, IN_TWO_FILES)
    done = piped(IN_TWO_FILES["main.py"], "--stdin-filename=main.py")
    assert (done.exit_code, done.stdout) == (1, IN_TWO_FILES["main.py"])
    assert "loop.py" in done.stderr


@pytest.mark.parametrize(("flags", "status"), [(["--diff"], 0), (["--check"], 1)])
def test_a_closed_pipe_is_no_error(tmp_path, flags, status):
    write_files(tmp_path, {"train.py": TRAIN})
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as pipe:
        done = subprocess.run(
            [*COMMAND, "rewrite", *flags, "."], stdout=pipe, stderr=subprocess.PIPE
        )
    assert done.returncode == status
    assert b"Broken pipe" not in done.stderr and b"Traceback" not in done.stderr


@pytest.mark.parametrize(
    ("words", "expected"),
    [("rewr", "rewrite"), ("rewrite --strategy sh", "shim"), ("explain AMP305", "AMP305")],
)
def test_bash_completes_with_the_printed_script(words, expected):
    script = ampmigrate("completion", "bash").stdout
    script += f"""
    COMP_WORDS=(ampmigrate {words}); COMP_CWORD={len(words.split())}
    _ampmigrate_completion {os.path.dirname(sys.executable)}/ampmigrate; echo "${{COMPREPLY[@]}}"
    """
    assert subprocess.check_output(["bash", "-c", script], text=True).split() == [expected]


def test_a_run_shows_a_bar_at_a_terminal_only_and_erases_it(tmp_path):
    write_files(tmp_path, {"train.py": TRAIN})
    script = "from ampmigrate.cli import main; main()"
    command, env = [sys.executable, "-c", script, "rewrite", "--check", "."], {"TERM": "xterm"}
    assert subprocess.run(command, capture_output=True, env=env).stderr == b""
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as shown, open(terminal, "wb") as stderr:
        subprocess.run(command, stdout=subprocess.DEVNULL, stderr=stderr, env=env)
        *frames, rest = shown.read(65536).decode().split("\r")
    assert "100%" in frames[-1] and any(" 60%" in frame for frame in frames)
    assert rest == "\n\x1b[A\x1b[2K"


def test_separate_projects_give_the_same_result_side_by_side(tmp_path):
    files = {f"{name}/{file}": text for name in "abcd" for file, text in IN_TWO_FILES.items()}
    write_files(tmp_path, files)
    patch = subprocess.check_output([*COMMAND, "rewrite", "--diff", "."], stderr=subprocess.DEVNULL)
    assert patch == rewrite_tree(".").diff()
    assert patch.count(b"+++ ") == 8


def test_small_projects_share_workers_and_none_is_lost(tmp_path, monkeypatch):
    write_files(tmp_path, {f"project_{number}/train.py": TRAIN for number in range(7)})
    checked = engine.run._checked

    def checked_and_signed(*arguments):
        (tmp_path / f"{os.getpid()}.worker").touch()
        return checked(*arguments)

    monkeypatch.setattr(engine.run, "can_fork", lambda: True)
    monkeypatch.setattr(engine.run, "_FEWEST_BATCHES", 2)
    monkeypatch.setattr(engine.run, "_checked", checked_and_signed)
    assert len(engine.migrate(*find_trees([tmp_path]), Options(), may_fork=True).changes) == 7
    assert len(list(tmp_path.glob("*.worker"))) == 3


def test_a_worker_that_dies_costs_nothing(tmp_path, monkeypatch):
    write_files(tmp_path, {f"{name}/train.py": TRAIN for name in "abc"})
    parent, checked = os.getpid(), engine.run._checked
    monkeypatch.setattr(engine.run, "can_fork", lambda: True)
    monkeypatch.setattr(
        engine.run,
        "_checked",
        lambda *a: checked(*a) if os.getpid() == parent else os.kill(os.getpid(), 9),
    )
    assert len(engine.migrate(*find_trees([tmp_path]), Options(), may_fork=True).changes) == 3
