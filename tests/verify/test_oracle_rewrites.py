"""`verify` accepts the rewrites that are known to train as under real Apex."""

import json

import pytest

from tests.support.verifying import verify
from tests.test_oracle import RECORDS, copy_program, skip_if_torch_is_too_old_for_the_rewrite


@pytest.mark.parametrize("record", RECORDS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_agrees(record, tmp_path):
    skip_if_torch_is_too_old_for_the_rewrite(record.parent.name)
    expected = json.loads(record.read_text())
    folder = copy_program(record.parent.name, tmp_path)

    report = verify(folder, "train.py", *expected.get("args", ()))

    assert report["outcome"] == "agree", (report["message"], report["output"])
    assert all(step["judged"] for step in report["steps"])
    in_half = any("float16" in step["migrated"]["dtypes"]["forward"] for step in report["steps"])
    assert in_half == ("torch.float16" in expected["compute_dtype"])


def test_a_preview_follows_the_projects_configuration(tmp_path):
    folder = copy_program("o1_basic", tmp_path)
    (folder / "pyproject.toml").write_text('[tool.ampmigrate]\ndtype = "bfloat16"\n')

    report = verify(folder, "--steps=3", "train.py")

    assert report["outcome"] == "agree", report["message"]
    assert "bfloat16" in report["steps"][0]["migrated"]["dtypes"]["forward"]
