"""`ampmigrate run` starts a program as Python would, with `apex` redirected."""

import json
import signal
import subprocess
import sys

import pytest

from tests.support.projects import ampmigrate, write_files
from tests.support.running import run_command

DESCRIBE = """\
import importlib.util, json, sys
found = importlib.util.find_spec("apex") is not None
print(json.dumps([__name__, sys.argv[1:], sys.path[0], found, "torch" in sys.modules]))
sys.exit(7)
"""


@pytest.mark.parametrize("target", [["job/main.py"], ["-m", "job.main"]], ids=["file", "module"])
def test_arguments_and_exit_status_pass_through(target, tmp_path):
    write_files(tmp_path, {"job/main.py": DESCRIBE})
    args = ["--help", "-m", "two words", "--", "", "-h"]

    done = run_command(tmp_path, "run", *target, *args)

    assert done.returncode == 7, done.stderr
    first_on_path = tmp_path if "-m" in target else tmp_path / "job"
    assert json.loads(done.stdout) == ["__main__", args, str(first_on_path), True, False]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(("sent", "status"), [("SIGUSR1", 5), ("SIGTERM", -signal.SIGTERM)])
def test_signals_reach_the_program(sent, status, tmp_path):
    program = """\
import signal, sys, time
signal.signal(signal.SIGUSR1, lambda *_: sys.exit(5))
print("ready", flush=True)
time.sleep(60)
"""
    write_files(tmp_path, {"wait.py": program})
    command = [sys.executable, "-m", "ampmigrate", "run", "wait.py"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "ready\n"
        process.send_signal(getattr(signal, sent))
    assert process.returncode == status


def test_own_sitecustomize_and_pythonpath_survive(tmp_path):
    program = """\
import importlib.util, sitecustomize
print(sitecustomize.MINE, importlib.util.find_spec("apex").name)
"""
    write_files(tmp_path, {"site/sitecustomize.py": "print('once')\nMINE = 1", "main.py": program})

    done = run_command(tmp_path, "run", "main.py", env={"PYTHONPATH": str(tmp_path / "site")})

    # The first line comes from the Python that ran the command itself.
    assert (done.stdout, done.stderr) == ("once\nonce\n1 apex\n", "")


def test_workers_get_the_shim_and_torch_only_on_demand(tmp_path):
    program = """\
import multiprocessing, sys

def work():
    print("torch" in sys.modules)
    from apex.optimizers import FusedAdam
    print(FusedAdam.__module__)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
    print("torch" in sys.modules)
"""
    write_files(tmp_path, {"main.py": program, "apex/__init__.py": "raise SystemExit('vendored')"})

    done = run_command(tmp_path, "run", "main.py")

    expected = ["False", "ampmigrate.compat.optimizers.fused_adam", "False"]
    assert done.stdout.split() == expected, done.stderr


def test_extensions_reach_workers_and_import_torch_only_on_demand(tmp_path):
    program = """\
import multiprocessing, sys
import maskrcnn_benchmark

def work():
    print("torch" in sys.modules)
    from maskrcnn_benchmark import _C
    import _ext, dcn_v2, torch
    print(_C.__name__, _ext.__name__, dcn_v2.__name__, torch._C.__name__)
    print("torchvision" in sys.modules)

if __name__ == "__main__":
    worker = multiprocessing.get_context("spawn").Process(target=work)
    worker.start()
    worker.join()
"""
    write_files(tmp_path, {"main.py": program, "maskrcnn_benchmark/__init__.py": ""})

    done = run_command(tmp_path, "run", "--extensions", "main.py")

    stand_ins = [
        f"ampmigrate.compat.legacy.{name}" for name in ("maskrcnn", "dcn_v2_ext", "dcn_v2")
    ]
    assert done.stdout.split() == ["False", *stand_ins, "torch._C", "False"], done.stderr


def test_extensions_after_the_script_is_the_program_s_argument(tmp_path):
    write_files(tmp_path, {"main.py": "import sys\nprint(sys.argv[1:])\nimport dcn_v2"})

    done = run_command(tmp_path, "run", "main.py", "--extensions")

    assert done.stdout == "['--extensions']\n"
    assert "No module named 'dcn_v2'" in done.stderr


def test_without_torch_the_import_says_how_to_get_it(tmp_path):
    write_files(tmp_path, {"main.py": "import sys\nsys.modules['torch'] = None\nimport apex"})

    done = run_command(tmp_path, "run", "main.py")

    assert done.returncode == 1
    assert "pip install 'torch>=2.4'" in done.stderr


def test_missing_script_is_a_usage_error():
    done = ampmigrate("run", "no-such-script.py")
    assert done.exit_code == 2
    assert "no-such-script.py" in done.stderr
