"""Both versions get the same files and seeds, and neither touches the user's files."""

import pytest

from tests.support.projects import snapshot, write_files
from tests.support.verifying import (
    APEX_VERSION,
    MIGRATED_VERSION,
    edited,
    migrated_repository,
    verify,
    verify_edits,
)

START = "inputs = torch.randn(11, 2, 32, 8)"
BIG = b"x" * (2 << 20)

USES_FILES = """
import os, pathlib, shutil
out = pathlib.Path(sys.argv[2].partition("=")[2])
assert open("../data/a.txt").read() == "beside" and open("ignored.txt").read() == "ignored"
assert os.path.islink("big.pt") and os.path.islink("images"), "big data is not copied"
assert sum(len(files) for _, _, files in os.walk("images")) == 1002
assert os.path.getsize("big.pt") == os.path.getsize("big.log") == 2 << 20
assert not os.path.exists("new.pt") and os.listdir(out) == ["model.pt"], "left by another run"
for path in ("big.pt", "new.pt", out / "model.pt", out / "new.pt", "images/0/cache.pt"):
    torch.save(1, path)
    assert torch.load(path) == 1
for path in ("big.log", "ignored.txt", "../data/a.txt", "linked/a.txt"):
    with open(path, "a") as file:
        file.write("!")
assert open("../data/a.txt").read() == "beside!!" and os.path.getsize("big.log") > 2 << 20
assert os.system("cp ignored.txt big.bin && rm images/1/3*.png") == 0
os.rename("images/1/1.png", "moved.png")
os.remove("images/0/0.png")
shutil.rmtree("images")
"""


@pytest.mark.parametrize("base", [[], ["--base=HEAD"]], ids=["preview", "base"])
def test_files_are_found_and_left_alone(base, tmp_path):
    edits = {START: USES_FILES + START}
    before = {"train.py": edited(APEX_VERSION, edits), ".gitignore": "ignored.txt\nimages"}
    after = {"train.py": edited(MIGRATED_VERSION, edits)} if base else {}
    project = migrated_repository(tmp_path / "project", before, after)
    write_files(project, {"ignored.txt": "ignored", "big.pt": BIG, "big.log": BIG, "big.bin": BIG})
    write_files(project, {f"images/{n % 2}/{n}.png": "" for n in range(1002)})
    write_files(tmp_path, {"data/a.txt": "beside", "out/model.pt": "precious"})
    (project / "linked").symlink_to(tmp_path / "data")
    files = snapshot(tmp_path)

    report = verify(project, *base, "train.py", "sgd", f"--out={tmp_path}/out")

    assert report["outcome"] == "agree", (report["message"], report["output"])
    assert snapshot(tmp_path) == files


@pytest.mark.parametrize("name", ["project/best.pt", "project/new.pt", "best.pt"])
def test_a_write_that_cannot_be_redirected_is_refused(name, tmp_path):
    write_files(tmp_path, {"best.pt": "precious", "project/best.pt": "precious"})
    save = f"torch.save(1, {str(tmp_path / name)!r})\n"

    report = verify_edits(tmp_path / "project", both={START: save + START})

    assert report["outcome"] == "inconclusive"
    assert f"{tmp_path / name} at train.py:8" in report["message"]
    assert {path.read_text() for path in tmp_path.rglob("*.pt")} == {"precious"}


EDITABLE_FINDER = """
import importlib.util, sys

class Finder:
    def find_spec(name, path=None, target=None):
        if name == "trainer":
            return importlib.util.spec_from_file_location(name, {init!r})

sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("how", ["path", "finder"])
def test_an_editable_install_gives_each_version_its_own_code(how, tmp_path, monkeypatch):
    project = tmp_path / "project"
    before = {
        "train.py": "import trainer.loop",
        "src/trainer/__init__.py": "",
        "src/trainer/loop.py": f"from . import removed\n{APEX_VERSION}",
        "src/trainer/removed.py": "",
    }
    migrated_repository(project, before, {"src/trainer/loop.py": MIGRATED_VERSION})
    (project / "src/trainer/removed.py").unlink()
    finder = EDITABLE_FINDER.format(init=str(project / "src/trainer/__init__.py"))
    site = write_files(tmp_path / "site", {"sitecustomize.py": finder})
    monkeypatch.setenv("PYTHONPATH", str(site if how == "finder" else project / "src"))

    report = verify(project, "--base=HEAD", "train.py", "sgd")

    assert report["outcome"] == "agree", (report["message"], report["output"])


RANDOM_DATA = """
import os, random, time
import numpy as np
{seeding}

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        shift = random.random() + np.random.rand() + np.random.default_rng().random()
        return torch.randn(2, 32, 8) * shift + random.Random().random()

inputs = torch.stack(list(torch.utils.data.DataLoader(Data(), None, True, num_workers=1)))
inputs += random.random() - np.random.rand()
"""


@pytest.mark.parametrize(
    "seeding",
    [
        "",
        "random.seed(time.time()); np.random.seed(os.getpid()); torch.manual_seed(time.time_ns())",
        "random.seed(); np.random.seed(None); torch.seed()",
    ],
    ids=["never", "from_the_clock", "from_entropy"],
)
def test_both_versions_draw_the_same_numbers(seeding, tmp_path):
    report = verify_edits(tmp_path, "--steps=3", both={START: RANDOM_DATA.format(seeding=seeding)})

    assert report["message"] == "The versions agree over 3 steps.", report["output"]
    assert max(step["gaps"]["loss"]["size"] for step in report["steps"]) < 1e-6


def test_seed_changes_the_data(tmp_path):
    reports = [verify_edits(tmp_path / seed, "--steps=1", f"--seed={seed}") for seed in "12"]

    assert len({report["steps"][0]["original"]["loss"] for report in reports}) == 2
