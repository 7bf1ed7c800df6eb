"""Copy on write for the sandbox, in which big files and folders are links to the real ones.

An audit hook hears of a write before it happens, and replaces each link on its path with a copy.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import sys
from typing import Any

from . import journal
from .paths import is_under

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
# The positions of the paths that an event changes, each with that of its `dir_fd`.
_CHANGES_AN_ENTRY = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.link": [(1, 3)],
}
_CHANGES_CONTENTS = {"os.truncate", "os.rmdir", "shutil.rmtree", "sqlite3.connect"}
_FILE_COMMANDS = {"cp", "mv", "rm", "rsync", "mkdir", "touch", "tee", "ln", "tar", "unzip", ">"}
_CACHE_VARIABLES = ("XDG_CACHE_HOME", "TORCH_HOME", "TORCH_EXTENSIONS_DIR", "HF_HOME")
_TEMPORARY_FOLDERS = ("/tmp", "/var/tmp")


def guard(settings: dict[str, Any]) -> None:
    sys.addaudithook(_Guard(settings).hear)


class _Guard:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._scratch = settings["scratch"]
        caches = filter(None, map(os.environ.get, _CACHE_VARIABLES))
        self._free = [self._scratch, "/dev", "/proc", "/sys", *map(os.path.realpath, caches)]

    def hear(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            if args[2] & _WRITING:
                self._before_change(args[0], follows=True, truncates=bool(args[2] & os.O_TRUNC))
        elif event in _CHANGES_AN_ENTRY:
            for path, folder in _CHANGES_AN_ENTRY[event]:
                if args[folder] in (None, -1) and not _makes_existing_folder(event, args[path]):
                    self._before_change(args[path], follows=False)
        elif event in _CHANGES_CONTENTS:
            if event != "os.rmdir" or args[1] in (None, -1):
                self._before_change(args[0], follows=True)
        elif event == "os.chdir" and not isinstance(args[0], int):
            self._copy_links_along(os.path.abspath(os.fsdecode(args[0])), truncates=False)
        elif event in ("os.system", "subprocess.Popen"):
            self._before_command(args[0 if event == "os.system" else 1])

    def _before_command(self, command: Any) -> None:
        """Scripts clear and fill their output folders with `rm -r out/*` and `cp`."""
        parts = command if isinstance(command, list | tuple) else [command]
        words = re.findall(r">|[^\s'\";&|<>]+", " ".join(map(os.fsdecode, parts)))
        if not _FILE_COMMANDS.isdisjoint(map(os.path.basename, words)):
            for word in words:
                self._copy_links_along(os.path.abspath(word), truncates=False)

    def _before_change(self, name: Any, *, follows: bool, truncates: bool = False) -> None:
        if not isinstance(name, str | bytes | os.PathLike):
            return
        path = os.path.abspath(os.fsdecode(name))
        if is_under(path, "/dev"):
            return
        target = path if follows else os.path.dirname(path)
        self._copy_links_along(target, truncates)
        real = os.path.realpath(target)
        real = real if follows else os.path.join(real, os.path.basename(path))
        if not self._may_change(real):
            journal.write("refused", path=real, where=journal.project_line())
            raise PermissionError(f"ampmigrate verify does not let the script change {real}")

    def _may_change(self, path: str) -> bool:
        if self._settings["allow_writes"] or any(is_under(path, each) for each in self._free):
            return True
        if is_under(path, self._settings["project"]):
            return False
        if path.startswith(os.path.join(os.path.realpath(os.path.expanduser("~")), ".")):
            return True  # Libraries keep their caches and settings there.
        is_temporary = any(is_under(path, os.path.realpath(each)) for each in _TEMPORARY_FOLDERS)
        is_older = os.path.lexists(path) and os.lstat(path).st_ctime < self._settings["started"]
        return is_temporary and not is_older

    def _copy_links_along(self, path: str, truncates: bool) -> None:
        sandbox = self._settings["sandbox"]
        if not is_under(path, sandbox):
            return
        current = sandbox
        for part in os.path.relpath(path, sandbox).split(os.sep):
            current = os.path.join(current, part)
            if not os.path.islink(current):
                continue
            target = os.path.normpath(os.path.join(os.path.dirname(current), os.readlink(current)))
            if not is_under(target, self._scratch):
                self._replace_link(current, truncates)
            elif os.path.exists(current):
                self._copy_links_along(target, truncates)

    def _replace_link(self, link: str, truncates: bool) -> None:
        with open(os.path.join(self._scratch, "lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # Several ranks may get here at once.
            if not os.path.islink(link):
                return
            source, staged = os.path.realpath(link), os.path.join(self._scratch, "staged")
            if os.path.isdir(source):
                os.mkdir(staged)
                for name in sorted(os.listdir(source)):
                    os.symlink(os.path.join(source, name), os.path.join(staged, name))
            elif os.path.isfile(source):
                shutil.copyfile(os.devnull if truncates else source, staged)
            elif os.path.exists(source):
                return  # a device or a pipe
            os.unlink(link)
            with contextlib.suppress(FileNotFoundError):  # The link led nowhere.
                os.rename(staged, link)


def _makes_existing_folder(event: str, path: Any) -> bool:
    return event == "os.mkdir" and os.path.exists(path)
