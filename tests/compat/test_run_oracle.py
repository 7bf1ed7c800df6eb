"""Unchanged programs train on the shim as they did under real Apex."""

import json
import runpy
import shutil

import pytest

from tests.support.projects import FIXTURES
from tests.support.running import run_command, run_program

ORACLE = FIXTURES / "oracle"
RECORDS = sorted(ORACLE.glob("programs/*/expected*.json"))

compare = runpy.run_path(str(ORACLE / "compare.py"))["compare"]


def prepare(record, tmp_path):
    folder = shutil.copytree(record.parent, tmp_path / record.parent.name)
    shutil.copy(ORACLE / "probe.py", folder)
    return folder, json.loads(record.read_text())


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_with_apex_redirected(record, tmp_path):
    folder, expected = prepare(record, tmp_path)

    output = run_program(folder, args=expected.get("args", ()), redirect_apex=True)

    assert compare(expected, json.loads(output.splitlines()[-1])) == []


@pytest.mark.parametrize("name", ["aliased_imports", "main_and_engine", "o2_batchnorm"])
def test_through_the_command(name, tmp_path):
    folder, expected = prepare(ORACLE / "programs" / name / "expected.json", tmp_path)

    done = run_command(folder, "run", "train.py")

    assert done.returncode == 0, done.stderr
    assert compare(expected, json.loads(done.stdout.splitlines()[-1])) == []
