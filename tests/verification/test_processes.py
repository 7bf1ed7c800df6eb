"""The real command: fresh interpreters, workers, and an installed Apex."""

import json

import pytest

from tests.support.projects import FIXTURES, snapshot, write_files
from tests.support.running import run_command
from tests.support.verifying import APEX_VERSION, MIGRATED_VERSION, migrated_repository, verify

DISTRIBUTED = (FIXTURES / "verify" / "distributed.py").read_text()


def test_spawned_ranks_with_the_same_hash_seed(tmp_path):
    files = snapshot(write_files(tmp_path, {"train.py": DISTRIBUTED}))

    done = run_command(tmp_path, "verify", "--steps=4", "--format=json", "train.py")

    assert done.returncode == 0, done.stdout + done.stderr
    steps = json.loads(done.stdout)["steps"]
    assert [step["process"] for step in steps] == 4 * ["rank 0"] + 4 * ["rank 1"]
    assert steps[0]["original"]["loss"] != steps[4]["original"]["loss"]
    assert all(step["migrated"]["dtypes"]["forward"] == ["float16"] for step in steps)
    assert "Running the original" in done.stderr
    assert snapshot(tmp_path) == files


def test_a_module_is_run_by_its_name(tmp_path):
    write_files(tmp_path, {"pyproject.toml": "", "app/__init__.py": "", "app/fit.py": APEX_VERSION})

    done = run_command(tmp_path, "verify", "--steps=3", "--format=json", "-m", "app.fit", "sgd")

    assert done.returncode == 0, done.stdout + done.stderr
    steps = json.loads(done.stdout)["steps"]
    assert ["float16" in step["migrated"]["dtypes"]["forward"] for step in steps] == [True] * 3


@pytest.fixture
def installed_apex(monkeypatch):
    folder = str(FIXTURES / "verify" / "site")
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", folder)


def test_an_installed_apex_runs_the_original(tmp_path, installed_apex):
    write_files(tmp_path, {"train.py": APEX_VERSION})
    migrated_repository(tmp_path, {}, {"train.py": MIGRATED_VERSION})

    report = verify(tmp_path, "--base=HEAD", "train.py", "adam")

    assert report["outcome"] == "agree", (report["message"], report["output"])
    assert "The original ran on Apex." in report["notes"]
    originals = [step["original"] for step in report["steps"]]
    assert originals[0]["loss_scale"] == 4096, "this Apex's own first scale"
    assert [step["skipped"] for step in originals].index(True) == 5


def test_an_installed_apex_that_fails_by_itself(tmp_path, monkeypatch):
    broken = {"apex/__init__.py": "", "apex/amp/__init__.py": "()[1]\n", "apex/amp/handle.py": ""}
    site = write_files(tmp_path / "site", broken)
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site))
    project = write_files(tmp_path / "project", {"train.py": APEX_VERSION})

    report = verify(project, "--device=cpu", "train.py", "sgd")

    assert report["outcome"] == "inconclusive"
    assert "where Apex is not installed" in report["message"]


def test_a_migration_that_still_calls_the_installed_apex(tmp_path, installed_apex):
    migrated_repository(tmp_path, {"train.py": APEX_VERSION}, {"train.py": f"{APEX_VERSION}\n"})

    report = verify(tmp_path, "--base=HEAD", "train.py", "sgd")

    assert report["outcome"] == "inconclusive"
    assert "still uses Apex (train.py:23)" in report["message"]
