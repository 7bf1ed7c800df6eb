"""The `run` command."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from importlib.util import find_spec
from typing import NoReturn

import click


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "as_module", is_flag=True, help="SCRIPT is a module, as with python -m.")
@click.option(
    "--extensions",
    is_flag=True,
    help="Replace maskrcnn-benchmark's and DCNv2's compiled modules with stand-ins.",
)
@click.argument("script")
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(as_module: bool, extensions: bool, script: str, args: tuple[str, ...]) -> None:
    """Run unchanged Apex code, with `import apex` giving ampmigrate.compat.

    SCRIPT is a Python file, or a command such as torchrun. Everything after it goes to the program,
    and the exit status is the program's. Worker processes get the shim too.
    """
    command = [*_launcher(script, as_module), *args]
    search_path = filter(None, [_startup_folder(), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(search_path)}
    if extensions:
        environment["AMPMIGRATE_EXTENSIONS"] = "1"
    _become(command, environment)


def _launcher(script: str, as_module: bool) -> list[str]:
    if as_module:
        return [sys.executable, "-m", script]
    if os.path.exists(script):
        return [sys.executable, "--", script]
    # Our own environment comes first, as it need not be activated.
    folders = [os.path.dirname(sys.executable), *os.get_exec_path()]
    if program := shutil.which(script, path=os.pathsep.join(folders)):
        return [program]
    raise click.UsageError(f"No file or command {script!r}. For a module, put -m before it.")


def _startup_folder() -> str:
    """Holds the `sitecustomize` that redirects Apex. Found without importing the shim or torch."""
    spec = find_spec("ampmigrate.compat")
    assert spec is not None and spec.origin is not None
    return os.path.join(os.path.dirname(spec.origin), "diagnose", "startup")


def _become(command: list[str], environment: dict[str, str]) -> NoReturn:
    """Hand this process to `command`, so that signals and the exit status need no relaying."""
    try:
        if sys.platform == "win32":
            # Windows has no true exec. Its console sends Ctrl-C to the child as well.
            import subprocess

            signal.signal(signal.SIGINT, lambda *_: None)
            sys.exit(subprocess.call(command, env=environment))
        # Python ignores SIGPIPE, and that would outlive the exec.
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        os.execve(command[0], command, environment)
    except OSError as error:
        raise click.UsageError(f"Cannot start {command[0]}: {error.strerror}") from error
