"""Puts one case through the rewriter, and trains it before and after."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from tests.property.comparison import differences
from tests.property.layout import command_lines, program
from tests.support.projects import rewrite, write_files
from tests.support.running import ProgramFailed, run_program

NATIVE_FLOOR = 0.85
_OBSERVER = Path(__file__).with_name("observer.py")


@dataclass(frozen=True)
class Verdict:
    native: bool
    obstacles: list[str]
    problems: list[str]


def observing(case):
    """The script and argument that train `case` and print what happened."""
    plan = {
        "command_lines": command_lines(case),
        "accumulation": case.accumulation,
        "overflow": case.overflow,
    }
    return [_OBSERVER, json.dumps(plan)]


def train(case, folder, *, on_shim=False):
    script, *args = observing(case)
    return json.loads(run_program(folder, script, args, on_shim, case.device == "cuda"))


def try_case(case, folder):
    """Leaves the program in `folder`/before and its rewrite in `folder`/after."""
    before = write_files(folder / "before", program(case))
    after = shutil.copytree(before, folder / "after")
    report = rewrite(f"--device={case.device}", after)
    outcomes = {setup["outcome"] for setup in report["setups"]}
    codes = {finding["code"] for finding in report["findings"]}
    obstacles = [
        f"{each['code']} {Path(each['path']).name}:{each['line']} {each['message']}"
        for each in report["findings"]
        if each["outcome"] in ("shim", "manual")
    ]
    problems = ["the rewriter's own check failed"] if "AMP902" in codes else []
    native = outcomes == {"native"}
    if native and any("ampmigrate" in path.read_text() for path in after.glob("*.py")):
        problems.append("a native rewrite imports ampmigrate")
    try:
        records = train(case, before, on_shim=True), train(case, after)
    except ProgramFailed as failure:
        problems.append(str(failure))
    else:
        # AMP206 announces that an inference pass now runs in fp32.
        problems += differences(case, *records, evaluates_in_fp32="AMP206" in codes)
    return Verdict(native, obstacles, problems)
