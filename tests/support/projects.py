"""Builds small projects on disk and looks at what became of them."""

import json
import os
import subprocess
from pathlib import Path

from click.testing import CliRunner

from ampmigrate.cli import main

REPOSITORY = Path(__file__).resolve().parents[2]
FIXTURES = REPOSITORY / "fixtures"


def write_files(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def snapshot(folder):
    """The bytes of every file under `folder`, by relative path."""
    return {
        path.relative_to(folder).as_posix(): path.read_bytes()
        for path in folder.rglob("*")
        if path.is_file() and ".git" not in path.relative_to(folder).parts
    }


def git(folder, *args, stdin=None):
    """Run Git without the user's settings, or those of a hook that started the tests."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", *identity, *args], cwd=folder, env=env, input=stdin, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")
    return done.stdout


def ampmigrate(*args):
    """Run the command in this process and return click's result."""
    return CliRunner().invoke(main, [str(arg) for arg in args], catch_exceptions=False)


def rewrite(*args):
    """Run `ampmigrate rewrite` and return its JSON report."""
    done = ampmigrate("rewrite", "--format=json", *args)
    assert done.exit_code in (0, 1), done.stderr
    return json.loads(done.stdout)
