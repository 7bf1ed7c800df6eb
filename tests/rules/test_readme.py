import re
import shutil

from tests.support.projects import REPOSITORY, ampmigrate, rewrite, write_files

README = (REPOSITORY / "README.md").read_text()


def test_example_is_what_the_command_writes(tmp_path):
    lines = re.search(r"```diff\n(.*?)```", README, re.DOTALL)[1].splitlines()
    before = "".join(line[1:] + "\n" for line in lines if not line.startswith("+"))
    after = "".join(line[1:] + "\n" for line in lines if not line.startswith("-"))
    write_files(tmp_path, {"train.py": before})
    rewrite(tmp_path)
    assert (tmp_path / "train.py").read_text() == after


def test_first_command_prints_a_patch(tmp_path):
    shutil.copy(REPOSITORY / re.search(r'cp (\S+) "\$demo"', README)[1], tmp_path)
    done = ampmigrate(*re.search(r'bin/ampmigrate (.*) "\$demo"', README)[1].split(), tmp_path)
    assert done.exit_code == 0, done.stderr
    assert "scaler.update()" in done.stdout
