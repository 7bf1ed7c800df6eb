"""Programs train on the shim as they did under real Apex. See fixtures/oracle/README.md."""

import json
import re
import runpy
import shutil

import pytest

from tests.support.projects import FIXTURES
from tests.support.running import run_program

ORACLE = FIXTURES / "oracle"
RECORDS = sorted(ORACLE.glob("programs/*/expected*.json"))

compare = runpy.run_path(str(ORACLE / "compare.py"))["compare"]


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_trains_as_under_apex_with_only_the_import_changed(record, tmp_path):
    shutil.copy(ORACLE / "probe.py", tmp_path)
    for path in record.parent.glob("*.py"):
        source = re.sub(r"\b(from|import) apex\b", r"\1 ampmigrate.compat", path.read_text())
        (tmp_path / path.name).write_text(source)
    expected = json.loads(record.read_text())

    output = run_program(tmp_path, args=expected.get("args", ()))

    assert compare(expected, json.loads(output.splitlines()[-1])) == []
