"""Runs training programs cheaply: torch is imported once, and each run is a fork."""

import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

# Creating an optimizer imports torch._dynamo, which takes as long as torch itself.
# Set on import: from Python 3.14 any test's DataLoader may be the first to start the server.
FORK_SERVER = multiprocessing.get_context("forkserver")
FORK_SERVER.set_forkserver_preload(["torch", "torch._dynamo", "numpy"])
_HANG_SECONDS = 300


class ProgramFailed(AssertionError):
    """The message holds the program's stderr."""


def run_program(
    folder, script="train.py", args=(), redirect_apex=False, emulate_cuda=False, real_apex=False
):
    """Run `python script args` in `folder` and return its stdout.

    Apex cannot be imported, unless `redirect_apex` makes it the shim as `ampmigrate run` does, or
    `real_apex` admits an installed one.
    """
    with tempfile.TemporaryDirectory() as outputs:
        stdout, stderr = Path(outputs, "stdout"), Path(outputs, "stderr")
        command = [str(script), *map(str, args)]
        task = (Path(folder), command, stdout, stderr, redirect_apex, emulate_cuda, real_apex)
        process = FORK_SERVER.Process(target=_run, args=task)
        process.start()
        process.join(_HANG_SECONDS)
        if process.is_alive():
            process.kill()
            process.join()
        if process.exitcode != 0:
            errors = stderr.read_text(errors="replace") if stderr.exists() else ""
            raise ProgramFailed(f"{script} exited with {process.exitcode}:\n{errors}")
        return stdout.read_text()


def run_command(folder, *args, env=None):
    """Run `ampmigrate args` as a process of its own, and return the finished process."""
    return subprocess.run(
        [sys.executable, "-m", "ampmigrate", *map(str, args)],
        cwd=folder,
        env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
        capture_output=True,
        text=True,
        timeout=_HANG_SECONDS,
    )


def _run(folder, command, stdout, stderr, redirect_apex, emulate_cuda, real_apex):
    import torch

    for descriptor, path in ((1, stdout), (2, stderr)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), descriptor)
    torch.set_num_threads(1)
    os.chdir(folder)
    script = Path(command[0]).resolve()
    sys.argv = command
    sys.path.insert(0, str(script.parent))
    if emulate_cuda:
        from ampmigrate.compat.diagnose import emulation

        emulation.install()
    if redirect_apex:
        from ampmigrate.compat import install

        install()
    elif not real_apex:
        sys.modules["apex"] = None
    # A cached module can outlive a rewrite made within the same second.
    sys.dont_write_bytecode = True
    try:
        runpy.run_path(str(script), run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
