"""Each case runs in a process of its own, under a cap on memory and on processor time."""

import json
import subprocess
import sys

import pytest

from ampmigrate.sources.limits import MAX_CODE_BYTES, MAX_DEPTH, MAX_FILE_BYTES, MEBIBYTE
from tests.support.notebooks import notebook
from tests.support.projects import REPOSITORY, snapshot, write_files

resource = pytest.importorskip("resource")

SETUP = """\
import torch
from apex import amp
model, optimizer = amp.initialize(model, optimizer, opt_level="O1")
for x, y in loader:
    loss = criterion(model(x), y)
    with amp.scale_loss(loss, optimizer) as scaled:
        scaled.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
JUST_UNDER = MAX_DEPTH - 8


def sums(depth):
    return SETUP.replace("model(x), y)", "model(x), y)" + " + x" * depth)


def branches(depth):
    chain = "".join(f"    elif y == {i}:\n        pass\n" for i in range(depth))
    return f"{SETUP}    if y is None:\n        pass\n{chain}    else:\n        print(model(x))\n"


def brackets(depth):
    return SETUP.replace("model(x)", f"model({'[' * depth}x{']' * depth})")


def calls(depth):
    return SETUP.replace("model(x)", "model(x)" + ".t()" * (depth // 2))


def metadata(depth):
    return notebook(SETUP).replace('"metadata": {}', f'"metadata": {"[" * depth}{"]" * depth}')


NESTED = {
    "sums.py": sums,
    "branches.py": branches,
    "brackets.py": brackets,
    "calls.py": calls,
    "metadata.ipynb": metadata,
}


def capped_rewrite(folder):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (1024 * MEBIBYTE,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    command = [sys.executable, "-m", "ampmigrate", "rewrite", "--format=json", "."]
    done = subprocess.run(command, cwd=folder, preexec_fn=cap, capture_output=True, text=True)
    assert (done.returncode in (0, 1), done.stderr) == (True, "")
    return json.loads(done.stdout)


def refusals(report):
    refused = (f for f in report["findings"] if f["code"] in ("AMP901", "AMP306"))
    return {finding["path"]: (finding["outcome"], finding["message"]) for finding in refused}


@pytest.mark.parametrize("name", NESTED)
def test_nesting_just_under_the_limit_is_migrated(name, tmp_path):
    report = capped_rewrite(write_files(tmp_path, {name: NESTED[name](JUST_UNDER)}))
    assert [setup["outcome"] for setup in report["setups"]] == ["native"]


@pytest.mark.parametrize("depth", [MAX_DEPTH + 1, 2000, 50_000])
def test_deeper_nesting_refuses_that_file_alone(depth, tmp_path):
    files = {name: build(depth) for name, build in NESTED.items()}
    report = capped_rewrite(write_files(tmp_path, files | {"plain.py": SETUP}))
    assert report["changed"] == ["plain.py"]
    assert set(refusals(report)) == set(NESTED)
    for outcome, message in refusals(report).values():
        assert outcome == "manual"
        assert f"nested more than {MAX_DEPTH} levels" in message


def test_size_is_refused_from_one_byte_over_the_limit(tmp_path):
    table = "".join(f"row_{i} = {{'id': {i}, 'name': '{'n' * 200}'}}\n" for i in range(8000))
    at_limit = (SETUP + table).ljust(MAX_CODE_BYTES - 1, "#") + "\n"
    files = {
        "at.py": at_limit,
        "over.py": "\n" + table + SETUP + "#" * MAX_CODE_BYTES,
        "data.py": "\n" + at_limit.replace(SETUP, "#" * len(SETUP)),
        "over.ipynb": notebook(at_limit, "pass"),
        "outputs.ipynb": notebook(SETUP).replace("é", "A" * 30 * MEBIBYTE),
    }
    report = capped_rewrite(write_files(tmp_path, files))
    assert report["changed"] == ["at.py", "outputs.ipynb"]
    assert {path: outcome for path, (outcome, _) in refusals(report).items()} == {
        "over.py": "manual",
        "over.ipynb": "manual",
        "data.py": "note",
    }


@pytest.mark.parametrize("size", [MAX_CODE_BYTES + 1, MAX_FILE_BYTES * 100])
def test_setup_with_a_part_in_a_refused_file_is_left_whole(size, tmp_path):
    start, _, loop = SETUP.partition("for x")
    files = {
        "main.py": f"{start}import engine\n",
        "engine.py": f"from apex import amp\nfor x{loop}",
    }
    main = snapshot(write_files(tmp_path, files))["main.py"]
    with (tmp_path / "engine.py").open("r+b") as file:
        file.truncate(size)
    report = capped_rewrite(tmp_path)
    (tmp_path / "engine.py").unlink()
    assert [setup["outcome"] for setup in report["setups"]] == ["manual"]
    assert "over the limit" in refusals(report)["engine.py"][1]
    assert (tmp_path / "main.py").read_bytes() == main


def test_docs_state_the_limits():
    page = (REPOSITORY / "docs/files.md").read_text()
    for limit in (MAX_CODE_BYTES, MAX_FILE_BYTES):
        assert f"| {limit // MEBIBYTE} MiB |" in page
    assert f"| {MAX_DEPTH} levels |" in page
