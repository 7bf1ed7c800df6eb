"""One trial: the whole command on damaged input may refuse it, but must not fail."""

import json
import random
import tempfile
from pathlib import Path

from click.testing import CliRunner

from ampmigrate.cli import main
from tests.fuzz.inputs import GENERATORS, notebooks, programs
from tests.fuzz.projects import parse
from tests.support.projects import snapshot, write_files

_MIX = [*GENERATORS, notebooks, programs, programs, programs]
_FORMATS = ["text", "json", "markdown", "github", "sarif"]
_FLAGS = ["--diff", "--check", "--extensions", "--device=auto", "--dtype=bfloat16"]
_FLAGS += ["--strategy=shim", "--strategy=native"]


def make_input(seed, generator=None):
    rng = random.Random(seed)
    files = (generator or rng.choice(_MIX))(rng)
    flags = [flag for flag in _FLAGS if rng.random() < 0.12]
    return files, [f"--format={rng.choice(_FORMATS)}", *flags]


def check(files, flags):
    """Return click's result. AMP902 is no failure: some of these programs make no sense."""
    with tempfile.TemporaryDirectory() as name:
        folder = write_files(Path(name), files)
        before = snapshot(folder)
        done = CliRunner(env={"AMPMIGRATE_TRACEBACK": "1"}).invoke(
            main, ["rewrite", *flags, name], catch_exceptions=False
        )
        after = snapshot(folder)
    assert "Traceback (most recent call last)" not in done.stderr, done.stderr
    assert done.exit_code in (0, 1, 2)
    for name in (name for name in before if name.endswith((".py", ".ipynb"))):
        if done.exit_code == 2 or {"--diff", "--check"} & set(flags):
            assert after[name] == before[name], f"{name} was written"
        elif after[name] != before[name] and _is_readable(name, before[name]):
            assert _is_readable(name, after[name]), f"{name} was broken"
    return done


def _is_readable(name, data):
    try:
        (parse if name.endswith(".py") else json.loads)(data)
    except (SyntaxError, ValueError):
        return False
    return True
